"""A loaded program. A shape of batch is lowered once; a step writes its tables and replays it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.arrays import Bytes, Floats, Ints
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Batch, Output, Segment
from bee_core.contracts.weights import Weight
from bee_core.host_rows import HostRows
from bee_core.planning import SlotSnapshot, kept_paths

from .gpu import Gpu, Launch
from .lowering import attention, delta
from .lowering.context import Matrix, Pass, Seal
from .lowering.graph import lower
from .resources import Resources
from .state import Held
from .tables import Shape

KEPT_SHAPES = 48


class MetalRunner:
    def __init__(self, gpu: Gpu, resources: Resources) -> None:
        self._gpu, self._resources = gpu, resources
        self._compiled = functools.lru_cache(KEPT_SHAPES)(self._compile)
        self._replay = functools.cache(self._compile_replay)
        self._table_bytes = functools.cache(Weight.bytes)  # With --mlock, each view locks anew.
        self._segments: Sequence[Segment] = ()
        self._closed = False
        try:
            gpu.allocate(resources.buffers)
            for buffer, values in resources.scratch.constants.items():
                buffer.write(values)
        except BaseException:
            self.close()
            raise

    @property
    def preparations(self) -> int:
        return self._compiled.cache_info().misses

    def forward(self, batch: Batch) -> Output:
        resources, gpu = self._resources, self._gpu
        if self._closed:
            raise ValueError("the runner is closed")
        resources.layout.check(batch)
        gpu.wait()
        work, steps = self._compiled(resources.tables.write(batch))
        seals = resources.tables.write_seals(batch.segments)
        self._feed(work, batch)
        self._segments = batch.segments
        dispatches = []
        for step in steps:
            if isinstance(step, Seal):
                if entries := seals.get(step.layer):
                    dispatches.append(gpu.prepare(attention.seal(resources, step.layer, entries)))
            elif isinstance(step, ops.Offload):
                gpu.run(dispatches, slow=work.shape.prefill)
                gpu.wait()
                dispatches = []
                _offload(work, step, batch)
            else:
                dispatches.append(step)
        gpu.run(dispatches, slow=work.shape.prefill)
        gpu.wait()
        result, taps = work.find(work.graph.result), work.taps
        return Output(result and HostRows(_floats(result)), taps and HostRows(_floats(taps)))

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        resources, kept = self._resources, kept_paths(self._segments, paths)
        self._gpu.wait()
        for cache in resources.caches.values():
            for segment, _, path in kept:
                cache.keep(segment.slot, segment.start, path)
        if resources.recurrent and kept:
            resources.tables.write_accepted(kept)
            self._gpu.run(self._replay(len(kept)))  # It runs while the host drafts.

    def save(self, slot: int, length: int) -> Snapshot:
        return SlotSnapshot(length, [array[index] for array, index in self._held(slot, length)])

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, SlotSnapshot)
        held = self._held(slot, snapshot.length)
        for (array, index), saved in zip(held, snapshot.arrays, strict=True):
            array[index] = saved

    def read_page(self, page: int) -> Bytes:
        return np.concatenate([np.zeros(0, np.uint8), *self._page_parts(page)])

    def write_page(self, page: int, data: Bytes) -> None:
        for part in self._page_parts(page):
            part[:], data = np.split(data, [len(part)])

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for kept in (self._compiled, self._replay, self._table_bytes):
            kept.cache_clear()
        self._gpu.free(self._resources.buffers)

    def _page_parts(self, page: int) -> list[Bytes]:
        self._gpu.wait()
        pooled = (cache for group, cache in self._resources.caches.items() if not group.ring)
        return [pages[page] for cache in pooled for pages in cache.pages_by_id()]

    def _held(self, slot: int, length: int) -> list[Held]:
        """Each index holds an array, so that reading through it makes a copy."""
        self._gpu.wait()
        return [part for state in self._resources.states for part in state.held(slot, length)]

    def _compile(self, shape: Shape) -> tuple[Pass, list[Any]]:
        work = lower(self._resources, shape)
        prepare = self._gpu.prepare
        return work, [prepare(step) if isinstance(step, Launch) else step for step in work.steps]

    def _compile_replay(self, walks: int) -> list[Any]:
        return [self._gpu.prepare(launch) for launch in delta.commit(self._resources, walks)]

    def _feed(self, work: Pass, batch: Batch) -> None:
        for op, rows in work.inputs.items():
            _floats(rows)[:] = batch.inputs[op.name].numpy()
        for lookup, (entries, ids, out) in work.lookups.items():
            tokens = np.asarray(batch.tokens, np.int32)
            if lookup.placeholder is not None:
                tokens = np.where(tokens < 0, lookup.placeholder, tokens)
            ids.write(tokens)
            entries.write(self._table_bytes(lookup.table)[tokens])
            if batch.embeddings is not None and lookup.placeholder is None:
                _floats(out)[batch.tokens < 0] = batch.embeddings
        for rope, buffer in work.rotations.items():
            buffer.write(_rotations(rope, batch.coordinates))
        for scale, buffer in work.query_scales.items():
            factors = 1 + scale.strength * np.log1p(batch.coordinates[:, 0] // scale.interval)
            buffer.write(factors.astype(np.float32))
        if recurrent := self._resources.recurrent:
            for segment in batch.segments:
                if not segment.start:
                    recurrent.slot(segment.slot)[:] = 0


def _offload(work: Pass, op: ops.Offload, batch: Batch) -> None:
    assert batch.offload
    results = batch.offload(op.name, [_floats(work.values[value]) for value in op.inputs])
    for value, result in zip(op.out, results, strict=True):
        _floats(work.values[value])[:] = result


def _floats(matrix: Matrix) -> Floats:
    values = matrix.buffer.array(np.float32)[: matrix.rows * matrix.width]
    return values.reshape(matrix.rows, matrix.width)


def _rotations(rope: ops.Rope, coordinates: Ints) -> Floats:
    """[rows, pairs, cosine and sine], made once for all layers and exact at any angle."""
    angles = coordinates[:, rope.axes].astype(np.float32) * rope.frequencies
    pairs = np.stack([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)], axis=-1)
    return np.asarray(pairs * rope.magnitude, np.float32)
