"""What every op needs while it is lowered: where its values live, and how many rows they have."""

from __future__ import annotations

from typing import Any, NamedTuple

from bee_core.contracts import ops
from bee_core.contracts.ops import Graph, Op, Value
from bee_core.contracts.program import Program

from ..cards import Card
from ..formats import BLOCK_COLUMNS, round_up
from ..launches import Buffer, Place, Pointer
from ..memory import ALIGNMENT, Scratch
from ..splits import Splitting
from ..state import KeyValueCache, RecurrentStates
from ..tables import Shape, most_ints, offsets
from ..weights import WeightStore

MULTIPLYING = (ops.MatMul, ops.FeedForward, ops.Experts)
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


class Uses:
    """In which forms each value of a graph is read, and by which op last."""

    def __init__(self, graph: Graph) -> None:
        self.as_operand: set[Value] = set()
        self.as_floats: set[Value] = {graph.result} if graph.result else set()
        last: dict[Value, Op] = {}
        for op in graph.ops:
            reads = op.reads()
            last.update(dict.fromkeys(reads + op.writes(), op))
            if isinstance(op, MULTIPLYING):
                self.as_operand.add(op.x)
                reads = [op.residual] if op.residual else []
            self.as_floats.update(reads)
        self.ending: dict[Op, list[Value]] = {op: [] for op in graph.ops}
        for value, op in last.items():
            self.ending[op].append(value)
        self.table = next((op.table for op in graph.ops if isinstance(op, ops.Embed)), None)
        self.selects = any(isinstance(op, ops.Select) for op in graph.ops)


class Resources:
    """A program's buffers, whether or not they have been allocated."""

    def __init__(self, program: Program, weights: WeightStore, card: Card) -> None:
        self.program, self.weights, self.card = program, weights, card
        self.scratch = Scratch()
        self.cache = KeyValueCache(program) if program.cache_layers() else None
        self.recurrent = RecurrentStates(program) if program.recurrent_layers() else None
        self.splitting = Splitting(self.cache, program.limits, card) if self.cache else None
        self.uses = {name: Uses(graph) for name, graph in program.graphs.items()}
        ints = max(most_ints(program.limits, uses.table) for uses in self.uses.values())
        self.tables = self.scratch.named("tables", 4 * ints)

    def fed(self, value: Value, rows: int) -> Buffer:
        """A value that the host writes before a pass."""
        return self.scratch.named(value, 4 * rows * value.width)

    def result(self, width: int, rows: int) -> Buffer:
        return self.scratch.named("result", 4 * rows * width)

    def taps(self, width: int, rows: int) -> Buffer:
        return self.scratch.named("taps", 4 * rows * width)


class Pass:
    def __init__(self, resources: Resources, shape: Shape) -> None:
        self.resources, self.shape = resources, shape
        self.weights, self.scratch = resources.weights, resources.scratch
        self.graph, self._uses = resources.program.graphs[shape.graph], resources.uses[shape.graph]
        self.rows = shape.rows
        # Whether cuBLAS multiplies. Select turns it off.
        self.bulk = shape.prefill and resources.program.limits.prefill_rows > FEW_ROWS
        self.tapped = 0  # Columns of the taps written so far.
        self._places: dict[Value, Sink] = {}
        self._temporary_bytes = 0
        self._temporary_operands: list[Buffer | None] = []
        self.scratch.release_all()

    def table(self, part: str) -> Place:
        return self.resources.tables.at(4 * getattr(offsets(self.shape), part))

    def floats(self, value: Value | None) -> Any:
        return None if value is None else self._places[value].floats

    def operand(self, value: Value) -> Operand:
        return self._places[value].operand

    def sink(self, value: Value, *, floats: Pointer | None = None) -> Sink:
        """Room for a value, in each form that is read. `floats` is where it already lies."""
        if floats is None and value is self.graph.result:
            floats = self.resources.result(value.width, self.rows)
        elif floats is None and value in self._uses.as_floats:
            floats = self._floats(value.width, self.rows)
        operand = Operand()
        if value in self._uses.as_operand:
            operand = self._operand(value.width, self.rows, not self.bulk)
        self._places[value] = Sink(operand, floats, value.width)
        return self._places[value]

    def temporary(self, nbytes: int) -> Place:
        """Room until the op's end, as are the next two."""
        start = self._temporary_bytes
        self._temporary_bytes += round_up(nbytes, ALIGNMENT)
        return self.scratch.named("temporary", self._temporary_bytes).at(start)

    def temporary_floats(self, width: int, rows: int | None = None) -> Place:
        return self.temporary(4 * width * (rows or self.rows))

    def temporary_operand(self, width: int, rows: int | None = None) -> Operand:
        operand = self._operand(width, rows or self.rows, not self.bulk)
        self._temporary_operands.append(operand.data)
        return operand

    def retire(self, op: Op) -> None:
        self.scratch.release(*self._temporary_operands)
        self._temporary_operands, self._temporary_bytes = [], 0
        for value in self._uses.ending[op]:
            place = self._places.pop(value)
            self.scratch.release(place.operand.data)
            if isinstance(place.floats, Buffer):
                self.scratch.release(place.floats)

    def _floats(self, width: int, rows: int) -> Buffer:
        return self.scratch.borrow(("floats", width), 4 * rows * width)

    def _operand(self, width: int, rows: int, tiled: bool) -> Operand:
        # A buffer keeps one width and one order, so that its padding stays zero.
        pitch = round_up(width, BLOCK_COLUMNS)
        data = self.scratch.borrow(("operand", width, tiled), 2 * round_up(rows, 8) * pitch)
        return Operand(data, pitch, tiled)
