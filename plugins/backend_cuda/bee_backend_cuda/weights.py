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
        self._grids: dict[str, Buffer] = {}
        self._allocations: list[int] = []

    def matrix(self, weight: Weight) -> Buffer:
        if weight not in self._matrices:
            self._matrices[weight] = Buffer(tiled_bytes(weight))
        return self._matrices[weight]

    def floats(self, weight: Weight | None) -> Buffer | None:
        if weight is None:
            return None
        return self._vectors.setdefault(weight, Buffer(4 * weight.rows * weight.columns))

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
        new = [buffer for buffer in self._buffers() if not buffer.address]
        staging = Buffer(STAGING_BYTES, gpu.allocate(STAGING_BYTES))
        try:
            self._allocations.append(memory.allocate(gpu, new))
            for kind, buffer in grids:
                gpu.upload(buffer.address, grid_bytes(kind))
            for weight, buffer in vectors:
                gpu.upload(buffer.address, weight.floats())
            total = sum(weight.nbytes for weight, _ in matrices)
            with progress.bar("Loading weights", total, in_bytes=True) as advance:
                for weight, buffer in matrices:
                    _load(gpu, weight, buffer, staging, advance)
                    weight.evict()
        except BaseException:
            for buffer in new:
                buffer.address = 0
            raise
        finally:
            gpu.wait()
            gpu.free(staging.address)

    def forget_planned(self) -> None:
        """Drop the weights of a program that failed to load."""
        self._matrices = {weight: b for weight, b in self._matrices.items() if b.address}
        self._vectors = {weight: b for weight, b in self._vectors.items() if b.address}

    def close(self, gpu: Gpu) -> None:
        while self._allocations:
            gpu.free(self._allocations.pop())

    def _buffers(self) -> list[Buffer]:
        return [*self._matrices.values(), *self._vectors.values(), *self._grids.values()]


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
    gpu: Gpu, weight: Weight, target: Buffer, staging: Buffer, advance: Callable[[float], None]
) -> None:
    stored, height = weight.bytes(), _height(weight)
    at_once = staging.nbytes // stored.shape[1] // ROW_MULTIPLE * ROW_MULTIPLE
    for matrix in range(0, weight.rows, height):
        for first in range(matrix, matrix + height, at_once):
            rows = range(first, min(first + at_once, matrix + height))
            gpu.upload(staging.address, stored[rows.start : rows.stop])
            for launch in repacking(weight, rows, staging, target):
                gpu.run(launch)
            advance(len(rows) * stored.shape[1])
