"""A batch, written out as the tables that kernels read, so that dispatches can be reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bee_core.contracts.arrays import Ints
from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits
from bee_core.planning import CacheLayout, Kept, PathTable, Walk

from .gpu import groups
from .scratch import Scratch

SEGMENT_INTS, ROW_INTS, SEAL_INTS = 4, 3, 3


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
    """kernels/tables.h, delta.metal and seal.metal have the structs."""

    def __init__(self, scratch: Scratch, limits: Limits, layout: CacheLayout) -> None:
        self._layout, self.most_pages = layout, groups(limits.context, PAGE_TOKENS)
        pages = limits.slots * self.most_pages
        layers = sum(len(group.layers) for group in layout.groups)
        self.segments = scratch.words("segments", SEGMENT_INTS * limits.slots)
        self.rows = scratch.words("rows", ROW_INTS * limits.rows)
        self.lists = scratch.words("lists", PathTable.most_entries(limits))
        self.page_ids = {group: scratch.words(group, pages) for group in layout.groups}
        self.walks = scratch.words("walks", len(Walk._fields) * limits.rows)
        self.seals = scratch.words("seals", SEAL_INTS * pages * layers)
        self.wanted = scratch.words("wanted", limits.rows)

    def write(self, batch: Batch) -> Shape:
        segments, table = batch.segments, PathTable.of(batch.segments)
        places = zip(segments, table.first_rows, strict=True)
        self.segments.write(_ints([(s.slot, s.start, first, s.count) for s, first in places]))
        counts = [segment.count for segment in segments]
        numbers = np.repeat(np.arange(len(segments)), counts)
        self.rows.write(_ints(np.column_stack([numbers, table.depths, table.paths])))
        self.wanted.write(_ints(batch.wanted))
        self._write_paths(table)
        for group, buffer in self.page_ids.items():
            for number, ids in enumerate(map(group.page_ids, segments)):
                buffer.array(np.int32)[number * self.most_pages :][: len(ids)] = ids
        prefill = batch.role == "prefill"
        splits = 1 if prefill else count_splits(max(each.start + each.count for each in segments))
        walks = len(table.walks) if self._layout.recurrent else 0
        rows = sum(counts), len(batch.wanted), len(segments), max(counts)
        return Shape(batch.graph, prefill, *rows, splits, walks)

    def write_seals(self, segments: Sequence[Segment]) -> dict[int, range]:
        """Returns the entries of each layer that has any."""
        due = defaultdict(list)
        for group in self._layout.groups:
            for seal in group.seals(segments):
                for layer in seal.layers:
                    due[group.layers[layer]].append((seal.slot, seal.page, seal.id))
        entries: list[tuple[int, int, int]] = []
        ranges = {}
        for layer, own in due.items():
            ranges[layer] = range(len(entries), len(entries) + len(own))
            entries += own
        self.seals.write(_ints(entries))
        return ranges

    def write_accepted(self, kept: Sequence[Kept]) -> None:
        self._write_paths(PathTable.accepted(kept))

    def _write_paths(self, table: PathTable) -> None:
        self.lists.write(_ints(table.lists))
        self.walks.write(_ints(table.walks))


def _ints(values: ArrayLike) -> Ints:
    return np.asarray(values, np.int32)
