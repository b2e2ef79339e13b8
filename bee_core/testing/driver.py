"""Feed a backend without the engine: the driver keeps lengths, page ids and sealing in order.

with drive(REFERENCE, tiny_model("qwen35").graph) as driver:
    logits = driver.prefill(prompt)
    drafts = driver.draft([7, 8, 9], parents=[-1, 0, 0])
    driver.commit({0: [0, 2]})
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.backend import Backend, Runner, Snapshot
from ..contracts.batch import Batch, Output, Rows, Segment, text_coordinates
from ..contracts.codec import PAGE_TOKENS
from ..contracts.ops import Graph, StoreKeys
from ..contracts.options import Settings
from ..contracts.program import Encoding, Limits, PagedCache, Program, RecentCache
from ..host_rows import HostRows
from ..planning.grouping import paged_cache, with_key_scales
from ..plugins.registry import Registry
from .reference_rules import depths

Tokens = Sequence[int] | Ints


@functools.cache
def installed() -> Registry:
    return Registry.discover()


def make_program(
    backend: Backend,
    graphs: Graph | Mapping[str, Graph],
    *,
    keys: str | Encoding = "f16",
    values: str | Encoding = "f16",
    tail: int = 128,
    key_scales: Floats | Sequence[Floats] | None = None,
    recent: int | None = None,
    slots: int = 1,
    context: int = 1024,
    prefill_rows: int = 512,
    draft_rows: int = 16,
    registry: Registry | None = None,
) -> Program:
    """Graphs on a paged cache of installed codecs or, with `recent`, on a `RecentCache`."""
    graphs = {"main": graphs} if isinstance(graphs, Graph) else graphs
    limits = Limits(slots, context, prefill_rows, draft_rows, max(prefill_rows, slots * draft_rows))
    layers = [op for graph in graphs.values() for op in graph.ops if isinstance(op, StoreKeys)]
    if recent is not None or not layers:
        return Program(graphs, RecentCache(recent or 0), limits)

    sides = {"keys": keys, "values": values}

    def encoding(side: str, head_dim: int, for_values: bool) -> Encoding:
        if isinstance(codec := sides[side], Encoding):
            return codec
        return (registry or installed()).encoding(codec, head_dim, backend.name, for_values)

    cache = paged_cache(
        layers,
        backend,
        limits,
        codecs=lambda layer: ("keys", "values"),
        encoding=encoding,
        pages=(slots + 1) * -(-context // PAGE_TOKENS),  # One sequence more, for checkpoints.
        tail=tail,
    )
    program = Program(graphs, cache, limits)
    return program if key_scales is None else with_key_scales(program, key_scales)


@contextlib.contextmanager
def drive(
    backend: Backend,
    graphs: Graph | Mapping[str, Graph],
    *,
    settings: Settings | None = None,
    spread: bool = False,
    **options: Any,
) -> Iterator[Driver]:
    """Open a device and load the graphs on it. The options are those of `make_program`."""
    settings = installed().settings() if settings is None else settings
    program = make_program(backend, graphs, **options)
    with (
        contextlib.closing(backend.open(settings)) as device,
        contextlib.closing(device.load(program)) as runner,
    ):
        yield Driver(runner, program, spread=spread)


@attrs.frozen(eq=False)
class Feed:
    """One slot's rows in a batch. With `parents` they are a draft."""

    tokens: Tokens
    slot: int = 0
    parents: Tokens | None = None
    coordinates: Ints | None = None  # By default, each row's cache index.
    prompt: bool = attrs.field(default=False, kw_only=True)  # As in `Segment`.


class Results(NamedTuple):
    """Copies of an output, which outlive the next pass. What a graph lacks has no rows."""

    result: Floats
    taps: Floats


@attrs.frozen
class _Sequence:
    length: int = 0
    pages: tuple[int, ...] = ()
    sealed: int = 0  # In the units of `Segment.seal`.


@attrs.frozen(eq=False)
class Checkpoint:
    snapshot: Snapshot
    sequence: _Sequence


