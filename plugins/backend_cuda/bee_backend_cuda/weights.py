"""A device's one copy of each weight: matrices repacked into tiles, small tensors as float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from bee_core import progress
from bee_core.contracts.weights import Weight

from . import memory
from .formats import FORMATS, ROW_MULTIPLE, TILE_ROWS, Tiling, outputs, round_up
from .launches import Buffer, Launch, Module

if TYPE_CHECKING:
    from .gpu import Gpu

STAGING_BYTES = 32 * 2**20
GRID_BYTES = 8192

Key = TypeVar("Key")


def weights_module(weight: Weight) -> Module:
    return Module.of("weights.cu", FORMAT=weight.type)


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
            experts = weight.rows // outputs(weight)
            self._matrices[weight] = Buffer(experts * Tiling.of(weight).nbytes)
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
                    _repack(gpu, weight, buffer, staging, advance)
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


def _repack(
    gpu: Gpu, weight: Weight, target: Buffer, staging: Buffer, advance: Callable[[float], None]
) -> None:
    tiling, rows = Tiling.of(weight), weight.bytes()
    row_bytes = rows.shape[1]
    at_once = staging.nbytes // row_bytes // ROW_MULTIPLE * ROW_MULTIPLE
    # Experts that need no padding are one tall matrix.
    height = len(rows) if tiling.rows == outputs(weight) else outputs(weight)
    offset = 0
    for matrix in rows.reshape(-1, height, row_bytes):
        for first in range(0, height, at_once):
            chunk = matrix[first : first + at_once]
            tiles = round_up(len(chunk), ROW_MULTIPLE) // TILE_ROWS
            gpu.upload(staging.address, chunk)
            arguments = (staging, target.at(offset), len(chunk), weight.columns, row_bytes)
            grid = (tiles, tiling.steps)
            gpu.run(Launch(weights_module(weight), "repack", grid, 64, arguments))
            offset += tiles * tiling.tile_bytes
            advance(chunk.nbytes)
