"""A device's one copy of each weight: matrices repacked into tiles, small tensors as float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from bee_core import progress
from bee_core.contracts.weights import Weight

from . import memory
from .formats import FORMATS, ROW_MULTIPLE, TILE_ROWS, Tiling, outputs, round_up
from .launches import Buffer, Launch, Module, Pointer

if TYPE_CHECKING:
    from .gpu import Gpu

STAGING_BYTES = 32 * 2**20
GRID_BYTES = 8192

Key = TypeVar("Key")


def weights_module(weight: Weight) -> Module:
    return Module.of("weights.cu", FORMAT=weight.type)


def tiled_bytes(weight: Weight) -> int:
    return weight.rows // outputs(weight) * Tiling.of(weight).nbytes


@functools.cache
def grid_bytes(kind: str) -> np.ndarray:
    import gguf  # Late: it is slow to import, and few models have these types.

    quant = getattr(gguf.quants, kind)
    quant.init_grid()
    return np.asarray(quant.grid, np.uint8).ravel()


class WeightStore:
    """Asking for a weight plans it. `upload` then brings in whatever is new."""

    def __init__(self) -> None:
        self._matrices: dict[Weight, Buffer] = {}
        self._vectors: dict[Weight, Buffer] = {}
        self._tables: dict[Weight, Buffer] = {}
        self._grids: dict[str, Buffer] = {}
        self._allocations: list[int] = []
        self._staging = Buffer(STAGING_BYTES)  # For reloading.

    def matrix(self, weight: Weight) -> Buffer:
        if weight not in self._matrices:
            self._matrices[weight] = Buffer(tiled_bytes(weight))
        return self._matrices[weight]

    def floats(self, weight: Weight | None) -> Buffer | None:
        if weight is None:
            return None
        return self._vectors.setdefault(weight, Buffer(4 * weight.rows * weight.columns))

    def table(self, weight: Weight) -> Buffer:
        """As the file has it."""
        return self._tables.setdefault(weight, Buffer(weight.nbytes))

    def grid(self, weight: Weight) -> Buffer | None:
        if not FORMATS[weight.type].has_grid:
            return None
        return self._grids.setdefault(weight.type, Buffer(GRID_BYTES))

    @property
    def nbytes(self) -> int:
        return memory.total_bytes(self._buffers())

    @property
    def modules(self) -> set[Module]:
        return {weights_module(weight) for weight in self._matrices}

    def upload(self, gpu: Gpu) -> None:
        matrices, vectors, grids = _new(self._matrices), _new(self._vectors), _new(self._grids)
        tables = _new(self._tables)
        new = [buffer for buffer in self._buffers() if not buffer.address]
        staging = Buffer(STAGING_BYTES, gpu.allocate(STAGING_BYTES))
        try:
            self._allocations.append(memory.allocate(gpu, new))
            for kind, buffer in grids:
                gpu.upload(buffer.address, grid_bytes(kind))
            for weight, buffer in vectors:
                gpu.upload(buffer.address, weight.floats())
            for weight, buffer in tables:
                gpu.upload(buffer.address, weight.bytes())
            total = sum(weight.nbytes for weight, _ in matrices)
            with progress.bar("Loading weights", total, in_bytes=True) as advance:
                for weight, buffer in matrices:
                    _load(gpu, weight, range(weight.rows), buffer, staging, advance)
                    weight.evict()
        except BaseException:
            for buffer in new:
                buffer.address = 0
            raise
        finally:
            gpu.wait()
            gpu.free(staging.address)

    def reload(self, gpu: Gpu, weight: Weight, rows: range) -> None:
        if weight in self._vectors:
            gpu.upload(self._vectors[weight].address, weight.floats())
        if weight in self._tables:
            start = self._tables[weight].address + rows.start * (weight.nbytes // weight.rows)
            gpu.upload(start, weight.slice_rows(rows.start, rows.stop).bytes())
        if weight in self._matrices:
            if len(weight.shape) == 2:
                first = rows.start - rows.start % ROW_MULTIPLE
                rows = range(first, min(round_up(rows.stop, ROW_MULTIPLE), weight.rows))
            if not self._staging.address:
                self._staging.address = gpu.allocate(STAGING_BYTES)
                self._allocations.append(self._staging.address)
            _load(gpu, weight, rows, self._matrices[weight], self._staging, lambda _: None)

    def forget_planned(self) -> None:
        """Drop the weights of a program that failed to load."""
        self._matrices = {weight: b for weight, b in self._matrices.items() if b.address}
        self._vectors = {weight: b for weight, b in self._vectors.items() if b.address}
        self._tables = {weight: b for weight, b in self._tables.items() if b.address}

    def close(self, gpu: Gpu) -> None:
        while self._allocations:
            gpu.free(self._allocations.pop())

    def _buffers(self) -> list[Buffer]:
        kinds = self._matrices, self._vectors, self._tables, self._grids
        return [buffer for kind in kinds for buffer in kind.values()]


def _new(table: dict[Key, Buffer]) -> list[tuple[Key, Buffer]]:
    return [(key, buffer) for key, buffer in table.items() if not buffer.address]


def repacking(weight: Weight, rows: range, source: Pointer, target: Pointer) -> Iterator[Launch]:
    """Launches that turn some of a weight's rows, which lie at `source`, into their tiles."""
    tiling, row_bytes = Tiling.of(weight), weight.nbytes // weight.rows
    height = _height(weight)
    for first in rows[::height]:
        count = min(height, rows.stop - first)
        tile = (first // height * round_up(height, ROW_MULTIPLE) + first % height) // TILE_ROWS
        places = source.at((first - rows.start) * row_bytes), target.at(tile * tiling.tile_bytes)
        grid = (round_up(count, ROW_MULTIPLE) // TILE_ROWS, tiling.steps)
        arguments = (*places, count, weight.columns, row_bytes)
        yield Launch(weights_module(weight), "repack", grid, 64, arguments)


def _height(weight: Weight) -> int:
    """Experts that need no padding are one tall matrix."""
    return outputs(weight) if outputs(weight) % ROW_MULTIPLE else weight.rows


def _load(
    gpu: Gpu,
    weight: Weight,
    rows: range,
    target: Buffer,
    staging: Buffer,
    advance: Callable[[float], None],
) -> None:
    """`rows` are whole experts, or whole pairs of tiles."""
    height = _height(weight)
    stored = (weight if weight.stride else weight.slice_rows(rows.start, rows.stop)).bytes()
    at_once = staging.nbytes // stored.shape[1] // ROW_MULTIPLE * ROW_MULTIPLE
    for matrix in rows[::height]:
        stop = min(matrix + height, rows.stop)
        for first in range(matrix, stop, at_once):
            part = range(first, min(first + at_once, stop))
            gpu.upload(staging.address, stored[first - rows.start :][: len(part)])
            for launch in repacking(weight, part, staging, target):
                gpu.run(launch)
            advance(len(part) * stored.shape[1])
