"""Large blocks of memory, straight from the system."""

import contextlib
import mmap

import numpy as np

from ...contracts.arrays import Bytes
from ...contracts.errors import ConfigError

ALIGNMENT = 64  # Also how far a kernel may read beyond a block.
HUGE_PAGE = 2 << 20


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int) -> Bytes:
    """Zeroes that take no memory until touched, and go back to the system with their last view."""
    # Huge pages spare a stream of weights most of its address translations.
    huge = nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    alignment = HUGE_PAGE if huge else ALIGNMENT
    try:
        memory = mmap.mmap(-1, nbytes + alignment + ALIGNMENT, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    except (OSError, OverflowError):
        raise ConfigError(
            f"The system refused {nbytes / 2**30:.1f} GiB of memory. Lower --ctx-size or "
            "--ubatch-size, or use a smaller model."
        ) from None
    block = np.frombuffer(memory, np.uint8)
    start = -block.ctypes.data % alignment
    if huge:
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return block[start : start + nbytes]
