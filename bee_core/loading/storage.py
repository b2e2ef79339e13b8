"""The bytes of a weights file: mapped, or read into memory as they are asked for.

Neither kind needs closing. The mapping and the descriptor go when the last weight and the last
view of them do.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..contracts.arrays import Bytes
from ..contracts.errors import ModelError
from ..contracts.program import Program
from ..logs import get_logger

log = get_logger("loading")

_READ_CHUNK = 64 << 20  # Short enough for Ctrl-C to be seen at once.


class MemoryLock:
    """Keeps arrays out of swap until they are freed. A refusal is one warning, not an error."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._refused = False

    def lock(self, array: np.ndarray) -> None:
        if not self._refused and self._libc.mlock(*self._span(array)):
            self._refused = True
            log.warning(
                f"--mlock could not lock the weights ({os.strerror(ctypes.get_errno())}), so they "
                "may be swapped out. Raise the limit with `ulimit -l unlimited`."
            )

    def unlock(self, array: np.ndarray) -> None:
        self._libc.munlock(*self._span(array))

    @staticmethod
    def _span(array: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)


class MappedStorage:
    """A file that the system pages in, and may drop again."""

    mapped = True

    def __init__(self, file: BinaryIO, lock: MemoryLock | None = None) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self._mapping, np.uint8)
        self._lock = lock
        self._name = file.name
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._read_version()

    def check(self) -> None:
        """A mapping shows whatever is written to its file. Renaming or deleting does no harm."""
        if self._read_version() != self._version:
            raise ModelError(
                f"{self._name} was overwritten while in use. Load it again. To replace a model "
                "safely, write the new one under another name and `mv` it, or use --no-mmap."
            )

    def _read_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def view(self, offset: int, nbytes: int) -> Bytes:
        view = self._bytes[offset : offset + nbytes]
        if self._lock:
            self._lock.lock(view)
        return view

    def evict(self, offset: int, nbytes: int) -> None:
        # Whole pages only: the pages at either end also hold a neighbour's bytes.
        start = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE
        stop = (offset + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < stop:
            if self._lock:
                self._lock.unlock(self._bytes[start:stop])
            with contextlib.suppress(OSError):  # Only advice, and a host program may lock pages.
                self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


class ReadStorage:
    """A file whose ranges are copied into private memory when first viewed.

    A copy is kept until its range is evicted, and after that for as long as a view of it lives.
    """

    mapped = False

    def __init__(self, path: Path, file: BinaryIO, lock: MemoryLock | None = None) -> None:
        self._path = path
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._lock = lock
        self._guard = threading.Lock()
        self._kept: dict[tuple[int, int], Bytes] = {}
        self._alive = weakref.WeakValueDictionary[tuple[int, int], Bytes]()

    def view(self, offset: int, nbytes: int) -> Bytes:
        stop = offset + nbytes
        with self._guard:
            for (first, last), copy in self._alive.items():
                if first <= offset and stop <= last:
                    return copy[offset - first : stop - first]
            copy = self._kept[offset, stop] = self._alive[offset, stop] = self._read(offset, nbytes)
            return copy[:]

    def evict(self, offset: int, nbytes: int) -> None:
        with self._guard:
            for first, last in list(self._kept):
                if first < offset + nbytes and offset < last:
                    del self._kept[first, last]

    def _read(self, offset: int, nbytes: int) -> Bytes:
        # A mapping of its own goes straight back to the system; freed heap memory may not.
        memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        copy = np.frombuffer(memory, np.uint8, nbytes)
        done = 0
        while done < nbytes:
            try:
                got = os.preadv(self._descriptor, [copy[done:][:_READ_CHUNK].data], offset + done)
            except OSError as error:
                raise ModelError(f"Cannot read {self._path}: {error.strerror}.") from None
            if not got:
                raise ModelError(f"{self._path} shrank while it was being loaded. Load it again.")
            done += got
        copy.flags.writeable = False
        if self._lock:
            self._lock.lock(copy)
        return copy


def mapped_files(programs: Iterable[Program]) -> list[MappedStorage]:
    """Those that these programs' weights lie in."""
    graphs = (graph for program in programs for graph in program.graphs.values())
    storages = {w.storage for graph in graphs for op in graph.ops for w in op.weights()}
    return [each for each in storages if isinstance(each, MappedStorage)]
