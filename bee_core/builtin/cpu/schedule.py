"""A graph as the runtime runs it: its steps in order, and where each value lives meanwhile."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from ...contracts import ops
from ...contracts.ops import Graph, Op, Value
from ...contracts.program import Limits
from .memory import aligned

MAX_LINEARS = 8  # Of one native product.
ROW_WISE = (
    ops.Norm,
    ops.Elementwise,
    ops.HadamardTransform,
    ops.MatMul,
    ops.FeedForward,
    ops.Experts,
    ops.Custom,
)


@attrs.frozen(eq=False, kw_only=True)
class Angles(Op):
    """Each row's rotary cosines and sines, which every layer with this `rope` shares."""

    rope: ops.Rope
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Compact(Op):
    """Move the wanted rows of `x` to its top."""

    x: Value


class Step(NamedTuple):
    op: Op
    selected: bool  # It sees only the wanted rows.
    reads: Sequence[Value]
    writes: Sequence[Value]


@attrs.frozen(eq=False)
class Schedule:
    steps: Sequence[Step]
    result: Value | None
    selected_result: bool
    angles: Mapping[ops.Rope, Value]
    taps: Value | None  # All the taps, side by side.

    def place(self, limits: Limits) -> tuple[dict[Value, int], int]:
        """Each value's offset in an arena, and its size. Values that never meet share bytes."""
        last_use = {value: at for at, s in enumerate(self.steps) for value in (*s.writes, *s.reads)}
        offsets: dict[Value, int] = {}
        alive: dict[Value, tuple[int, int]] = {}
        size = 0

        def settle(value: Value, selected: bool) -> None:
            nonlocal size
            nbytes = aligned(4 * value.width * row_limit(limits, selected))
            start = 0
            for taken_start, taken_stop in sorted(alive.values()):
                if start + nbytes <= taken_start:
                    break
                start = taken_stop
            offsets[value], alive[value] = start, (start, start + nbytes)
            size = max(size, start + nbytes)

        # The caller writes these before the first step.
        for step in self.steps:
            if isinstance(step.op, ops.Input | ops.Embed):
                settle(step.op.out, selected=False)
        for at, step in enumerate(self.steps):
            for value in step.writes:
                if value not in offsets:
                    settle(value, step.selected)
            for value in {*step.reads, *step.writes} - {self.result, self.taps}:
                if last_use[value] == at:
                    del alive[value]
        return offsets, size


def row_limit(limits: Limits, selected: bool) -> int:
    return min(limits.wanted_rows, limits.rows) if selected else limits.rows


# Fitting a model to memory sizes the same graph many times.
_schedules = weakref.WeakKeyDictionary[Graph, Schedule]()


def schedule_of(graph: Graph) -> Schedule:
    if graph not in _schedules:
        _schedules[graph] = _schedule(graph)
    return _schedules[graph]


def _schedule(graph: Graph) -> Schedule:
    taps = Value(graph.tap_width) if graph.tap_width else None
    angles: dict[ops.Rope, Value] = {}
    steps = []
    for op, selected in _select_early(graph):
        reads, writes = op.reads(), op.writes()
        if isinstance(op, ops.StoreKeys) and op.rope:
            if op.rope not in angles:
                out = angles[op.rope] = Value(2 * len(op.rope.frequencies))
                steps.append(Step(Angles(rope=op.rope, out=out), False, [], [out]))
            reads.append(angles[op.rope])
        if isinstance(op, ops.Tap) and taps:
            writes.append(taps)
        steps += [Step(part, selected, reads, writes) for part in _split(op)]
    selected_result = any(step.selected and graph.result in step.writes for step in steps)
    return Schedule(steps, graph.result, selected_result, angles, taps)


def _select_early(graph: Graph) -> list[tuple[Op, bool]]:
    """Drop unwanted rows before the row-wise ops that lead up to Select: most of a last layer."""
    kinds = [type(op) for op in graph.ops]
    select = kinds.index(ops.Select) if ops.Select in kinds else len(kinds)
    if not any(graph.result in op.writes() for op in graph.ops[select:]):
        return [(op, False) for op in graph.ops[:select]]
    first = select
    while isinstance(graph.ops[first - 1], ROW_WISE):
        first -= 1
    after = graph.ops[first:]
    written = {value for op in after for value in op.writes()}
    carried = dict.fromkeys(value for op in after for value in op.reads() if value not in written)
    selected = [*(Compact(x=value) for value in carried), *after]
    return [*((op, False) for op in graph.ops[:first]), *((op, True) for op in selected)]


def _split(op: Op) -> Iterator[Op]:
    if not isinstance(op, ops.MatMul):
        yield op
        return
    for at in range(0, len(op.linears), MAX_LINEARS):
        part = slice(at, at + MAX_LINEARS)
        yield attrs.evolve(op, linears=op.linears[part], out=op.out[part])
