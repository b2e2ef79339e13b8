from collections.abc import Sequence

from ..cpu.codec_abi import PageKernels

def block_context(levels: Sequence[int]) -> bytes:
    """A block type as its kernels read it."""

def kernels(family: str, context: bytes | None = None) -> dict[str, PageKernels]:
    """The kernels of "f32", "bf16" or "blocks", for each instruction set that this build has."""
