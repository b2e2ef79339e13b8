"""The text that Metal compiles: one kernel file, with its headers, constants and fragments."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

# The bytes of a block, by the number of its values.
_BLOCK_BYTES = {
    1: {"F32": 4, "F16": 2, "BF16": 2},
    32: {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "IQ4_NL": 18, "MXFP4": 17},
    128: {"PQ2_0": 34, "PTQ1_0": 28},
    256: {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_XS": 136}
    | {"IQ2_XXS": 66, "IQ2_XS": 74, "IQ2_S": 82, "IQ3_XXS": 98, "IQ3_S": 110},
}
BLOCKS = {name: (n, size) for n, sizes in _BLOCK_BYTES.items() for name, size in sizes.items()}
WEIGHT_TYPES = frozenset(BLOCKS)

KERNELS = Path(__file__).parent / "kernels"
# Even safe math fuses a * b + c where it likes, and two compilations must give the same bits.
PREAMBLE = "#include <metal_stdlib>\n#pragma METAL fp contract(off)\nusing namespace metal;\n"


class Library(NamedTuple):
    """One compilation of a kernel file."""

    file: str
    constants: tuple[tuple[str, int], ...] = ()
    weight_type: str = ""
    fragments: tuple[tuple[str, str], ...] = ()  # Plugins' source, by the name that includes it.

    def __str__(self) -> str:
        details = [self.weight_type, *(f"{name}={value}" for name, value in self.constants)]
        return " ".join([self.file, *filter(None, details)])

    def text(self) -> str:
        """A library made from source has no include path, so headers are spliced in."""
        spliced = dict(self.fragments)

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
    if not name:
        return []
    values, nbytes = BLOCKS[name]
    sizes = [(f"TYPE_{name}", 1), ("BLOCK_VALUES", values), ("BLOCK_BYTES", nbytes)]
    if not name.startswith(("IQ", "MX")):
        return [*sizes]
    words = _codebook(name)
    return [*sizes, ("ENTRIES", len(words)), ("CODEBOOK", ", ".join(f"{w}u" for w in words))]


def _codebook(name: str) -> list[int]:
    """As words: a float for each level, or a byte for each coordinate of the grid."""
    import numpy as np
    from gguf import quants  # Late: it takes a while to import.

    reference = getattr(quants, "IQ4_NL" if name == "IQ4_XS" else name)
    reference.init_grid()
    if reference.grid is None:
        return list(map(int, np.array(reference.kvalues, "<f4").view("<u4")))
    return list(map(int, reference.grid.astype(np.uint8).ravel().view("<u4")))
