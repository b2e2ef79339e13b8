"""The tables of one pass, as kernels/tables.cuh reads them: one array, and one copy to the device.

What a `Shape` fixes comes first, so a recorded graph finds it in the same place every time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from bee_core.contracts.arrays import Bytes, Ints
from bee_core.contracts.batch import Batch
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits
from bee_core.planning import CacheLayout, PathTable, Seal

from .formats import blocks
from .splits import Splitting

ROW_INTS, TILE_INTS, WALK_INTS, SEAL_INTS = 11, 2, 7, 5
COUNT, DEPTH, PATH, COORDINATES = 3, 6, 7, 8  # Columns of a row.


class Span(NamedTuple):
    """A part of the tables."""

    at: int = 0  # In bytes.
    entries: int = 0


class Queries(NamedTuple):
    """Consecutive rows that one launch of attention serves."""

    first_row: int = 0
    rows: int = 0
    most: int = 0  # Queries in one tile.
    near: Span = Span()  # Query tiles.
    far: Span = Span()
    far_splits: int = 0


NO_QUERIES = Queries()


class GroupShape(NamedTuple):
    replies: Queries
    prompts: Queries
    seals: Span = Span()  # Pages that this pass completes, and seals layer by layer.


class Shape(NamedTuple):
    """All that the launches of a pass depend on."""

    graph: str
    prefill: bool
    rows: int
    wanted: Span
    groups: tuple[GroupShape, ...]
    tokens: Span = Span()
    embeddings: tuple[Span, ...] = ()  # The rows' entries in each embedding table.
    walks: Span = Span()
    lists: Span = Span()


def most_bytes(limits: Limits, groups: int, embedding_bytes: Iterable[int]) -> int:
    pages = limits.context // PAGE_TOKENS + 1
    embeddings = sum(blocks(nbytes, 4) for nbytes in embedding_bytes)
    per_row = ROW_INTS + 2 + embeddings + 2 * groups * TILE_INTS + WALK_INTS
    per_slot = groups * pages * (1 + SEAL_INTS)
    return 4 * (limits.rows * per_row + limits.slots * per_slot + PathTable.most_entries(limits))


class Tables:
    """A batch, written out. `embeddings` are its rows' entries in each table."""

    def __init__(
        self,
        batch: Batch,
        embeddings: Sequence[Bytes],
        layout: CacheLayout,
        splittings: Sequence[Splitting],
    ) -> None:
        self._batch, self._paths = batch, PathTable.of(batch.segments)
        rows, walks = len(self._paths.depths), self._paths.walks if layout.recurrent else []
        self._start = 4 * rows * ROW_INTS
        self._ints: list[int] = []
        wanted, tokens = self._add(batch.wanted.tolist()), self._add(batch.tokens.tolist())
        seals = [list(group.seals(batch.segments)) for group in layout.groups]
        groups = tuple(map(self._group_shape, splittings, seals))
        walk_span = self._add(chain.from_iterable(walks), WALK_INTS)
        parts = [np.array(self._ints, np.int32), *map(_as_ints, embeddings)]
        starts = [self._start]
        for part in parts:
            starts.append(starts[-1] + part.nbytes)
        entries, lists = tuple(map(Span, starts[1:-1])), Span(starts[-1])
        prefill = batch.role == "prefill"
        self.shape = Shape(
            batch.graph, prefill, rows, wanted, groups, tokens, entries, walk_span, lists
        )

        # For each group, the pages that were complete before this pass, and their layers.
        self.early_seals: list[tuple[int, Span, range]] = []
        self._start, self._ints = lists.at, list(self._paths.lists)
        for number, group in enumerate(seals):
            if early := [seal for seal in group if seal.early]:
                layers = range(
                    min(s.layers.start for s in early), max(s.layers.stop for s in early)
                )
                self.early_seals.append((number, self._add_seals(early), layers))
        pages = [[group.page_ids(each) for group in layout.groups] for each in batch.segments]
        listed = np.array(self._ints, np.int32), *chain.from_iterable(pages)
        self.values: Ints = np.concatenate([self._rows(pages), *parts, *listed], dtype=np.int32)

    def _add(self, ints: Iterable[int], entry_ints: int = 1) -> Span:
        before = len(self._ints)
        self._ints += ints
        return Span(self._start + 4 * before, (len(self._ints) - before) // entry_ints)

    def _add_seals(self, seals: Iterable[Seal]) -> Span:
        entries = ((s.slot, s.page, s.id, s.layers.start, s.layers.stop) for s in seals)
        return self._add(chain.from_iterable(entries), SEAL_INTS)

    def _group_shape(self, splitting: Splitting, seals: list[Seal]) -> GroupShape:
        segments = self._batch.segments
        replies = 0 if self._batch.role == "prefill" else sum(not s.prompt for s in segments)
        return GroupShape(
            self._queries(splitting, False, range(replies)),
            self._queries(splitting, True, range(replies, len(segments))),
            self._add_seals(seal for seal in seals if not seal.early),
        )

    def _queries(self, splitting: Splitting, prompts: bool, numbers: range) -> Queries:
        if not numbers:
            return NO_QUERIES
        near: list[int] = []
        far: list[int] = []
        last_index, longest, tile_rows = 0, 0, splitting.tile_rows(prompts)
        for number in numbers:
            segment, tree = self._batch.segments[number], self._paths.trees[number]
            first = self._paths.first_rows[number]
            rows = range(first, first + segment.count)
            tiles = _query_tiles(rows, tile_rows) if len(rows) > tile_rows else [first, len(rows)]
            far += tiles
            near += _query_tiles(rows, 1) if tree else tiles
            depth = max(tree.depths) if tree else segment.count - 1
            last_index, longest = max(last_index, segment.start + depth), max(longest, len(rows))
        first_row, count = far[0], rows.stop - far[0]
        if self._batch.role == "prefill":
            splits = splitting.prefill_far(last_index, count, len(far) // TILE_INTS)
        elif prompts:
            splits = splitting.shared_prompt_far(last_index)
        else:
            splits = splitting.reply_far(last_index)
        spans = self._add(near, TILE_INTS), self._add(far, TILE_INTS)
        return Queries(first_row, count, splitting.queries(prompts, longest), *spans, splits)

    def _rows(self, pages: list[list[Ints]]) -> Ints:
        paths, free = self._paths, len(self._ints)
        own: list[int] = []
        for segment, first, ids in zip(self._batch.segments, paths.first_rows, pages, strict=True):
            page_count = len(ids[0]) if ids else 0
            own += (segment.slot, segment.start, first, segment.count, free, page_count)
            free += page_count * len(ids)
        rows = np.empty((len(paths.depths), ROW_INTS), np.int32)
        rows[:, :DEPTH] = np.array(own, np.int32).reshape(-1, DEPTH).repeat(own[COUNT::DEPTH], 0)
        rows[:, DEPTH], rows[:, PATH] = paths.depths, paths.paths
        rows[:, COORDINATES:] = self._batch.coordinates
        return rows.ravel()


def _query_tiles(rows: range, tile_rows: int) -> list[int]:
    return [n for first in rows[::tile_rows] for n in (first, min(tile_rows, rows.stop - first))]


def _as_ints(entries: Bytes) -> Ints:
    flat = entries.ravel()
    return (np.pad(flat, (0, -len(flat) % 4)) if len(flat) % 4 else flat).view(np.int32)


def commit_tables(accepted: PathTable) -> Ints:
    """The walks, and then their paths."""
    return np.array([*chain.from_iterable(accepted.walks), *accepted.lists], np.int32)
