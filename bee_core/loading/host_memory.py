"""How much of this machine's memory a model may take."""

from __future__ import annotations

from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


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
    return min(free + own, *cgroup_limits(), int(memory.total))


def cgroup_limits(root: Path = CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """The limits of this process's control group and of those above it, version 1 or 2."""
    limits = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        inner = Path(group.lstrip("/"))
        texts = (_read(root / controllers / folder / name) for folder in (inner, *inner.parents))
        limits += [int(text) for text in texts if text.strip().isdigit()]
    return limits


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
