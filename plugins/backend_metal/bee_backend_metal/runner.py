"""A loaded program. A shape of batch is lowered once; a step writes its tables and replays it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Batch, Output, Segment
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import Weight
from bee_core.devices.shapes import segments_fit
from bee_core.devices.trees import kept_paths
from bee_core.host_rows import HostRows

from .gpu import Gpu, Launch
from .host_experts import HostExperts
from .lowering import attention, delta
from .lowering.context import ExpertsOnHost, Matrix, Pass, Seal
from .lowering.graph import lower
from .resources import Resources
from .state import SavedSlot
from .tables import Shape

KEPT_SHAPES = 48


class MetalRunner:
    def __init__(self, gpu: Gpu, resources: Resources, settings: Settings) -> None:
        self._gpu, self._resources = gpu, resources
        self._compiled = functools.lru_cache(KEPT_SHAPES)(self._compile)
        self._replay = functools.cache(self._compile_replay)
        self._table_bytes = functools.cache(Weight.bytes)  # With --mlock, each view locks anew.
        self._segments: Sequence[Segment] = ()
        self._host_experts: HostExperts | None = None
        self._closed = False
        try:
            gpu.allocate(resources.buffers)
            for buffer, values in resources.scratch.constants.items():
                buffer.write(values)
            if resources.host_experts:
                self._host_experts = HostExperts(resources.host_experts, settings)
        except BaseException:
            self.close()
            raise

    @property
    def preparations(self) -> int:
        return self._compiled.cache_info().misses

    def forward(self, batch: Batch) -> Output:
        resources, gpu = self._resources, self._gpu
        self._check(batch)
        gpu.wait()
        work, steps = self._compiled(resources.tables.write(batch))
        seals = resources.tables.write_seals(batch.segments)
        self._feed(work, batch)
        self._segments = batch.segments
        dispatches = []
        for step in steps:
            if isinstance(step, Seal):
                if resources.cache and (entries := seals.get(step.layer)):
                    launch = attention.seal(resources.cache, resources.tables, step.layer, entries)
                    dispatches.append(gpu.prepare(launch))
            elif isinstance(step, ExpertsOnHost):
                gpu.run(dispatches, slow=work.shape.prefill)
                gpu.wait()
                dispatches = []
                self._run_on_host(step, batch)
            else:
                dispatches.append(step)
        gpu.run(dispatches, slow=work.shape.prefill)
        gpu.wait()
        result, taps = work.find(work.graph.result), work.taps
        return Output(result and HostRows(_floats(result)), taps and HostRows(_floats(taps)))

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        resources, kept = self._resources, kept_paths(self._segments, paths)
        self._gpu.wait()
        if resources.cache:
            for segment, _, path in kept:
                resources.cache.keep(segment.slot, segment.start, path)
        if resources.recurrent and kept:
            resources.tables.write_accepted(kept)
            self._gpu.run(self._replay(len(kept)))  # It runs while the host drafts.

    def save(self, slot: int, length: int) -> Snapshot:
        cache, recurrent = self._resources.cache, self._resources.recurrent
        self._gpu.wait()
        window = cache.save(slot, length) if cache else None
        return SavedSlot(length, window, recurrent.slot(slot).copy() if recurrent else None)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, SavedSlot)
        cache, recurrent = self._resources.cache, self._resources.recurrent
        self._gpu.wait()
        if cache and snapshot.window is not None:
            cache.restore(slot, snapshot.length, snapshot.window)
        if recurrent:
            recurrent.slot(slot)[:] = snapshot.recurrent

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for kept in (self._compiled, self._replay, self._table_bytes):
            kept.cache_clear()
        self._gpu.free(self._resources.buffers)
        if self._host_experts:
            self._host_experts.close()

    def _check(self, batch: Batch) -> None:
        """Kernels trust the tables, and nothing would stop them at a buffer's end."""
        if self._closed:
            raise ValueError("the runner is closed")
        program = self._resources.program
        pool = getattr(program.cache, "pages", 0)
        pages = (segment.pages for segment in batch.segments if segment.pages is not None)
        if not segments_fit(batch, program.limits) or any(
            ids.max(initial=-1) >= pool for ids in pages
        ):
            raise ValueError(f"the batch exceeds the program's {program.limits}")

    def _compile(self, shape: Shape) -> tuple[Pass, list[Any]]:
        work = lower(self._resources, shape)
        prepare = self._gpu.prepare
        return work, [prepare(step) if isinstance(step, Launch) else step for step in work.steps]

    def _compile_replay(self, walks: int) -> list[Any]:
        return [self._gpu.prepare(launch) for launch in delta.commit(self._resources, walks)]

    def _feed(self, work: Pass, batch: Batch) -> None:
        for op, rows in work.inputs.items():
            _floats(rows)[:] = batch.inputs[op.name].numpy()
        for lookup, (entries, out) in work.lookups.items():
            self._resources.tables.tokens.write(np.asarray(batch.tokens, np.int32))
            entries.write(self._table_bytes(lookup.table)[batch.tokens])
            if batch.embeddings is not None:
                _floats(out)[batch.tokens < 0] = batch.embeddings
        for rope, buffer in work.rotations.items():
            buffer.write(_rotations(rope, batch.coordinates))
        if recurrent := self._resources.recurrent:
            for segment in batch.segments:
                if not segment.start:
                    recurrent.slot(segment.slot)[:] = 0

    def _run_on_host(self, step: ExpertsOnHost, batch: Batch) -> None:
        assert self._host_experts
        result = self._host_experts.run(step.op, _floats(step.x), batch.role)
        np.add(result, _floats(step.residual) if step.residual else 0, out=_floats(step.out))


def _floats(matrix: Matrix) -> Floats:
    values = matrix.buffer.array(np.float32)[: matrix.rows * matrix.width]
    return values.reshape(matrix.rows, matrix.width)


def _rotations(rope: ops.Rope, coordinates: Ints) -> Floats:
    """[rows, pairs, cosine and sine], made once for all layers and exact at any angle."""
    angles = coordinates[:, rope.axes].astype(np.float32) * rope.frequencies
    pairs = np.stack([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)], axis=-1)
    return np.asarray(pairs * rope.magnitude, np.float32)
