"""The limits that Linux's control groups, version 1 or 2, put on this process."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def memory_limits(root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[int]:
    """In bytes: those of the process's group and of the groups above it."""
    found = _numbers(root, membership, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return [numbers[0] for numbers in found]


def quota_cores(root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[int]:
    """Rounded down: threads that overrun a quota are all stopped for the rest of its period."""
    found = _numbers(
        root, membership, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]
    )
    return [max(1, numbers[0] // numbers[-1]) for numbers in found]


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(
    root: Path, membership: Path, controller: str, first_version: list[str], second: list[str]
) -> Iterator[list[int]]:
    """The numbers in a controller's files, for each group that sets a limit."""
    for line in read_or_empty(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            paths = (
                root / controllers / folder / n for n in (first_version if controllers else second)
            )
            words = " ".join(map(read_or_empty, paths)).split()
            if words and all(word.isdigit() for word in words):  # Not "max", nor -1.
                yield [int(word) for word in words]