class Driver:
    """With `spread`, a pass seals one layer of one page unless its rows need more."""

    def __init__(self, runner: Runner, program: Program, *, spread: bool = False) -> None:
        self.runner = runner
        self.program = program
        self._spread = spread
        self._layers = len(program.cache_layers())
        self._sequences = [_Sequence()] * program.limits.slots
        self._kept_pages: set[int] = set()
        pages = program.cache.pages if isinstance(program.cache, PagedCache) else 0
        self._pool = np.random.default_rng(0).permutation(pages).tolist()  # Ids mean nothing.

    def length(self, slot: int = 0) -> int:
        return self._sequences[slot].length

    def reset(self, slot: int = 0, length: int = 0) -> None:
        """Let the slot's next rows begin a new sequence, or rewind a `RecentCache` to `length`."""
        self._sequences[slot] = _Sequence(length)

    def prefill(self, tokens: Tokens, slot: int = 0, chunk: int | None = None) -> Floats:
        """Commit tokens in prefill batches of `chunk` rows. Returns every row's result."""
        return self._chunks(tokens, slot, chunk or self.program.limits.prefill_rows, "prefill")

    def decode(self, tokens: Tokens, slot: int = 0, chunk: int = 1) -> Floats:
        """The same, in decode batches: one token at a time unless `chunk` says more."""
        return self._chunks(tokens, slot, chunk, "decode")

    def draft(self, tokens: Tokens, parents: Tokens | None = None, slot: int = 0) -> Floats:
        """Run a tree, or by default a chain, and commit nothing."""
        parents = range(-1, len(tokens) - 1) if parents is None else parents
        return self.run(Feed(tokens, slot, parents)).result

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        self.runner.commit(paths)
        for slot, path in paths.items():
            sequence = self._sequences[slot]
            self._sequences[slot] = attrs.evolve(sequence, length=sequence.length + len(path))

    def save(self, slot: int = 0) -> Checkpoint:
        """Whole sealed pages are shared from now on. The others are sealed again on restoring."""
        sequence = self._sequences[slot]
        whole = sequence.sealed // max(self._layers, 1)
        kept = _Sequence(sequence.length, sequence.pages[:whole], whole * self._layers)
        self._kept_pages.update(kept.pages)
        return Checkpoint(self.runner.save(slot, sequence.length), kept)

    def restore(self, checkpoint: Checkpoint, slot: int = 0) -> None:
        self.runner.restore(slot, checkpoint.snapshot)
        self._sequences[slot] = checkpoint.sequence

    def run(self, *feeds: Feed, **options: Any) -> Results:
        """`forward`, with the output copied to the host."""

        def copy(rows: Rows | None) -> Floats:
            return rows.numpy().copy() if rows else np.zeros((0, 0), np.float32)

        return Results(*map(copy, self.forward(*feeds, **options)))

    def forward(self, *feeds: Feed, **options: Any) -> Output:
        """Run one batch. The options are those of `batch`."""
        return self.runner.forward(self.batch(*feeds, **options))

    def batch(
        self,
        *feeds: Feed,
        role: Literal["prefill", "decode"] = "decode",
        graph: str = "main",
        wanted: Tokens | None = None,
        embeddings: Floats | None = None,
        inputs: Mapping[str, Floats | Rows] | None = None,
        offload: Callable[[str, Sequence[Floats]], Sequence[Floats]] | None = None,
    ) -> Batch:
        """Build the next batch, which the caller must then run. All rows are wanted by default."""
        segments = [self._segment(feed) for feed in feeds]
        coordinates = [
            text_coordinates(segment.start + np.array(depths(segment)))
            if feed.coordinates is None
            else feed.coordinates
            for feed, segment in zip(feeds, segments, strict=True)
        ]
        tokens = np.concatenate([feed.tokens for feed in feeds]).astype(np.int32)
        return Batch(
            role=role,
            segments=segments,
            tokens=tokens,
            coordinates=np.concatenate(coordinates).astype(np.int32),
            wanted=np.array(range(len(tokens)) if wanted is None else wanted, np.int32),
            graph=graph,
            embeddings=embeddings,
            offload=offload,
            inputs={
                name: HostRows(np.ascontiguousarray(rows, np.float32))
                if isinstance(rows, np.ndarray)
                else rows
                for name, rows in (inputs or {}).items()
            },
        )

    def _chunks(self, tokens: Tokens, slot: int, chunk: int, role: str) -> Floats:
        feeds = [Feed(tokens[at : at + chunk], slot) for at in range(0, len(tokens), chunk)]
        return np.concatenate([self.run(feed, role=role).result for feed in feeds])

    def _segment(self, feed: Feed) -> Segment:
        before, cache = self._sequences[feed.slot], self.program.cache
        parents = None if feed.parents is None else np.array(feed.parents, np.int32)
        segment = Segment(feed.slot, before.length, len(feed.tokens), parents, prompt=feed.prompt)
        length = before.length + (segment.count if parents is None else 0)
        pages, sealed = list(before.pages), before.sealed
        if isinstance(cache, PagedCache):
            needed = cache.paged(before.length + max(depths(segment))) * self._layers
            complete = length // PAGE_TOKENS * self._layers
            sealed = min(complete, max(needed, sealed + 1)) if self._spread else complete
            while len(pages) * self._layers < sealed:
                used = self._kept_pages.union(pages, *(each.pages for each in self._sequences))
                pages.append(next(page for page in self._pool if page not in used))
            segment.pages, segment.seal = np.array(pages, np.int32), range(before.sealed, sealed)
        self._sequences[feed.slot] = _Sequence(length, tuple(pages), sealed)
        return segment
