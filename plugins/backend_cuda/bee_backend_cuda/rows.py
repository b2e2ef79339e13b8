"""Rows that stay on the device, and the ranking and drawing that spare copying a vocabulary."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.batch import Top
from bee_core.host_rows import HostRows

from .formats import blocks
from .launches import Buffer, Launch, Module, Pointer, prepare_fixed

if TYPE_CHECKING:
    from .gpu import Gpu

TOP, DRAW = Module("top.cu"), Module("draw.cu")
SLICE, THREADS, DRAW_THREADS = 8192, 512, 1024
LARGEST_K = 1024  # As in the kernel. Beyond it, the host sorts.
RANKING_BYTES = 4 * 2**20
KEPT_RANKINGS = 256


class Ranker:
    """Runs kernels/top.cu and draw.cu, which write their answers straight into host memory."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._rounds = [Buffer(RANKING_BYTES, gpu.allocate(RANKING_BYTES)) for _ in range(2)]
        self._mapped = gpu.allocate_mapped(2 * RANKING_BYTES)
        self._answer = Buffer(self._mapped.nbytes, self._mapped.ctypes.data)
        self._ranking = functools.lru_cache(KEPT_RANKINGS)(self._prepare_ranking)

    def most_rows(self, width: int, k: int) -> int:
        return RANKING_BYTES // (8 * k * blocks(width, SLICE))

    def top(self, address: int, rows: int, width: int, k: int, log_total: bool) -> Top:
        self._ranking(address, rows, width, k, log_total)()
        self.gpu.wait()
        values, ids = self._mapped[: 8 * rows * k].view(np.int32).reshape(2, rows, k).copy()
        totals = None
        if log_total:
            slices = self._mapped[RANKING_BYTES:].view(np.float32)[: rows * blocks(width, SLICE)]
            totals = np.logaddexp.reduce(slices.reshape(rows, -1), axis=1)
        return Top(ids, values.view(np.float32), totals)

    def draw(
        self, address: int, width: int, bias: tuple[Ints, Floats], temperature: float, point: float
    ) -> tuple[int, float]:
        copy, (tokens, amounts) = self._rounds[0], bias
        table = self._mapped[RANKING_BYTES:].view(np.int32)[: 2 * len(tokens)]
        table[::2], table[1::2] = tokens, amounts.view(np.int32)
        self.gpu.copy(copy.address, address, 4 * width)
        biases, keys = self._answer.at(RANKING_BYTES), divmod(int(point * 2**53), 2**27)
        arguments = (copy, width, biases, len(tokens), float(temperature), *keys, self._answer)
        self.gpu.run(Launch(DRAW, "draw", (1,), DRAW_THREADS, arguments))
        self.gpu.wait()
        return struct.unpack_from("if", self._mapped.data)

    def close(self) -> None:
        self.gpu.free_mapped(self._mapped)
        for buffer in self._rounds:
            self.gpu.free(buffer.address)

    def _prepare_ranking(self, address: int, *sizes: Any) -> Callable[[], None]:
        return prepare_fixed(self.gpu, self._launches(Buffer(0, address), *sizes))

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

    def draw(
        self, row: int, bias: tuple[Ints, Floats], temperature: float, point: float
    ) -> tuple[int, float]:
        if 8 * self.width > RANKING_BYTES:  # No room for its copy and its biases.
            return 0, math.nan
        self.ranker.gpu.enter()
        address = self.address + 4 * self.chosen[row] * self.width
        return self.ranker.draw(address, self.width, bias, temperature, point)

    def _runs(self, longest: int) -> Iterator[tuple[int, int]]:
        """The address and the length of each run of consecutive rows."""
        chosen, first = self.chosen, 0
        for stop in range(1, len(chosen) + 1):
            if stop in (len(chosen), first + longest) or chosen[stop] != chosen[stop - 1] + 1:
                yield self.address + 4 * chosen[first] * self.width, stop - first
                first = stop
