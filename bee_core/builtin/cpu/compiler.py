"""From a program to native plans. Without memory to bind them to, the plans only measure."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Bytes, Floats
from ...contracts.errors import ConfigError
from ...contracts.ops import Value
from ...contracts.program import Encoding
from ...contracts.weights import Weight
from ...planning import GroupLayout
from . import _runtime
from .cache import CacheMemory, CacheShape
from .codec_abi import FALLBACKS, PageKernels, WindowCopy
from .schedule import Angles, Compact, Schedule, row_limit, schedule_of
from .weight_store import Matrix


@attrs.frozen(eq=False)
class Backing:
    """The memory that a program runs in."""

    weights: Mapping[Matrix, Bytes]
    streamed: Collection[Matrix]  # Those that come from the disk as they are needed.
    cache: CacheMemory
    values: Bytes


class Compiler:
    def __init__(
        self, shape: CacheShape, matrices: Mapping[tuple[Weight, type], Matrix], isa: str
    ) -> None:
        self._shape = shape
        self._program = shape.program
        self._matrices = matrices
        self._isa = isa
        self.schedules = {name: schedule_of(graph) for name, graph in shape.program.graphs.items()}
        placed = {name: each.place(shape.program.limits) for name, each in self.schedules.items()}
        self.offsets = {name: offsets for name, (offsets, _) in placed.items()}
        self.values_bytes = max(size for _, size in placed.values())  # Graphs take turns.

    def compile(self, backing: Backing | None) -> dict[str, _runtime.Plan]:
        memory = backing.cache if backing else None
        codecs = [_codecs(group, self._isa) for group in self._shape.layout.groups]
        cache = _runtime.Cache(self._shape, memory, codecs)
        return {name: self._plan(name, cache, backing) for name in self.schedules}

    def _plan(self, name: str, cache: _runtime.Cache, backing: Backing | None) -> _runtime.Plan:
        schedule = self.schedules[name]
        binder = Binder(self._shape, self._matrices, self._isa, self.offsets[name], backing)
        plan = _runtime.Plan(cache, binder)
        tapped = 0
        for op, selected, _, _ in schedule.steps:
            plan.select(selected, row_limit(self._program.limits, selected))
            if isinstance(op, ops.Tap):
                assert schedule.taps
                plan.add_copy(op.x, schedule.taps, target=tapped)
                tapped += op.x.width
            else:
                _add(plan, op, schedule)
        return plan


def _add(plan: _runtime.Plan, op: ops.Op, schedule: Schedule) -> None:
    match op:
        case ops.Input():
            pass  # The runner fills it in.
        case ops.Embed():
            plan.add_embed(op)
        case ops.Norm():
            plan.add_norm(op)
        case ops.Elementwise(function="slice"):
            plan.add_copy(op.x, op.out, source=op.start)
        case ops.Elementwise(function="concatenate", y=Value() as second):
            plan.add_copy(op.x, op.out)
            plan.add_copy(second, op.out, target=op.x.width)
        case ops.Elementwise():
            plan.add_elementwise(op)
        case ops.HadamardTransform():
            plan.add_hadamard(op)
        case ops.Convolve():
            plan.add_convolve(op)
        case ops.MatMul():
            plan.add_matmul(op)
        case ops.FeedForward():
            plan.add_feed_forward(op)
        case ops.Experts():
            plan.add_experts(op)
        case ops.StoreKeys():
            plan.add_attention(op, schedule.angles[op.rope] if op.rope else None)
        case ops.DeltaRule():
            plan.add_delta_rule(op)
        case ops.Select():
            plan.add_copy(op.x, op.out)
        case ops.Custom():
            plan.add_custom(op)
        case Angles():
            plan.add_angles(op.rope, op.out)
        case Compact():
            plan.add_compact(op.x)
        case _:
            raise ConfigError(f"The CPU backend has no {op.kind} op. Try another --backend.")


@attrs.frozen(eq=False)
class Binder:
    """Gives a plan the address of everything that an op names, and keeps it alive.

    Without a backing every address is 0, and no weight is read.
    """

    _shape: CacheShape
    _matrices: Mapping[tuple[Weight, type], Matrix]
    _isa: str
    _offsets: Mapping[Value, int]
    _backing: Backing | None
    _kept: list[np.ndarray] = attrs.field(factory=list, init=False)

    def value(self, value: Value) -> int:
        return self._backing.values.ctypes.data + self._offsets[value] if self._backing else 0

    def rows(self, value: Value, count: int) -> Floats:
        assert self._backing
        stored = self._backing.values[self._offsets[value] :][: 4 * count * value.width]
        return stored.view(np.float32).reshape(count, value.width)

    def matrix(self, weight: Weight, use: type) -> tuple[object, int, int]:
        """Its kernels, its address and its rows."""
        matrix = self._matrices[weight, use]
        address = self._backing.weights[matrix].ctypes.data if self._backing else 0
        return matrix.kernels(self._isa), address, matrix.rows

    def stride(self, weight: Weight, use: type) -> int:
        """From one expert to the next, where they are read in place with others between them."""
        return 0 if self._matrices[weight, use].packed_bytes(self._isa) else weight.stride

    def streamed(self, experts: Weight) -> bool:
        matrix = self._matrices[experts, ops.Experts]
        return self._backing is not None and matrix in self._backing.streamed

    def array(self, values: np.ndarray, dtype: type = np.float32) -> int:
        self._kept.append(np.array(values, dtype, order="C"))
        return self._kept[-1].ctypes.data

    def vector(self, weight: Weight | None, transposed: bool = False) -> int:
        if not weight or not self._backing:
            return 0
        address = self.array(weight.floats().T if transposed else weight.floats())
        weight.evict()
        return address

    def in_place(self, weight: Weight | None) -> int:
        """A float32 vector whose values may change."""
        if not weight or not self._backing:
            return 0
        self._kept.append(weight.bytes())
        return self._kept[-1].ctypes.data

    def row(self, operand: Weight | float, width: int) -> int:
        """A vector or a number, spread over a whole row."""
        if not self._backing:
            return 0
        values = operand.floats() if isinstance(operand, Weight) else operand
        return self.array(np.broadcast_to(values, width))

    def locate(self, layer: int) -> tuple[int, int]:
        """The number of a cache layer's group, and the layer's number in it."""
        group, index = self._shape.layout.locate(layer)
        return self._shape.layout.groups.index(group), index

    def key_scales(self, layer: int) -> tuple[int, int]:
        """For keys, and for queries."""
        group, index = self._shape.layout.locate(layer)
        if group.key_scales is None:
            return 0, 0
        scales = group.key_scales[index].reshape(group.kv_heads, group.head_dim)
        return self.array(scales), self.array(1 / scales)

    def recurrent(self, layer: int) -> tuple[int, int, int]:
        """Slot 0's state, the floats from one slot to the next, and the journal."""
        if not self._backing:
            return 0, 0, 0
        cache, shape = self._backing.cache, self._shape
        state = cache.states.ctypes.data + shape.state_offsets[layer]
        journal = cache.journal.ctypes.data + shape.journal_offsets[layer]
        return state, shape.state_bytes // 4, journal


