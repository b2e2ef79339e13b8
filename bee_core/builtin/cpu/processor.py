"""Which kernels to run, and on how many threads."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

import attrs

from ...contracts.errors import ConfigError
from ...contracts.options import Settings
from ...planning.cgroups import quota_cores, read_or_empty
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
    siblings = "topology/thread_siblings_list"
    return len({read_or_empty(root / f"cpu{cpu}" / siblings) or cpu for cpu in allowed})


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    return 0 if ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments) else value.value
