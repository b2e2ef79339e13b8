"""A device's weights. Matrices stay in the mapped file; norms and biases become float32."""

from __future__ import annotations

import numpy as np

from bee_core.contracts.weights import Weight

from .gpu import ALIGNMENT, Buffer, Gpu, Part, groups

PIECE = 16  # Columns that a kernel decodes at a time.


def pieces(weight: Weight) -> int:
    return groups(weight.columns, PIECE)


def row_bytes(weight: Weight) -> int:
    """As kernels see it. Only floats can end within a piece, and they are padded with zeros."""
    return _stored_row_bytes(weight) * pieces(weight) * PIECE // weight.columns


def expert_rows(weight: Weight) -> int:
    """From one expert's first row to the next one's."""
    return weight.stride // _stored_row_bytes(weight) or weight.rows // weight.shape[0]


def _stored_row_bytes(weight: Weight) -> int:
    return weight.nbytes // weight.rows


class WeightStore:
    """Each tensor is a buffer of its own, because Metal wires the whole of any that is bound."""

    def __init__(self) -> None:
        self.matrices: dict[Weight, Buffer] = {}
        self._banks: list[Weight] = []
        self._vectors: dict[Weight, Buffer] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.matrices.values(), *self._vectors.values()]

    def matrix(self, weight: Weight) -> Part:
        """Banks of experts that are stored interleaved share the buffer of the first."""
        first = next((each for each in self._banks if _is_within(weight, each)), weight)
        if first.stride and first not in self.matrices:
            self._banks.append(first)
        buffer = self.matrices.setdefault(first, Buffer())
        skipped = (weight.offset - first.offset) // _stored_row_bytes(weight)
        rows = skipped + weight.extent // _stored_row_bytes(weight)
        buffer.nbytes = max(buffer.nbytes, rows * row_bytes(weight))
        return Part(buffer, skipped * row_bytes(weight))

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


def _is_within(weight: Weight, bank: Weight) -> bool:
    alike = weight.stride == bank.stride and weight.storage is bank.storage
    return alike and 0 <= weight.offset - bank.offset < bank.stride


def _load_matrix(gpu: Gpu, weight: Weight, buffer: Buffer) -> None:
    rows = buffer.nbytes // row_bytes(weight)
    stored = weight.storage.view(weight.offset, rows * _stored_row_bytes(weight)).reshape(rows, -1)
    fits = stored.ctypes.data % ALIGNMENT == 0 and stored.nbytes == buffer.nbytes
    if weight.storage.mapped and fits:
        gpu.wrap(buffer, stored.reshape(-1))
    if not buffer.handle:
        gpu.allocate([buffer])
        buffer.array(np.uint8).reshape(len(stored), -1)[:, : stored.shape[1]] = stored
        weight.evict()
