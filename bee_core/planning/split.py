"""A model cut in two at a layer: the first part runs on the CPU and the second on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from ..contracts.backend import Device, Runner, Snapshot
from ..contracts.batch import Batch, Output
from ..contracts.ops import DeltaRule, Graph, Input, Op, StoreKeys, Value
from ..contracts.program import Encoding, PagedCache, Program
from ..host_rows import HostRows

HANDOVER = "residual"


def cut(graph: Graph, at: Value) -> tuple[Graph, Graph]:
    """The ops up to the one that writes `at`, and the rest, each with its own layer numbers."""
    end = next(index for index, op in enumerate(graph.ops) if at in op.writes()) + 1
    first, second = graph.ops[:end], (Input(name=HANDOVER, out=at), *graph.ops[end:])
    return Graph(first, at), Graph(_renumbered(second, first), graph.result)


def _renumbered(ops: Sequence[Op], before: Sequence[Op]) -> tuple[Op, ...]:
    def renumber(op: Op) -> Op:
        if not isinstance(op, StoreKeys | DeltaRule):
            return op
        kind = StoreKeys if isinstance(op, StoreKeys) else DeltaRule
        return attrs.evolve(op, layer=op.layer - sum(isinstance(other, kind) for other in before))

    return tuple(map(renumber, ops))


def share_key_scales(parts: Sequence[Program], scales: np.ndarray) -> list[Program]:
    """Give each part the rows of the whole model's key scales that are its own."""
    ends = np.cumsum([len(part.cache_layers()) for part in parts])
    scaled = []
    for part, own in zip(parts, np.split(scales, ends[:-1]), strict=True):
        assert isinstance(part.cache, PagedCache)
        cache = attrs.evolve(part.cache, key_scales=own if len(own) else None)
        scaled.append(attrs.evolve(part, cache=cache))
    return scaled


@attrs.frozen
class _Snapshots:
    parts: tuple[Snapshot, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class SplitRunner:
    """Two runners behind the face of one. A page id names a page in each."""

    def __init__(self, programs: Sequence[Program], runners: Sequence[Runner]) -> None:
        self._runners = runners
        self._layers = [len(program.cache_layers()) for program in programs]

    def forward(self, batch: Batch) -> Output:
        first, second = self._runners
        no_rows = batch.wanted[:0]  # The Select op lies in the second part.
        lower = first.forward(attrs.evolve(self._part(batch, 0), wanted=no_rows))
        assert lower.result is not None
        inputs = {**batch.inputs, HANDOVER: lower.result}
        upper = second.forward(attrs.evolve(self._part(batch, 1), inputs=inputs, embeddings=None))
        if lower.taps is None or upper.taps is None:
            return Output(upper.result, upper.taps if lower.taps is None else lower.taps)
        return Output(upper.result, HostRows(np.hstack([lower.taps.numpy(), upper.taps.numpy()])))

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for runner in self._runners:
            runner.commit(paths)

    def save(self, slot: int, length: int) -> Snapshot:
        return _Snapshots(tuple(runner.save(slot, length) for runner in self._runners))

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, _Snapshots)
        for runner, part in zip(self._runners, snapshot.parts, strict=True):
            runner.restore(slot, part)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _part(self, batch: Batch, part: int) -> Batch:
        """The batch, with its sealing counted in this part's layers."""
        own, before = self._layers[part], sum(self._layers[:part])

        def unit(whole: int) -> int:
            page, layer = divmod(whole, max(sum(self._layers), 1))
            return page * own + min(max(layer - before, 0), own)

        segments = [
            attrs.evolve(segment, seal=range(unit(segment.seal.start), unit(segment.seal.stop)))
            for segment in batch.segments
        ]
        return attrs.evolve(batch, segments=segments)


@attrs.frozen(eq=False)
class SplitDevice:
    """Loads a short-lived program of the whole model onto devices that each hold a part of it."""

    devices: Sequence[Device]
    encodings: Sequence[Encoding]  # For keys and values alike, on each device.
    at: Value
    description: str = "two devices"

    def load(self, program: Program) -> Runner:
        ((name, graph),) = program.graphs.items()
        programs = []
        for part, encoding in zip(cut(graph, self.at), self.encodings, strict=True):
            cache = program.cache
            if isinstance(cache, PagedCache):
                cache = attrs.evolve(cache, keys=encoding, values=encoding)
            programs.append(Program({name: part}, cache, program.limits))
        runners = [device.load(part) for device, part in zip(self.devices, programs, strict=True)]
        return SplitRunner(programs, runners)

    def close(self) -> None:
        pass
