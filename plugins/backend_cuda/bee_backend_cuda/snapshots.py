"""Copying a slot's rolling state, or a page, to the host and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import attrs

from bee_core.contracts.arrays import Bytes
from bee_core.planning import SlotSnapshot

from .state import Region

if TYPE_CHECKING:
    from .gpu import Gpu


@attrs.frozen(eq=False)
class _Arriving(Sequence[Bytes]):
    copies: Future[list[Bytes]]

    def __len__(self) -> int:
        return len(self.copies.result())

    def __getitem__(self, index: Any) -> Any:
        return self.copies.result()[index]


@attrs.frozen(eq=False)
class _Snapshot(SlotSnapshot):
    size: int

    @property
    def nbytes(self) -> int:
        return self.size


def split(regions: Sequence[Region], flat: Bytes) -> list[Bytes]:
    """Views of `flat`, one after another, that can hold the regions."""
    views = []
    for region in regions:
        views.append(flat[: region.lines * region.nbytes].reshape(region.lines, region.nbytes))
        flat = flat[views[-1].size :]
    return views


def read(gpu: Gpu, regions: Sequence[Region], arrays: Sequence[Bytes]) -> None:
    _start_reading(gpu, regions, arrays)
    gpu.wait()


def _start_reading(gpu: Gpu, regions: Sequence[Region], arrays: Sequence[Bytes]) -> None:
    gpu.enter()
    for (start, pitch, nbytes, lines), array in zip(regions, arrays, strict=True):
        gpu.copy_lines((array.ctypes.data, nbytes), (start.address, pitch), nbytes, lines)


def write(gpu: Gpu, regions: Sequence[Region], arrays: Sequence[Bytes]) -> None:
    gpu.enter()
    for (start, pitch, nbytes, lines), array in zip(regions, arrays, strict=True):
        gpu.copy_lines((start.address, pitch), (array.ctypes.data, nbytes), nbytes, lines)
    gpu.wait()


def _copy(wait: Callable[[], None], views: Sequence[Bytes]) -> list[Bytes]:
    wait()
    return [view.copy() for view in views]


class Saver:
    """Fresh host memory is slow to fill, for each of its pages faults.

    So the card writes to one pinned buffer, and a thread makes the snapshot's own copy. The caller
    waits for neither, and queues the next pass while the last one still runs.
    """

    def __init__(self, gpu: Gpu, most_bytes: int) -> None:
        self._gpu, self._pinned = gpu, gpu.allocate_mapped(max(most_bytes, 1))
        self._copier = ThreadPoolExecutor(1, "bee-snapshots")

    def save(self, regions: Sequence[Region], length: int) -> SlotSnapshot:
        self._copier.submit(lambda: None).result()  # The last snapshot has left the pinned buffer.
        views = split(regions, self._pinned)
        _start_reading(self._gpu, regions, views)
        copies = self._copier.submit(_copy, self._gpu.waiter(sleeps=True), views)
        return _Snapshot(length, _Arriving(copies), sum(view.nbytes for view in views))

    def close(self) -> None:
        self._copier.shutdown()
        self._gpu.free_mapped(self._pinned)
