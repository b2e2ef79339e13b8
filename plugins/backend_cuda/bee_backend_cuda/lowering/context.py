"""What every op needs while it is lowered: where its values live, and how many rows they have."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.ops import Graph, Op, Value
from bee_core.contracts.program import Limits, Program
from bee_core.contracts.weights import Weight
from bee_core.planning import CacheLayout, last_uses

from ..cards import Card
from ..formats import BLOCK_COLUMNS, FORMATS, round_up
from ..launches import Buffer, Place, Pointer
from ..memory import ALIGNMENT, Scratch
from ..splits import Splitting, prompt_rows
from ..state import GroupCache, RecurrentStates
from ..tables import most_bytes
from ..varying import SHAPE, Varying
from ..weights import WeightStore, tiled_bytes
from .folding import ROW_NORM_BYTES, FoldedNorms

FEW_ROWS = 64  # A program whose prefill has no more rows than this gains nothing by cuBLAS.


class Operand(NamedTuple):
    """As in kernels/activations.cuh, like `Sink`."""

    data: Buffer | None = None
    pitch: int = 0
    tiled: bool = False


class Sink(NamedTuple):
    operand: Operand = Operand()
    floats: Pointer | None = None
    pitch: int = 0


class Folding(NamedTuple):
    """As in kernels/folded_norm.cuh, like `Scaling`."""

    norms: Buffer | None = None
    weight: Buffer | None = None
    out: Operand = Operand()


class Scaling(NamedTuple):
    norms: Buffer | None = None
    next: Buffer | None = None
    inverse_width: float = 0.0
    epsilon: float = 0.0


def most_rows(limits: Limits, prefill: bool) -> int:
    shared = limits.slots * limits.draft_rows + prompt_rows(limits)
    return limits.prefill_rows if prefill else min(shared, limits.rows)


class Uses:
    """In which forms each value of a graph is read, and what the host feeds and takes."""

    def __init__(self, graph: Graph) -> None:
        self.as_operand: set[Value | None] = set()
        self.as_floats: set[Value | None] = set()
        for op in graph.ops:
            if isinstance(op, ops.MatMul | ops.FeedForward | ops.Experts):
                operands = {op.x, op.router_x if isinstance(op, ops.Experts) else None}
                self.as_operand |= operands
                self.as_floats.update(set(op.reads()) - operands, [op.residual])
            else:
                self.as_floats.update(op.reads())
        self.ending = last_uses(graph)
        self.embeds = [op for op in graph.ops if isinstance(op, ops.Embed)]
        self.inputs = [op for op in graph.ops if isinstance(op, ops.Input)]
        self.selects = any(isinstance(op, ops.Select) for op in graph.ops)
        self.tap_width = graph.tap_width


class Resources:
    """A program's buffers, whether or not they have been allocated."""

    def __init__(self, program: Program, weights: WeightStore, card: Card) -> None:
        self.program, self.weights, self.card = program, weights, card
        self.layout = layout = CacheLayout(program)
        self.caches = [GroupCache(group, program) for group in layout.groups]
        self.splittings = [Splitting(group, program, card) for group in layout.groups]
        self.cache_buffers = [b for c in self.caches for b in (c.window_buffer, c.pages_buffer)]
        self.states: list[GroupCache | RecurrentStates] = [*self.caches]
        self.recurrent, self.recurrent_buffers = None, []
        if layout.recurrent:
            self.recurrent = RecurrentStates(layout.recurrent, program.limits)
            self.recurrent_buffers = [self.recurrent.buffer, self.recurrent.tape]
            self.states.append(self.recurrent)
        self.snapshot_bytes = sum(state.most_snapshot_bytes for state in self.states)
        self.uses = {name: Uses(graph) for name, graph in program.graphs.items()}
        self.scratch = Scratch()
        self.result, self.taps = self.scratch.named("result", 0), self.scratch.named("taps", 0)
        for uses in self.uses.values():
            entries = [op.table.nbytes // op.table.rows for op in uses.embeds]
            nbytes = most_bytes(program.limits, len(self.caches), entries)
            self.tables = self.scratch.named("tables", nbytes)

    def fed(self, value: Value) -> Buffer:
        """A value that the host writes before a pass."""
        return self.scratch.named(value, 4 * self.program.limits.rows * value.width)


def _streamed(graph: Graph) -> dict[Op, list[Op]]:
    """The host's stages that prefill runs on the card: those of all rows, in known types."""
    before_select = takewhile(lambda op: not isinstance(op, ops.Select), graph.ops)
    stages = {op: op.ops for op in before_select if isinstance(op, ops.Offload) and op.ops}
    return {
        op: stage
        for op, stage in stages.items()
        if all(weight.type in FORMATS for inner in stage for weight in inner.weights())
    }


class Pass:
    """One graph in one role. Buffers are made for `most_rows`, and launches for `rows`."""

    def __init__(self, resources: Resources, graph: str, prefill: bool) -> None:
        self.resources, self.prefill, limits = resources, prefill, resources.program.limits
        self.weights, self.scratch = resources.weights, resources.scratch
        self.graph = resources.program.graphs[graph]
        self.rows, self.most_rows = SHAPE.part("rows"), most_rows(limits, prefill)
        self.bulk = prefill and limits.prefill_rows > FEW_ROWS  # Whether cuBLAS multiplies.
        self.streamed = _streamed(self.graph) if self.bulk else {}
        running = tuple(inner for op in self.graph.ops for inner in self.streamed.get(op, [op]))
        self.uses = Uses(Graph(running, self.graph.result))
        self.passing: dict[Weight, Place] | None = None  # The matrices of a streamed stage.
        self.folded = FoldedNorms(None if self.bulk else self.graph)
        self.scalings: dict[Operand, Scaling] = {}  # Of the operands that folded norms leave.
        self.tapped = 0  # Columns of the taps written so far.
        self._places: dict[Value, Sink] = {}
        self._temporary_bytes = 0
        self._temporary_operands: list[Buffer | None] = []
        self.scratch.release_all()

    def keep_wanted_rows(self) -> None:
        self.rows, self.bulk = SHAPE.part("wanted").part("entries"), False
        self.most_rows = min(self.most_rows, self.resources.program.limits.wanted_rows)

    def matrix(self, weight: Weight) -> Pointer:
        if self.passing is None:
            return self.weights.matrix(weight)
        if weight not in self.passing:
            start = sum(map(tiled_bytes, self.passing))
            self.passing[weight] = self.scratch.named("passing", start + tiled_bytes(weight)).at(
                start
            )
        return self.passing[weight]

    def table(self, span: Varying) -> Place:
        return self.resources.tables.at(span.part("at"))

    def constant(self, values: np.ndarray, dtype: type = np.float32) -> Buffer:
        return self.scratch.constant(values.astype(dtype))

    def floats(self, value: Value | None) -> Any:
        return None if value is None else self._places[value].floats

    def operand(self, value: Value) -> Operand:
        return self._places[value].operand

    def sink(self, value: Value, *, floats: Pointer | None = None) -> Sink:
        """Room for a value, in each form that is read. `floats` is where it already lies."""
        if floats is None and value is self.graph.result:
            floats = self.scratch.named("result", 4 * self.most_rows * value.width)
        elif floats is None and value in self.uses.as_floats:
            floats = self.borrow_floats(value)
        operand = self._operand(value.width, 1) if value in self.uses.as_operand else Operand()
        self._places[value] = Sink(operand, floats, value.width)
        return self._places[value]

    def folding(self, value: Value) -> Folding:
        """For the matmul that makes `value`: its share of the norm that follows."""
        norm = self.folded.of_input.get(value)
        if norm is None:
            return Folding()
        norms, operand = self._row_norms(norm), self.sink(norm.out).operand
        sizes = 1 / value.width, float(norm.epsilon)
        self.scalings[operand] = Scaling(norms, self.guessing_from(norm), *sizes)
        return Folding(norms, self.weights.floats(norm.weight), operand)

    def guessing_from(self, norm: ops.Norm) -> Buffer | None:
        """Where a norm leaves its factors for a folded one."""
        following = self.folded.after.get(norm)
        return self._row_norms(following) if following else None

    def borrow_floats(self, value: Value) -> Buffer:
        return self.scratch.borrow(("floats", value.width), 4 * self.most_rows * value.width)

    def temporary(self, nbytes: int) -> Place:
        """Room until the op's end, as are the next two."""
        start = self._temporary_bytes
        self._temporary_bytes += round_up(nbytes, ALIGNMENT)
        return self.scratch.named("temporary", self._temporary_bytes).at(start)

    def temporary_floats(self, width: int, per_row: int = 1) -> Place:
        return self.temporary(4 * width * per_row * self.most_rows)

    def temporary_operand(self, width: int, per_row: int = 1) -> Operand:
        operand = self._operand(width, per_row)
        self._temporary_operands.append(operand.data)
        return operand

    def retire(self, op: Op) -> None:
        self.scratch.release(*self._temporary_operands)
        self._temporary_operands, self._temporary_bytes = [], 0
        for value in self.uses.ending[op]:
            place = self._places.pop(value)
            self.scratch.release(place.operand.data)
            self.scalings.pop(place.operand, None)
            if isinstance(place.floats, Buffer):
                self.scratch.release(place.floats)

    def _row_norms(self, norm: ops.Norm) -> Buffer:
        return self.scratch.named(norm, ROW_NORM_BYTES * self.most_rows)

    def _operand(self, width: int, per_row: int) -> Operand:
        # A buffer keeps one width and one order, so that its padding stays zero.
        pitch, tiled = round_up(width, BLOCK_COLUMNS), not self.bulk
        nbytes = 2 * round_up(per_row * self.most_rows, 8) * pitch
        return Operand(self.scratch.borrow(("operand", width, tiled), nbytes), pitch, tiled)
