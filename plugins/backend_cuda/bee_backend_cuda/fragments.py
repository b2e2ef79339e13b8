"""Codec fragments for core's cache types. A fragment is CUDA source that defines `Codec`."""

from functools import partial
from importlib.resources import files
from typing import Any

from bee_core.contracts.codec import CodecKernels, PageFormat

PLAIN = ("f16", "f32", "bf16")
BLOCKS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


def _source(name: str) -> str:
    return (files(__package__) / "kernels" / name).read_text()


def plain_fragment(page: PageFormat | None = None, *, bfloat: bool = False) -> str:
    return f"constexpr bool BFLOAT = {int(bfloat)};\n{_source('fragment_plain.cuh')}"


def block_fragment(page: Any) -> str:
    levels = [int(level) for level in page.levels]
    even = levels[-1] - levels[0] + 1 == len(levels)
    return (
        f"constexpr int BITS = {page.bits};\n"
        f"constexpr bool MINIMUM = {int(page.has_minimum)}, EVEN = {int(even)};\n"
        f"__device__ constexpr int LEVELS[] = {{{', '.join(map(str, levels))}}};\n"
        f"{_source('fragment_blocks.cuh')}"
    )


def kernels() -> list[CodecKernels]:
    return [
        *(CodecKernels(n, "cuda", partial(plain_fragment, bfloat=n == "bf16")) for n in PLAIN),
        *(CodecKernels(name, "cuda", block_fragment) for name in BLOCKS),
    ]
