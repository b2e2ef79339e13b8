"""A device's weights. Matrices stay in the mapped file; norms and biases become float32."""

from __future__ import annotations

import numpy as np

from bee_core.contracts.weights import Weight

from .gpu import ALIGNMENT, Buffer, Gpu, groups

PIECE = 16  # Columns that a kernel decodes at a time.


def pieces(weight: Weight) -> int:
    return groups(weight.columns, PIECE)


def row_bytes(weight: Weight) -> int:
    """As kernels see it. Only floats can end within a piece, and they are padded with zeros."""
    return weight.nbytes // weight.rows * pieces(weight) * PIECE // weight.columns


class WeightStore:
    """Each tensor is a buffer of its own, because Metal wires the whole of any that is bound."""

    def __init__(self) -> None:
        self.matrices: dict[Weight, Buffer] = {}
        self._vectors: dict[Weight, Buffer] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.matrices.values(), *self._vectors.values()]

    def matrix(self, weight: Weight) -> Buffer:
        return self.matrices.setdefault(weight, Buffer(weight.rows * row_bytes(weight)))

    def vector(self, weight: Weight | None) -> Buffer | None:
        if weight is None:
            return None
        return self._vectors.setdefault(weight, Buffer(4 * weight.rows * weight.columns))

    def load(self, gpu: Gpu) -> None:
        """Bring in whatever has been asked for since the last time."""
        for weight, buffer in self.matrices.items():
            if not buffer.handle:
                _load_matrix(gpu, weight, buffer)
        for weight, buffer in self._vectors.items():
            if not buffer.handle:
                gpu.allocate([buffer])
                buffer.write(np.asarray(weight.floats(), np.float32))


def _load_matrix(gpu: Gpu, weight: Weight, buffer: Buffer) -> None:
    stored = weight.bytes()
    fits = stored.ctypes.data % ALIGNMENT == 0 and stored.nbytes == buffer.nbytes
    if weight.storage.mapped and fits:
        gpu.wrap(buffer, stored.reshape(-1))
    if not buffer.handle:
        gpu.allocate([buffer])
        buffer.array(np.uint8).reshape(len(stored), -1)[:, : stored.shape[1]] = stored
        weight.evict()
