"""A loaded program. A decode or verify step is one copy of its tables and one graph launch."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Batch, Output, Segment
from bee_core.devices.shapes import segments_fit
from bee_core.devices.trees import kept_paths

from . import memory
from .lowering import attention, delta, lower
from .lowering.context import Pass, Resources
from .rows import DeviceRows, Ranker
from .sizing import state_buffers
from .state import SavedSlot
from .tables import Shape, Tables, commit_tables, offsets

if TYPE_CHECKING:
    from .gpu import Gpu, Graph, Task

KEPT_SHAPES = 48
WATCHED_SHAPES = 8  # Prefill shapes that were not kept, but will be if they come again.


@attrs.define
class Compiled:
    """One shape's launches. They become a graph when a decoding shape comes a second time."""

    tasks: list[Task]
    graph: Graph | None = None


class CudaRunner:
    def __init__(self, gpu: Gpu, ranker: Ranker, resources: Resources) -> None:
        self._gpu, self._ranker, self.resources = gpu, ranker, resources
        cache, recurrent = state_buffers(resources)
        self._allocation = memory.allocate(gpu, [*cache, *recurrent, *resources.scratch.buffers])
        for buffer, values in resources.scratch.contents.items():
            gpu.upload(buffer.address, values)
        graphs = resources.program.graphs
        self._fed = {
            name: [op for op in graph.ops if isinstance(op, ops.Input | ops.Embed)]
            for name, graph in graphs.items()
        }
        self._embeddings = {name: u.table.bytes() for name, u in resources.uses.items() if u.table}
        self._tap_widths = {name: graph.tap_width for name, graph in graphs.items()}
        self._compiled: OrderedDict[Shape, Compiled] = OrderedDict()
        self._watched: deque[Shape] = deque(maxlen=WATCHED_SHAPES)
        self._segments: Sequence[Segment] = ()
        self.preparations = 0

    def tables(self, batch: Batch) -> Tables:
        resources = self.resources
        layers = resources.cache.layers if resources.cache else 0
        table = self._embeddings.get(batch.graph)
        return Tables(batch, table, resources.splitting, layers, resources.recurrent is not None)

    def forward(self, batch: Batch) -> Output:
        resources, gpu, tables = self.resources, self._gpu, self.tables(batch)
        cache, shape = resources.cache, tables.shape
        self._check(batch, tables)
        gpu.enter()
        self._feed(batch, shape.rows)
        gpu.upload(resources.tables.address, tables.values)
        if cache and tables.early_seals:
            seals = resources.tables.at(4 * offsets(shape).lists)
            gpu.prepare(attention.seal(cache, seals, tables.early_seals, tables.early_layers))()
        self._run(shape)
        self._segments = batch.segments
        return self._output(shape)

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        resources, kept = self.resources, kept_paths(self._segments, paths)
        launches = []
        if resources.cache and any(path[-1] != len(path) - 1 for *_, path in kept):
            launches.append(attention.keep_path(resources.cache, resources.tables, len(kept)))
        if resources.recurrent and kept:
            launches.append(delta.replay(resources.recurrent, resources.tables, len(kept)))
        if launches:
            self._gpu.enter()
            self._gpu.upload(resources.tables.address, commit_tables(kept))
        for launch in launches:
            self._gpu.prepare(launch)()

    def save(self, slot: int, length: int) -> Snapshot:
        saved = SavedSlot.empty(length, self.resources.cache, self.resources.recurrent)
        self._transfer(slot, saved, restore=False)
        return saved

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, SavedSlot)
        self._transfer(slot, snapshot, restore=True)

    def close(self) -> None:
        if not self._allocation:
            return
        self._gpu.enter()
        self._gpu.wait()
        while self._compiled:
            self._forget_oldest()
        self._gpu.free(self._allocation)
        self._allocation = 0

    def _check(self, batch: Batch, tables: Tables) -> None:
        """Kernels trust the tables, and a fault on the device would end the process's context."""
        limits, shape = self.resources.program.limits, tables.shape
        if not self._allocation:
            raise ValueError("the runner is closed")
        if (
            not segments_fit(batch, limits)
            or (shape.wanted > limits.wanted_rows and self.resources.uses[shape.graph].selects)
            or tables.values.nbytes > self.resources.tables.nbytes
        ):
            raise ValueError(f"the batch exceeds the program's {limits}")

    def _feed(self, batch: Batch, count: int) -> None:
        for op in self._fed[batch.graph]:
            address = self.resources.fed(op.out, count).address
            if isinstance(op, ops.Embed):
                if batch.embeddings is not None:
                    values = np.zeros((count, op.out.width), np.float32)
                    values[batch.tokens < 0] = batch.embeddings
                    self._gpu.upload(address, values)
                continue
            rows = batch.inputs[op.name]
            if isinstance(rows, DeviceRows) and rows.ranker is self._ranker:
                assert (len(rows), rows.width) == (count, op.out.width)
                rows.copy_to(address)
            else:
                values = np.asarray(rows.numpy(), np.float32).reshape(count, op.out.width)
                self._gpu.enter()  # The rows may have come from another card.
                self._gpu.upload(address, values)

    def _run(self, shape: Shape) -> None:
        compiled = self._compiled.get(shape)
        if compiled is None:
            self._lower_and_run(shape)
            return
        self._compiled.move_to_end(shape)
        if compiled.tasks and not shape.prefill:
            self.preparations += 1
            compiled.graph, compiled.tasks = self._gpu.record(compiled.tasks), []
        if compiled.graph:
            compiled.graph()
        for task in compiled.tasks:
            task()

    def _lower_and_run(self, shape: Shape) -> None:
        self.preparations += 1
        keep, tasks = self._will_recur(shape), []
        for work in lower(Pass(self.resources, shape)):
            task = self._gpu.prepare(work)
            task()  # The card works while the rest is lowered.
            if keep:
                tasks.append(task)
        if not keep:
            self._watched.append(shape)
            return
        self._compiled[shape] = Compiled(tasks)
        if len(self._compiled) > KEPT_SHAPES:
            self._forget_oldest()

    def _will_recur(self, shape: Shape) -> bool:
        """A prompt's length seldom does, and hoarded tasks make garbage collections long."""
        full = shape.rows == self.resources.program.limits.prefill_rows
        return not shape.prefill or full or shape in self._watched

    def _forget_oldest(self) -> None:
        _, compiled = self._compiled.popitem(last=False)
        if compiled.graph:
            compiled.graph.close()

    def _output(self, shape: Shape) -> Output:
        resources, result, taps = self.resources, None, None
        if value := resources.program.graphs[shape.graph].result:
            rows = shape.wanted if resources.uses[shape.graph].selects else shape.rows
            address = resources.result(value.width, rows).address
            result = DeviceRows(self._ranker, address, value.width, range(rows))
        if width := self._tap_widths[shape.graph]:
            address = resources.taps(width, shape.rows).address
            taps = DeviceRows(self._ranker, address, width, range(shape.rows))
        return Output(result, taps)

    def _transfer(self, slot: int, saved: SavedSlot, *, restore: bool) -> None:
        gpu, cache, recurrent = self._gpu, self.resources.cache, self.resources.recurrent
        gpu.enter()
        if cache:
            cache.transfer(gpu, slot, saved.length, saved.window, restore=restore)
        if recurrent:
            recurrent.transfer(gpu, slot, saved.recurrent, restore=restore)
        gpu.wait()
