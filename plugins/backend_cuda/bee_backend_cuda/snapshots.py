"""Copying a slot's rolling state to the host and back.

Fresh host memory is slow to fill, for each page faults. So the card writes to one pinned buffer,
and a thread makes the snapshot's own copy while the next pass runs.
"""

from __future__ import annotations

from collections.abc import Sequence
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


class Snapshots:
    def __init__(self, gpu: Gpu, most_bytes: int) -> None:
        self._gpu, self._pinned = gpu, gpu.allocate_mapped(max(most_bytes, 1))
        self._copier = ThreadPoolExecutor(1, "bee-snapshots")

    def save(self, regions: Sequence[Region], length: int) -> SlotSnapshot:
        self._copier.submit(lambda: None).result()  # The last snapshot has left the pinned buffer.
        views, used = [], 0
        for start, pitch, nbytes, lines in regions:
            view = self._pinned[used : used + lines * nbytes].reshape(lines, nbytes)
            self._gpu.copy_lines((view.ctypes.data, nbytes), (start.address, pitch), nbytes, lines)
            views.append(view)
            used += view.nbytes
        self._gpu.wait()
        copies = self._copier.submit(lambda: [view.copy() for view in views])
        return _Snapshot(length, _Arriving(copies), used)

    def restore(self, regions: Sequence[Region], snapshot: SlotSnapshot) -> None:
        for (start, pitch, nbytes, lines), array in zip(regions, snapshot.arrays, strict=True):
            self._gpu.copy_lines((start.address, pitch), (array.ctypes.data, nbytes), nbytes, lines)
        self._gpu.wait()

    def close(self) -> None:
        self._copier.shutdown()
        self._gpu.free_mapped(self._pinned)
