"""A device's one copy of each weight, in the form that its kernels read."""

from __future__ import annotations

import math
import mmap
from collections.abc import Collection, Iterable, Iterator

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Bytes
from ...contracts.program import Program
from ...contracts.weights import Weight
from ...loading.storage import MemoryLock
from ...planning.split_experts import mlp_weights
from . import _runtime, _weights
from .memory import HUGE_PAGE, aligned, allocate

# Packing holds this much of a tensor twice, and Ctrl-C waits for it.
CHUNK_BYTES = 16 << 20
CHUNK_ROWS = 64  # A multiple of every kernel's tile.
MOST_PACKED_SHARE = 0.75  # Of the free memory.


@attrs.frozen
class Matrix:
    """A weight that is multiplied or looked up, and whether it stays where the file has it."""

    weight: Weight
    in_place: bool

    @property
    def count(self) -> int:
        """Of experts, or 1."""
        return math.prod(self.weight.shape[:-2])

    @property
    def rows(self) -> int:
        return self.weight.rows // self.count

    def kernels(self, isa: str) -> object:
        return _weights.kernels(self.weight.type, isa, self.in_place)

    def packed_bytes(self, isa: str) -> int:
        """0 if the kernels read the file's bytes."""
        return self.count * _runtime.packed_bytes(self.kernels(isa), self.rows, self.weight.columns)


def matrices(
    program: Program, held: Collection[Matrix], pack_experts: bool = False
) -> dict[tuple[Weight, type], Matrix]:
    """How to hold each matrix of a program, by weight and by the kind of op that uses it.

    A token reads little of an embedding table or of the experts. Left in a mapped file, the rest
    need never be in memory, but experts are faster packed. A table that is also the head is read
    from the head's copy.
    """
    chosen: dict[tuple[Weight, type], Matrix] = {}
    for op in program.ops():
        for weight in _multiplied(op):
            chosen[weight, ops.Linear] = Matrix(weight, in_place=False)
        if isinstance(op, ops.Experts):
            for weight in mlp_weights(op.experts):
                packed = pack_experts or not weight.storage.mapped or Matrix(weight, False) in held
                in_place = not packed or Matrix(weight, True) in held
                chosen[weight, ops.Experts] = Matrix(weight, in_place)
    for op in program.ops():
        if isinstance(op, ops.Embed):
            packed = (op.table, ops.Linear) in chosen or Matrix(op.table, False) in held
            chosen[op.table, ops.Embed] = Matrix(op.table, in_place=not packed)
    return chosen


def _multiplied(op: ops.Op) -> Iterator[Weight]:
    match op:
        case ops.MatMul():
            yield from (linear.weight for linear in op.linears)
        case ops.FeedForward():
            yield from mlp_weights(op.mlp)
        case ops.Experts():
            yield from (each for each in (op.router, op.shared_gate) if isinstance(each, Weight))
            yield from mlp_weights(op.shared) if op.shared else ()


def can_pack_experts(program: Program, cache_bytes: int, limit: float) -> bool:
    """Packed experts cannot be paged out, so the whole program must fit with room to spare."""
    if not any(isinstance(op, ops.Experts) for op in program.ops()):
        return False
    needed = (cache_bytes + sum(weight.nbytes for weight in program.weights())) / MOST_PACKED_SHARE
    return needed < limit and _can_stay(int(needed))


def _can_stay(nbytes: int) -> bool:
    import psutil  # Late: dense models never come here.

    from ...planning.host_memory import available_bytes

    return nbytes + int(psutil.Process().memory_info().rss) < available_bytes()


class WeightStore:
    def __init__(self, pool: _runtime.Pool, isa: str, lock: bool) -> None:
        self.held: dict[Matrix, Bytes] = {}
        self.streamed: set[Matrix] = set()  # Experts that do not fit in memory.
        self._pool = pool
        self._isa = isa
        self._lock = MemoryLock() if lock else None

    def load(self, wanted: Iterable[Matrix]) -> None:
        """Bring in the matrices not yet held. They follow each other in memory as they run."""
        sizes = {each: each.packed_bytes(self._isa) for each in wanted if each not in self.held}
        experts = [matrix for matrix in sizes if matrix.in_place and matrix.count > 1]
        room = allocate(sum(map(aligned, sizes.values())))
        self._touch(room, HUGE_PAGE, write=True)
        for matrix, size in sizes.items():
            if size:
                self.held[matrix] = self._pack(matrix, room[:size])
                room = room[aligned(size) :]
            else:
                weight = matrix.weight
                stored = weight.storage.view(weight.offset, weight.extent)
                self.held[matrix] = np.require(stored, requirements=["C", "A"])
        if experts and _can_stay(sum(matrix.weight.nbytes for matrix in experts)):
            for matrix in experts:  # Now, so that no reply waits for the disk.
                self._touch(self.held[matrix], mmap.PAGESIZE, write=False)
        else:
            self.streamed.update(experts)

    def _touch(self, memory: Bytes, page_bytes: int, write: bool) -> None:
        for start in range(0, len(memory), CHUNK_BYTES):
            self._pool.touch(memory[start : start + CHUNK_BYTES], page_bytes, write)

    def _pack(self, matrix: Matrix, packed: Bytes) -> Bytes:
        weight, kernels = matrix.weight, matrix.kernels(self._isa)
        # Experts go by whole matrices, and a lone matrix by rows.
        items, multiple = (matrix.count, 1) if matrix.count > 1 else (matrix.rows, CHUNK_ROWS)
        item_bytes = weight.nbytes // items
        step = 1 if weight.stride else max(1, CHUNK_BYTES // item_bytes // multiple) * multiple
        for begin in range(0, items, step):
            end = min(begin + step, items)
            span = weight.offset + begin * (weight.stride or item_bytes), (end - begin) * item_bytes
            shape = matrix.count, matrix.rows, weight.columns
            self._pool.pack(kernels, shape, weight.storage.view(*span), packed, begin, end)
            weight.storage.evict(*span)
        if self._lock:
            self._lock.lock(packed)
        return packed
