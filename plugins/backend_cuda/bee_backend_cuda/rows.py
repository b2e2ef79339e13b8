"""Rows that stay on the device, and the ranking that spares copying a whole vocabulary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.batch import Top
from bee_core.host_rows import HostRows

from .formats import blocks
from .launches import Buffer, Launch, Module, Pointer
from .varying import Resolved

if TYPE_CHECKING:
    from .gpu import Gpu, Task

TOP = Module("top.cu")
SLICE, THREADS = 8192, 512
LARGEST_K = 1024  # As in the kernel. Beyond it, the host sorts.
RANKING_BYTES = 4 * 2**20
KEPT_RANKINGS = 256


class Ranker:
    """Runs kernels/top.cu. The last round writes straight into host memory."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._rounds = [Buffer(RANKING_BYTES, gpu.allocate(RANKING_BYTES)) for _ in range(2)]
        self._mapped = gpu.allocate_mapped(2 * RANKING_BYTES)
        self._answer = Buffer(self._mapped.nbytes, self._mapped.ctypes.data)
        self._tasks: dict[tuple[int, ...], list[Task]] = {}
        self._fixed = Resolved()

    def most_rows(self, width: int, k: int) -> int:
        return RANKING_BYTES // (8 * k * blocks(width, SLICE))

    def top(self, address: int, rows: int, width: int, k: int, log_total: bool) -> Top:
        key = (address, rows, width, k, log_total)
        if key not in self._tasks:
            if len(self._tasks) == KEPT_RANKINGS:
                self._tasks, self._fixed = {}, Resolved()
            launches = self._launches(Buffer(0, address), rows, width, k, log_total)
            self._tasks[key] = [self.gpu.prepare(launch) for launch in launches]
        for task in self._tasks[key]:
            task(self._fixed)
        self.gpu.wait()
        values, ids = self._mapped[: 8 * rows * k].view(np.int32).reshape(2, rows, k).copy()
        totals = None
        if log_total:
            slices = self._mapped[RANKING_BYTES:].view(np.float32)[: rows * blocks(width, SLICE)]
            totals = np.logaddexp.reduce(slices.reshape(rows, -1), axis=1)
        return Top(ids, values.view(np.float32), totals)

    def close(self) -> None:
        self.gpu.free_mapped(self._mapped)
        for buffer in self._rounds:
            self.gpu.free(buffer.address)

    def _launches(
        self, values: Pointer, rows: int, width: int, k: int, log_total: bool
    ) -> Iterator[Launch]:
        ids: Pointer | None = None
        totals = self._answer.at(RANKING_BYTES) if log_total else None
        spare, other = self._rounds
        while True:
            slices = blocks(width, SLICE)
            out = self._answer if slices == 1 else spare
            out_ids = out.at(4 * rows * slices * k)
            arguments = (values, ids, out, out_ids, totals, width, k)
            yield Launch(TOP, "top", (rows, slices), THREADS, arguments)
            if slices == 1:
                return
            values, ids, totals, width = out, out_ids, None, slices * k
            spare, other = other, spare


@attrs.frozen(eq=False)
class DeviceRows:
    ranker: Ranker
    address: int
    width: int
    chosen: Sequence[int]  # Rows of the float32 matrix at `address`.

    def __len__(self) -> int:
        return len(self.chosen)

    def take(self, rows: Sequence[int]) -> DeviceRows:
        return DeviceRows(self.ranker, self.address, self.width, [self.chosen[row] for row in rows])

    def numpy(self) -> Floats:
        values = np.empty((len(self), self.width), np.float32)
        self.ranker.gpu.enter()
        self.copy_to(values.ctypes.data)
        self.ranker.gpu.wait()
        return values

    def copy_to(self, target: int) -> None:
        for address, rows in self._runs(len(self)):
            self.ranker.gpu.copy(target, address, 4 * rows * self.width)
            target += 4 * rows * self.width

    def top(self, k: int, log_total: bool = False) -> Top:
        k = min(k, self.width)
        if not 0 < k <= LARGEST_K or not self.chosen:
            return HostRows(self.numpy()).top(k, log_total)
        self.ranker.gpu.enter()
        tops = [
            self.ranker.top(address, rows, self.width, k, log_total)
            for address, rows in self._runs(self.ranker.most_rows(self.width, k))
        ]
        if len(tops) == 1:
            return tops[0]
        ids, values, totals = zip(*tops, strict=True)
        joined_totals = np.concatenate(totals) if log_total else None
        return Top(np.concatenate(ids), np.concatenate(values), joined_totals)

    def _runs(self, longest: int) -> Iterator[tuple[int, int]]:
        """The address and the length of each run of consecutive rows."""
        chosen, first = self.chosen, 0
        for stop in range(1, len(chosen) + 1):
            if stop in (len(chosen), first + longest) or chosen[stop] != chosen[stop - 1] + 1:
                yield self.address + 4 * chosen[first] * self.width, stop - first
                first = stop
