from collections.abc import Sequence

from bee_core.builtin.cpu.codec_abi import PageKernels

def context(
    bits: int, block: int, levels: Sequence[float], deviation: float, gains: Sequence[float]
) -> bytes:
    """A codebook as the kernels read it."""

def kernels(context: bytes, head_dim: int) -> dict[str, PageKernels]:
    """The kernels of each instruction set that this build has."""
