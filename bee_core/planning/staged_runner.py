"""The runners of a placed model's stages, behind the face of one."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, cast

import attrs
import numpy as np

from ..contracts.arrays import Bytes, Floats
from ..contracts.backend import PageAccess, Runner, Snapshot, WeightReloading
from ..contracts.batch import Batch, Output, Rows, Segment
from ..contracts.ops import Experts, Graph, Input, Op, Tap
from ..host_rows import HostRows
from .expert_cache import ExpertCache
from .placement import Role, Stage


def join(stages: Sequence[Stage], runners: Sequence[Runner]) -> Runner:
    return runners[0] if len(runners) == 1 else StagedRunner(stages, runners)


@attrs.frozen
class _Snapshots:
    parts: tuple[Snapshot, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class _Visit(NamedTuple):
    """An offloaded graph's outputs, and which of its inputs route experts that have a cache."""

    widths: list[int]
    routers: list[int]

    @classmethod
    def of(cls, graph: Graph, cached: Container[Op]) -> _Visit:
        inputs = [op.out for op in graph.ops if isinstance(op, Input)]
        routers = [op.router for op in graph.ops if isinstance(op, Experts) and op in cached]
        widths = [op.x.width for op in graph.ops if isinstance(op, Tap)]
        return cls(widths, [number for number, value in enumerate(inputs) if value in routers])


class StagedRunner:
    """A page id names a page in each stage that has a cache."""

    def __init__(self, stages: Sequence[Stage], runners: Sequence[Runner]) -> None:
        self._stages = {stage.role: stage for stage in stages}
        self._runners = {stage.role: runner for stage, runner in zip(stages, runners, strict=True)}
        self._stateful = [each for role, each in self._runners.items() if role != "offloaded"]
        self._layers = len({layer for stage in stages for layer in stage.layers})
        self._visits = {
            name: _Visit.of(graph, dict(stage.cached))
            for stage in stages
            if stage.role == "offloaded"
            for name, graph in stage.program.graphs.items()
        }
        cached = [layer for stage in stages for layer in stage.cached]
        card = cast(WeightReloading, self._runners["main"])
        self.expert_cache = ExpertCache(cached, card) if cached else None
        self._routed: list[Floats] = []  # Each cached layer's logits, in this pass.

    def forward(self, batch: Batch) -> Output:
        self._routed = []
        output = self._forward(batch)
        if self.expert_cache and self._routed and batch.role == "decode":
            self.expert_cache.learn(np.stack(self._routed))
        return output

    def _forward(self, batch: Batch) -> Output:
        main = attrs.evolve(self._own(batch, "main"), offload=functools.partial(self._run, batch))
        if "first" not in self._stages:
            return self._runners["main"].forward(main)
        no_rows = batch.wanted[:0]  # The Select op lies in the main stage.
        lower = self._runners["first"].forward(
            attrs.evolve(self._own(batch, "first"), wanted=no_rows)
        )
        widths = [value.width for value in self._stages["first"].handed_over]
        taps, *handed_over = _last_columns(lower.taps, widths)
        inputs = {**batch.inputs, **_named(handed_over)}
        upper = self._runners["main"].forward(attrs.evolve(main, inputs=inputs, embeddings=None))
        if not taps.size:
            return upper
        later = [] if upper.taps is None else [upper.taps.numpy()]
        return Output(upper.result, HostRows(np.hstack([taps, *later])))

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for runner in self._stateful:
            runner.commit(paths)

    def save(self, slot: int, length: int) -> Snapshot:
        return _Snapshots(tuple(runner.save(slot, length) for runner in self._stateful))

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, _Snapshots)
        for runner, part in zip(self._stateful, snapshot.parts, strict=True):
            runner.restore(slot, part)

    def read_page(self, page: int) -> Bytes:
        return np.concatenate([runner.read_page(page) for runner, _ in self._paged()])

    def write_page(self, page: int, data: Bytes) -> None:
        for runner, nbytes in self._paged():
            runner.write_page(page, data[:nbytes])
            data = data[nbytes:]

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _paged(self) -> list[tuple[PageAccess, int]]:
        """Each runner that has a cache, with its bytes behind a page id."""
        return [
            (cast(PageAccess, self._runners[role]), stage.program.page_bytes())
            for role, stage in self._stages.items()
            if role != "offloaded"
        ]

    def _run(self, batch: Batch, name: str, inputs: Sequence[Floats]) -> Sequence[Floats]:
        visit, count = self._visits[name], len(inputs[0])
        if not count:
            return [np.zeros((0, width), np.float32) for width in visit.widths]
        self._routed += [inputs[number].copy() for number in visit.routers]
        zeros = np.zeros((count, 3), np.int32)
        segments, tokens = [Segment(slot=0, start=0, count=count)], zeros[:, 0]
        rows = Batch(batch.role, segments, tokens, zeros, tokens[:0], name, inputs=_named(inputs))
        return _last_columns(self._runners["offloaded"].forward(rows).taps, visit.widths)[1:]

    def _own(self, batch: Batch, role: Role) -> Batch:
        """The batch, with its sealing counted in one stage's layers."""
        layers = self._stages[role].layers
        if len(layers) == self._layers:
            return batch

        def unit(whole: int) -> int:
            page, layer = divmod(whole, self._layers)
            return page * len(layers) + bisect.bisect_left(layers, layer)

        segments = [
            attrs.evolve(segment, seal=range(unit(segment.seal.start), unit(segment.seal.stop)))
            for segment in batch.segments
        ]
        return attrs.evolve(batch, segments=segments)


def _last_columns(taps: Rows | None, widths: Sequence[int]) -> list[Floats]:
    """What comes before the columns of these widths, and then each of them."""
    assert taps is not None
    values = taps.numpy()
    edges = 0, *itertools.accumulate(widths, initial=values.shape[1] - sum(widths))
    return [np.ascontiguousarray(values[:, a:b]) for a, b in itertools.pairwise(edges)]


def _named(values: Sequence[Floats]) -> dict[str, Rows]:
    return {str(number): HostRows(rows) for number, rows in enumerate(values)}
