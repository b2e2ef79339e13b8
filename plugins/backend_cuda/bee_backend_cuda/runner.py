"""A loaded program. A decode or verify step is one copy of its tables and one graph launch."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bee_core.contracts.arrays import Bytes
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Batch, Output, Segment
from bee_core.contracts.weights import Weight
from bee_core.planning import PathTable, SlotSnapshot, kept_paths

from . import memory, snapshots
from .host_visits import HostVisits
from .launches import Fetch, HostWork, Send, Work, prepare_fixed
from .lowering import attention, delta
from .lowering.context import Resources
from .rows import DeviceRows, Ranker
from .splits import prompt_rows
from .state import Region
from .streaming import Streamer
from .tables import WALK_INTS, Shape, Span, Tables, commit_tables
from .varying import Resolved

if TYPE_CHECKING:
    from .gpu import Gpu, Graph, Task
    from .sizing import Lowered

KEPT_SHAPES, KEPT_SEALS = 64, 1024


class Stage(NamedTuple):
    """Launches that follow each other on the card, and then what the host does, if anything."""

    tasks: list[Task]
    then: HostWork | None


class CudaRunner:
    def __init__(self, gpu: Gpu, ranker: Ranker, resources: Resources, lowered: Lowered) -> None:
        self._gpu, self._ranker, self.resources, self.lowered = gpu, ranker, resources, lowered
        buffers = [*resources.cache_buffers, *resources.recurrent_buffers]
        self._allocation = memory.allocate(gpu, [*buffers, *resources.scratch.buffers])
        for buffer, values in resources.scratch.contents.items():
            gpu.upload(buffer.address, values)
        self._saver = snapshots.Saver(gpu, resources.snapshot_bytes)
        self._streamer: Streamer | None = None
        self._visits = HostVisits(gpu)
        self._stages = {key: list(self._prepare(work)) for key, work in lowered.items()}
        self._embeddings = {
            name: [(op.table.bytes(), op.placeholder) for op in uses.embeds]
            for name, uses in resources.uses.items()
        }
        # A shape that has come once has no graphs yet. Those of a second visit are recorded.
        self._graphs: OrderedDict[Shape, list[Graph]] = OrderedDict()
        self._sizes = functools.lru_cache(KEPT_SHAPES)(Resolved)
        self._sealing = functools.lru_cache(KEPT_SEALS)(self._prepare_sealing)
        self._committing = functools.cache(self._prepare_commit)
        self._segments: Sequence[Segment] = ()
        self.preparations = 0

    def tables(self, batch: Batch) -> Tables:
        tokens = batch.tokens
        entries = [
            table[tokens if placeholder is None else np.where(tokens < 0, placeholder, tokens)]
            for table, placeholder in self._embeddings[batch.graph]
        ]
        return Tables(batch, entries, self.resources.layout, self.resources.splittings)

    def forward(self, batch: Batch) -> Output:
        resources, gpu = self.resources, self._gpu
        tables = self._checked_tables(batch)
        gpu.enter()
        self._feed(batch, tables.shape.rows)
        gpu.upload(resources.tables.address, tables.values)
        for seals in tables.early_seals:
            self._sealing(*seals)()
        self._run(batch, tables.shape)
        self._segments = batch.segments
        return self._output(tables.shape)

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        kept = kept_paths(self._segments, paths)
        moves = any(path[-1] != len(path) - 1 for *_, path in kept)
        if kept and (moves or self.resources.recurrent):
            self._gpu.enter()
            self._gpu.upload(self.resources.tables.address, commit_tables(PathTable.accepted(kept)))
            self._committing(len(kept), moves)()

    def save(self, slot: int, length: int) -> Snapshot:
        return self._saver.save(self._regions(slot, length), length)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, SlotSnapshot)
        snapshots.write(self._gpu, self._regions(slot, snapshot.length), snapshot.arrays)

    def read_page(self, page: int) -> Bytes:
        regions, data = self._page(page), np.empty(self.resources.program.page_bytes(), np.uint8)
        snapshots.read(self._gpu, regions, snapshots.split(regions, data))
        return data

    def write_page(self, page: int, data: Bytes) -> None:
        regions = self._page(page)
        snapshots.write(self._gpu, regions, snapshots.split(regions, np.ascontiguousarray(data)))

    def reload(self, weight: Weight, rows: range) -> None:
        self._gpu.enter()
        self.resources.weights.reload(self._gpu, weight, rows)

    def close(self) -> None:
        if not self._allocation:
            return
        self._gpu.enter()
        self._gpu.wait()
        while self._graphs:
            self._forget_oldest()
        self._saver.close()
        self._visits.close()
        if self._streamer:
            self._streamer.close()
        self._gpu.free(self._allocation)
        self._allocation = 0

    def _prepare(self, work: Iterable[Work | HostWork]) -> Iterator[Stage]:
        tasks: list[Task] = []
        for each in work:
            if isinstance(each, HostWork):
                yield Stage(tasks, each)
                tasks = []
            else:
                tasks.append(self._gpu.prepare(each))
        yield Stage(tasks, None)

    def _prepare_sealing(self, group: int, seals: Span, layers: range) -> Callable[[], None]:
        cache, place = self.resources.caches[group], self.resources.tables.at(seals.at)
        return prepare_fixed(self._gpu, [attention.seal(cache, place, seals.entries, layers)])

    def _prepare_commit(self, count: int, moves: bool) -> Callable[[], None]:
        resources = self.resources
        walks = resources.tables.at(4 * WALK_INTS * count), resources.tables, count
        launches = [attention.keep_path(cache, *walks) for cache in resources.caches if moves]
        if resources.recurrent:
            launches.append(delta.replay(resources.recurrent, *walks))
        return prepare_fixed(self._gpu, launches)

    def _checked_tables(self, batch: Batch) -> Tables:
        """Kernels trust the tables, and a fault on the device would end the process's context."""
        resources, limits = self.resources, self.resources.program.limits
        if not self._allocation:
            raise ValueError("the runner is closed")
        resources.layout.check(batch)
        tables = self.tables(batch)
        too_many = len(batch.wanted) > limits.wanted_rows and resources.uses[batch.graph].selects
        prompts = [segment.count for segment in batch.segments if segment.prompt]
        too_many |= sum(prompts) > prompt_rows(limits)
        if too_many or tables.values.nbytes > resources.tables.nbytes:
            raise ValueError(f"the batch exceeds the program's {limits}")
        return tables

    def _feed(self, batch: Batch, count: int) -> None:
        uses = self.resources.uses[batch.graph]
        for embed in uses.embeds:
            if batch.embeddings is not None and embed.placeholder is None:
                values = np.zeros((count, embed.out.width), np.float32)
                values[batch.tokens < 0] = batch.embeddings
                self._gpu.upload(self.resources.fed(embed.out).address, values)
        for op in uses.inputs:
            rows, address = batch.inputs[op.name], self.resources.fed(op.out).address
            if isinstance(rows, DeviceRows) and rows.ranker is self._ranker:
                assert (len(rows), rows.width) == (count, op.out.width)
                rows.copy_to(address)
            else:
                values = np.asarray(rows.numpy(), np.float32).reshape(count, op.out.width)
                self._gpu.enter()  # The rows may have come from another card.
                self._gpu.upload(address, values)

    def _run(self, batch: Batch, shape: Shape) -> None:
        stages, sizes = self._stages[shape.graph, shape.prefill], self._sizes(shape)
        # A prompt's shape seldom comes again, and its kernels outlast their launches.
        recurs = not shape.prefill and not batch.segments[-1].prompt
        graphs = self._recorded(shape, stages, sizes) if recurs else []
        for number, (tasks, then) in enumerate(stages):
            if graphs:
                graphs[number]()
            else:
                for task in tasks:
                    task(sizes)
            if isinstance(then, Fetch):
                self._streamer = self._streamer or Streamer(self._gpu)
                self._streamer.fetch(then)
            elif isinstance(then, Send):
                self._visits.send(then, sizes.of(then.rows))
            elif then and (rows := sizes.of(then.rows)):
                self._visits.receive(batch, then, rows)

    def _recorded(self, shape: Shape, stages: list[Stage], sizes: Resolved) -> list[Graph]:
        graphs = self._graphs.get(shape)
        if not graphs:
            self.preparations += 1
            recorded = [] if graphs is None else [self._gpu.record(s.tasks, sizes) for s in stages]
            self._graphs[shape] = graphs = recorded
        self._graphs.move_to_end(shape)
        if len(self._graphs) > KEPT_SHAPES:
            self._forget_oldest()
        return graphs

    def _forget_oldest(self) -> None:
        for graph in self._graphs.popitem(last=False)[1]:
            graph.close()

    def _output(self, shape: Shape) -> Output:
        resources, result, taps = self.resources, None, None
        uses = resources.uses[shape.graph]
        if value := resources.program.graphs[shape.graph].result:
            rows = shape.wanted.entries if uses.selects else shape.rows
            result = self._rows(resources.result.address, value.width, rows)
        if uses.tap_width:
            taps = self._rows(resources.taps.address, uses.tap_width, shape.rows)
        return Output(result, taps)

    def _rows(self, address: int, width: int, count: int) -> DeviceRows:
        return DeviceRows(self._ranker, address, width, range(count))

    def _regions(self, slot: int, length: int) -> list[Region]:
        return [region for state in self.resources.states for region in state.regions(slot, length)]

    def _page(self, page: int) -> list[Region]:
        return [cache.page(page) for cache in self.resources.caches if not cache.layout.ring]
