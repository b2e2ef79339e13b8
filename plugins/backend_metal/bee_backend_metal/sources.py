"""The text that Metal compiles: one kernel file, with its headers, constants and fragments."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

_SMALL_TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_K_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
_CODEBOOK_TYPES = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4")
WEIGHT_TYPES = frozenset((*_SMALL_TYPES, *_K_TYPES, *_CODEBOOK_TYPES))

KERNELS = Path(__file__).parent / "kernels"
# Even safe math fuses a * b + c where it likes, and two compilations must give the same bits.
PREAMBLE = "#include <metal_stdlib>\n#pragma METAL fp contract(off)\nusing namespace metal;\n"


class Library(NamedTuple):
    """One compilation of a kernel file."""

    file: str
    constants: tuple[tuple[str, int], ...] = ()
    weight_type: str = ""
    fragments: tuple[str, ...] = ()  # The key codec's source, and the value codec's.

    def __str__(self) -> str:
        details = [self.weight_type, *(f"{name}={value}" for name, value in self.constants)]
        return " ".join([self.file, *filter(None, details)])

    def text(self) -> str:
        """A library made from source has no include path, so headers are spliced in."""
        spliced = dict(zip(("key_fragment", "value_fragment"), self.fragments, strict=False))

        def expand(name: str) -> str:
            if name in spliced:
                return spliced[name]
            return re.sub(r'^#include "(.+)"$', lambda m: expand(m[1]), read(name), flags=re.M)

        constants = [*self.constants, *_weight_constants(self.weight_type)]
        defines = "".join(f"#define {name} {value}\n" for name, value in constants)
        return PREAMBLE + defines + expand(self.file)


@functools.cache
def read(name: str) -> str:
    return (KERNELS / name).read_text()


@functools.cache
def _weight_constants(name: str) -> list[tuple[str, int | str]]:
    from bee_core.loading import weight_types

    if not name:
        return []
    kind = weight_types.WEIGHT_TYPES[name]
    sizes = [("BLOCK_VALUES", kind.block_values), ("BLOCK_BYTES", kind.block_bytes)]
    codebook = [("CODEBOOK", _codebook(name))] if name in _CODEBOOK_TYPES else []
    return [(f"TYPE_{name}", 1), *sizes, *codebook]


def _codebook(name: str) -> str:
    import numpy as np
    from gguf import quants  # Late: it takes a while to import.

    reference = getattr(quants, "IQ4_NL" if name == "IQ4_XS" else name)
    reference.init_grid()
    if reference.grid is None:
        return ", ".join(f"{level}.0f" for level in reference.kvalues)
    return ", ".join(f"{word}u" for word in reference.grid.astype(np.uint8).ravel().view("<u4"))
