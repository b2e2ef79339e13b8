"""Which kernels to run, and on how many threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import attrs

from ...contracts.errors import ConfigError
from ...contracts.options import Settings
from ._weights import available_isas


@attrs.frozen
class Processor:
    isa: str
    decode_threads: int
    prefill_threads: int

    @classmethod
    def choose(cls, settings: Settings) -> Processor:
        isas, isa = available_isas(), settings.get("cpu_isa", "auto")
        if isa not in ("auto", *isas):
            raise ConfigError(
                f"This CPU cannot run {isa} kernels. Use --cpu-isa auto, {' or '.join(isas)}."
            )
        decode, prefill = settings.get("threads", -1), settings.get("threads_batch", -1)
        decode = decode if decode > 0 else usable_cores()
        return cls(isas[0] if isa == "auto" else isa, decode, prefill if prefill > 0 else decode)

    @property
    def threads(self) -> int:
        return max(self.decode_threads, self.prefill_threads)

    @property
    def description(self) -> str:
        threads = f"{self.decode_threads} thread{'s' * (self.decode_threads > 1)}"
        if self.prefill_threads != self.decode_threads:
            threads += f" ({self.prefill_threads} in prefill)"
        return f"CPU, {self.isa}, {threads}"


def usable_cores() -> int:
    """Whole cores that this process may keep busy. A second thread on one gains nothing."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    return min([physical_cores(os.sched_getaffinity(0)), *quota_cores()])


def physical_cores(allowed: set[int], root: Path = Path("/sys/devices/system/cpu")) -> int:
    return len({_read(root / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})


def quota_cores(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[int]:
    """The quotas of this process's control group and of those above it, version 1 or 2."""
    quotas = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            words = " ".join(_read(root / controllers / folder / name) for name in names).split()
            if len(words) == 2 and all(word.isdigit() for word in words):  # Not "max", nor -1.
                # Rounded down: threads that overrun a quota are all stopped for the period's rest.
                quotas.append(max(1, int(words[0]) // int(words[1])))
    return quotas


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    return 0 if ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments) else value.value
