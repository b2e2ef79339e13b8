"""A batch, written out as the tables that kernels read, so that dispatches can be reused."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits
from bee_core.devices.trees import Kept, Tree

from .gpu import Buffer, groups
from .scratch import Scratch

CHAIN = -1
SEGMENT_INTS, ROW_INTS, WALK_INTS, SEAL_INTS = 5, 3, 6, 3


class Shape(NamedTuple):
    """All that the dispatches of a pass depend on."""

    graph: str
    prefill: bool
    rows: int
    wanted: int
    segments: int
    longest: int  # Rows in one segment.
    splits: int  # Of the keys.
    walks: int

    @classmethod
    def largest(cls, graph: str, limits: Limits) -> tuple[Shape, Shape]:
        """Of prefill, and of decoding."""
        prompt, drafts = limits.prefill_rows, limits.slots * limits.draft_rows
        splits = count_splits(limits.context + limits.draft_rows)
        return (
            cls(graph, True, prompt, min(prompt, limits.wanted_rows), 1, prompt, 1, 1),
            cls(
                *(graph, False, drafts, min(drafts, limits.wanted_rows)),
                *(limits.slots, limits.draft_rows, splits, drafts),
            ),
        )


def count_splits(keys: int) -> int:
    """See split_start in kernels/cache.h. Rounded up, so that shapes change seldom."""
    splits = 4
    while (((8 + splits % 8) << (splits // 8)) - 8) * PAGE_TOKENS < keys:
        splits += 4
    return splits


class Tables:
    def __init__(self, scratch: Scratch, limits: Limits, cache_layers: int, walks: bool) -> None:
        pages = limits.slots * groups(limits.context, PAGE_TOKENS)
        # A tree's paths are longest in all when half its rows are a stem and the rest leaves.
        paths = limits.slots * ((limits.draft_rows + 1) ** 2 // 4 + 1)
        self.segments = scratch.words("segments", SEGMENT_INTS * limits.slots)
        self.rows = scratch.words("rows", ROW_INTS * limits.rows)
        self.lists = scratch.words("lists", pages + paths)
        self.walks = scratch.words("walks", WALK_INTS * limits.rows)
        self.seals = scratch.words("seals", SEAL_INTS * pages * cache_layers)
        self.wanted = scratch.words("wanted", limits.rows)
        self.tokens = scratch.words("tokens", limits.rows)
        self._cache_layers, self._has_walks = cache_layers, walks

    def write(self, batch: Batch) -> Shape:
        segments: list[int] = []
        rows: list[int] = []
        lists: list[int] = []
        walks: list[int] = []
        first_row = 0
        for number, segment in enumerate(batch.segments):
            segments += (segment.slot, segment.start, first_row, segment.count, len(lists))
            lists += [] if segment.pages is None else segment.pages.tolist()
            if tree := Tree.of_segment(segment):
                places = []
                for path, first_output in zip(tree.paths, tree.first_outputs, strict=True):
                    places.append(len(lists))
                    walks += (segment.slot, first_row, len(lists), len(path), first_output, False)
                    lists += path
                for depth, through in zip(tree.depths, tree.path_of_row, strict=True):
                    rows += (number, depth, places[through])
            else:
                walks += (segment.slot, first_row, CHAIN, segment.count, 0, segment.parents is None)
                rows += chain.from_iterable((number, row, CHAIN) for row in range(segment.count))
            first_row += segment.count
        _write(self.segments, segments)
        _write(self.rows, rows)
        _write(self.lists, lists)
        _write(self.walks, walks)
        self.wanted.write(np.asarray(batch.wanted, np.int32))
        prefill = batch.role == "prefill"
        return Shape(
            batch.graph,
            prefill,
            first_row,
            len(batch.wanted),
            len(batch.segments),
            max(segment.count for segment in batch.segments),
            1 if prefill else count_splits(max(each.start + each.count for each in batch.segments)),
            len(walks) // WALK_INTS if self._has_walks else 0,
        )

    def write_seals(self, segments: Sequence[Segment]) -> dict[int, range]:
        """Returns the entries of each layer that has any."""
        sealing = [segment for segment in segments if segment.seal]
        entries: list[tuple[int, int, int]] = []
        by_layer = {}
        for layer in range(self._cache_layers if sealing else 0):
            first = len(entries)
            for segment in sealing:
                assert segment.pages is not None
                for page in segment.pages_to_seal(layer, self._cache_layers):
                    entries.append((segment.slot, page, int(segment.pages[page])))
            if len(entries) > first:
                by_layer[layer] = range(first, len(entries))
        _write(self.seals, list(chain.from_iterable(entries)))
        return by_layer

    def write_accepted(self, kept: Sequence[Kept]) -> None:
        """Walks that commit and give no output."""
        walks: list[int] = []
        lists: list[int] = []
        for segment, first_row, path in kept:
            walks += (segment.slot, first_row, len(lists), len(path), len(path), True)
            lists += path
        _write(self.walks, walks)
        _write(self.lists, lists)


def _write(buffer: Buffer, values: list[int]) -> None:
    buffer.array(np.int32)[: len(values)] = values
