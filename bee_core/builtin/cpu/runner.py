"""A compiled program. A forward pass is one native call, with as little Python as can be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Bytes, Floats
from ...contracts.backend import Snapshot
from ...contracts.batch import Batch, Output
from ...contracts.program import Limits
from ...host_rows import HostRows
from ...logs import get_logger
from ...planning import SlotSnapshot
from . import _runtime
from .compiler import Backing, Compiler
from .memory import allocate
from .schedule import Schedule, row_limit

log = get_logger("cpu")


@attrs.frozen(eq=False)
class _Graph:
    """A plan, and views of the values that the caller writes or reads."""

    plan: _runtime.Plan
    inputs: Sequence[tuple[str, Floats]]
    embedded: Sequence[Floats]
    result: Floats | None
    selected_result: bool
    taps: Floats | None

    @classmethod
    def of(cls, plan: _runtime.Plan, schedule: Schedule, limits: Limits) -> _Graph:
        def view(value: ops.Value, selected: bool = False) -> Floats:
            return plan.binder.rows(value, row_limit(limits, selected))

        steps = [step.op for step in schedule.steps]
        return cls(
            plan,
            [(op.name, view(op.out)) for op in steps if isinstance(op, ops.Input)],
            [view(op.out) for op in steps if isinstance(op, ops.Embed) and op.placeholder is None],
            view(schedule.result, schedule.selected_result) if schedule.result else None,
            schedule.selected_result,
            view(schedule.taps) if schedule.taps else None,
        )


class CpuRunner:
    def __init__(
        self, pool: _runtime.Pool, compiler: Compiler, backing: Backing, profile: bool
    ) -> None:
        limits = backing.cache.shape.program.limits
        plans = compiler.compile(backing)
        self._graphs = {
            name: _Graph.of(plan, compiler.schedules[name], limits) for name, plan in plans.items()
        }
        shared = allocate(max(plan.shared_bytes for plan in plans.values()))
        local = allocate(max(plan.local_bytes for plan in plans.values()) * pool.threads)
        self._open: tuple[_runtime.Executor, Backing] | None
        self._open = _runtime.Executor(pool, limits, shared, local), backing
        self._profile = profile

    def forward(self, batch: Batch) -> Output:
        executor, backing = self._parts()
        graph = self._graphs[batch.graph]
        rows = executor.describe(graph.plan, batch)
        if graph.inputs or batch.embeddings is not None:
            _fill(graph, batch, rows, backing)
        executor.forward()
        kept = len(batch.wanted) if graph.selected_result else rows
        return Output(
            None if graph.result is None else HostRows(graph.result[:kept]),
            None if graph.taps is None else HostRows(graph.taps[:rows]),
        )

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        self._parts()[0].commit(paths)

    def save(self, slot: int, length: int) -> Snapshot:
        return self._parts()[1].cache.save(slot, length)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, SlotSnapshot)
        self._parts()[1].cache.restore(slot, snapshot)

    def read_page(self, page: int) -> Bytes:
        return self._parts()[1].cache.read_page(page)

    def write_page(self, page: int, data: Bytes) -> None:
        self._parts()[1].cache.write_page(page, data)

    def profile(self) -> dict[str, float]:
        """Seconds spent so far in each kind of op, most first."""
        seconds = Counter[str]()
        for graph in self._graphs.values():
            seconds.update(graph.plan.profile())
        return dict(seconds.most_common())

    def close(self) -> None:
        if self._profile and self._open:
            spent = {name: f"{seconds * 1e3:.1f}ms" for name, seconds in self.profile().items()}
            log.info("CPU profile:", **spent)
        self._open, self._graphs = None, {}

    def _parts(self) -> tuple[_runtime.Executor, Backing]:
        if not self._open:
            raise RuntimeError("The runner is closed.")
        return self._open


def _fill(graph: _Graph, batch: Batch, rows: int, backing: Backing) -> None:
    def detached(values: Floats) -> Floats:  # It may be this runner's own last output.
        return values.copy() if np.may_share_memory(values, backing.values) else values

    inputs = [(view, detached(batch.inputs[name].numpy())) for name, view in graph.inputs]
    if batch.embeddings is not None:
        embeddings = detached(batch.embeddings)
        for view in graph.embedded:
            view[:rows][batch.tokens == -1] = embeddings
    for view, values in inputs:
        view[:rows] = values.reshape(rows, view.shape[1])
