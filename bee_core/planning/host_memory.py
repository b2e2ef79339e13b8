"""How much of this machine's memory a model may take."""

from __future__ import annotations

import psutil

from .cgroups import memory_limits


def total_bytes() -> int:
    return int(psutil.virtual_memory().total)


def beside_the_system(total: int) -> int:
    """What is left of a machine's memory once its system and desktop have theirs."""
    return total - min(total // 4, 4 << 30)


def available_bytes() -> int:
    """What this process could come to hold: free memory, within any container's limit."""
    memory = psutil.virtual_memory()
    free = int(memory.available)
    if psutil.MACOS:  # It reports little as free, but compresses idle programs on demand.
        free = max(free, beside_the_system(int(memory.total)))
    own = int(psutil.Process().memory_info().rss)
    return min(free + own, *memory_limits(), int(memory.total))