@attrs.frozen(eq=False)
class PageCodec:
    """One side of the cache, for one instruction set. Without kernels, the reference runs."""

    nbytes: int
    signs: Floats | None  # The basis: [before, after over sqrt(size)].
    kernels: PageKernels | WindowCopy | None
    encode: Callable[[Floats, int], Bytes]
    decode: Callable[[Bytes], Floats]


def _codecs(group: GroupLayout, isa: str) -> list[PageCodec]:
    if not group.keys or not group.values:
        return []
    keys, values = _codec(group.keys, isa), _codec(group.values, isa)
    if isinstance(kernels := values.kernels, PageKernels):
        encode, decode = kernels.encode_values, kernels.decode_values
        kernels = attrs.evolve(
            kernels, encode=encode or kernels.encode, decode=decode or kernels.decode
        )
    return [keys, attrs.evolve(values, kernels=kernels)]


def _codec(encoding: Encoding, isa: str) -> PageCodec:
    kernels, page_format = encoding.kernels, encoding.format
    if isinstance(kernels, Mapping):
        kernels = next((kernels[name] for name in FALLBACKS[isa] if name in kernels), None)
    if not isinstance(kernels, PageKernels | WindowCopy | None):
        raise ConfigError(
            f"The CPU kernels of {encoding.codec} are a {type(kernels).__name__}, not a mapping of "
            "PageKernels. Update the package that provides them."
        )
    signs = None
    if basis := page_format.basis:
        signs = np.array([basis.signs_before, basis.signs_after / math.sqrt(basis.size)], "f4")
    return PageCodec(page_format.nbytes, signs, kernels, page_format.encode, page_format.decode)
