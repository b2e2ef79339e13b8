"""Metal fragments for core's own cache types. A fragment is a `str` of source."""

from functools import partial
from typing import Any

from bee_core.contracts.codec import CodecKernels
from bee_core.contracts.errors import ConfigError
from bee_core.contracts.program import Encoding

from . import sources

_STORED = {"f16": "half4", "bf16": "ushort4", "f32": "float4"}
_BLOCK_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


def kernels() -> list[CodecKernels]:
    return [
        *(CodecKernels(name, "metal", partial(floats, name)) for name in _STORED),
        *(CodecKernels(name, "metal", _blocks) for name in _BLOCK_TYPES),
    ]


def of_codecs(keys: Encoding | None, values: Encoding | None) -> tuple[tuple[str, str], ...]:
    """As `Library.fragments`."""
    return ("key_fragment", _source(keys)), ("value_fragment", _source(values))


def _source(encoding: Encoding | None) -> str:
    if encoding is None:
        return floats("f16")  # Never run: there are no pages.
    if not isinstance(encoding.kernels, str):
        raise ConfigError(
            f"The cache type {encoding.codec} gives the Metal backend no source fragment. Use "
            "another type, or --backend cpu."
        )
    return encoding.kernels


def floats(name: str, page_format: object = None) -> str:
    constants = f"#define STORED {_STORED[name]}\n#define IS_BF16 {int(name == 'bf16')}\n"
    constants += f"#define PLAIN_HALVES {int(name == 'f16')}\n"
    return constants + sources.read("fragment_floats.h")


def _blocks(page_format: Any) -> str:
    levels = [int(level) for level in page_format.levels]
    is_even = levels[-1] - levels[0] == len(levels) - 1
    return (
        f"enum {{ BITS = {page_format.bits}, HAS_MINIMUM = {int(page_format.has_minimum)}, "
        f"IS_EVEN = {int(is_even)} }};\n"
        f"constant float LEVELS[] = {{{', '.join(f'{level}.0f' for level in levels)}}};\n"
    ) + sources.read("fragment_blocks.h")
