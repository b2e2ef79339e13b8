"""The tables of one pass, as kernels/tables.cuh reads them: one array, and one copy to the device.

What a `Shape` fixes comes first, so a recorded graph finds it in the same place every time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bee_core.contracts.arrays import Bytes, Ints
from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits
from bee_core.contracts.weights import Weight
from bee_core.devices.trees import Kept, Tree

from .formats import blocks
from .splits import Splitting

CHAIN = -1
ROW_INTS, TILE_INTS, WALK_INTS, SEAL_INTS = 10, 2, 7, 5
DEPTH, PATH, COORDINATES = 5, 6, 7  # Columns of a row.


class Shape(NamedTuple):
    """All that the launches of a pass depend on."""

    graph: str
    prefill: bool
    rows: int
    wanted: int
    embedding_ints: int = 0  # The rows' entries in the embedding table.
    queries: int = 0  # The most in one query tile.
    near_tiles: int = 0
    far_tiles: int = 0
    far_splits: int = 0
    walks: int = 0
    seals: int = 0  # Pages that this pass completes, and seals layer by layer.


class Offsets(NamedTuple):
    """Where each part of the tables starts, in ints."""

    rows: int
    tokens: int
    wanted: int
    embeddings: int
    near_tiles: int
    far_tiles: int
    walks: int
    seals: int
    lists: int


@functools.lru_cache(256)
def offsets(shape: Shape) -> Offsets:
    sizes = (
        *(shape.rows * ROW_INTS, shape.rows, shape.wanted, shape.embedding_ints),
        *(shape.near_tiles * TILE_INTS, shape.far_tiles * TILE_INTS),
        *(shape.walks * WALK_INTS, shape.seals * SEAL_INTS),
    )
    return Offsets(0, *map(int, np.cumsum(sizes)))


def most_ints(limits: Limits, table: Weight | None) -> int:
    pages = limits.context // PAGE_TOKENS + 1
    embedding = blocks(table.nbytes // table.rows, 4) if table else 0
    per_row = ROW_INTS + 2 + embedding + 2 * TILE_INTS + WALK_INTS
    per_slot = pages * (1 + SEAL_INTS) + (limits.draft_rows + 1) ** 2 // 4
    return limits.rows * per_row + limits.slots * per_slot


class Tables:
    """A batch, written out. `early_seals` are pages that were complete before this pass."""

    def __init__(
        self,
        batch: Batch,
        table: Bytes | None,
        splitting: Splitting | None,
        cache_layers: int,
        recurrent: bool,
    ) -> None:
        self._trees = [Tree.of_segment(segment) for segment in batch.segments]
        self._seals: list[int] = []
        self._early_seals: list[int] = []
        self._near: list[int] = []
        self._far: list[int] = []
        rows = sum(segment.count for segment in batch.segments)
        queries, far_splits = 0, 0
        if splitting:
            queries, far_splits = self._plan_attention(batch, splitting, cache_layers)
        self.shape = Shape(
            batch.graph,
            batch.role == "prefill",
            rows,
            len(batch.wanted),
            0 if table is None else blocks(rows * table.shape[1], 4),
            queries,
            len(self._near) // TILE_INTS,
            len(self._far) // TILE_INTS,
            far_splits,
            sum(len(tree.paths) if tree else 1 for tree in self._trees) if recurrent else 0,
            len(self._seals) // SEAL_INTS,
        )
        self.early_seals = len(self._early_seals) // SEAL_INTS
        self.early_layers = range(
            min(self._early_seals[3::SEAL_INTS], default=0),
            max(self._early_seals[4::SEAL_INTS], default=0),
        )
        self.values = self._write(batch, table)

    def _plan_attention(self, batch: Batch, splitting: Splitting, layers: int) -> tuple[int, int]:
        queries = splitting.queries(max(segment.count for segment in batch.segments))
        tile_rows, first_row, last_index = splitting.tile_rows, 0, 0
        for segment, tree in zip(batch.segments, self._trees, strict=True):
            rows = range(first_row, first_row + segment.count)
            self._far += _query_tiles(rows, tile_rows)
            self._near += _query_tiles(rows, 1 if tree else tile_rows)
            self._plan_seals(segment, layers)
            first_row = rows.stop
            depth = max(tree.depths) if tree else segment.count - 1
            last_index = max(last_index, segment.start + depth)
        if batch.role == "prefill":
            return queries, splitting.prefill_far(
                last_index, first_row, len(self._far) // TILE_INTS
            )
        return queries, splitting.decode_far(last_index)

    def _plan_seals(self, segment: Segment, layers: int) -> None:
        if not segment.seal:
            return
        assert segment.pages is not None
        for page in range(segment.seal.start // layers, blocks(segment.seal.stop, layers)):
            first = max(segment.seal.start - page * layers, 0)
            stop = min(segment.seal.stop - page * layers, layers)
            complete = (page + 1) * PAGE_TOKENS <= segment.start
            seals = self._early_seals if complete else self._seals
            seals += (segment.slot, page, int(segment.pages[page]), first, stop)

    def _write(self, batch: Batch, table: Bytes | None) -> Ints:
        at = offsets(self.shape)
        size = at.lists + len(self._early_seals)
        for segment, tree in zip(batch.segments, self._trees, strict=True):
            size += 0 if segment.pages is None else len(segment.pages)
            size += sum(map(len, tree.paths)) if tree else 0
        values = np.empty(size, np.int32)
        walks = self._write_rows(batch, values, at.lists + len(self._early_seals))
        values[at.wanted : at.embeddings] = batch.wanted
        if table is not None:
            values[at.tokens : at.wanted] = batch.tokens
            entries = table[batch.tokens].ravel()
            values[at.embeddings : at.near_tiles].view(np.uint8)[: len(entries)] = entries
        rest = self._near + self._far + (walks if self.shape.walks else [])
        rest += self._seals + self._early_seals
        values[at.near_tiles : at.near_tiles + len(rest)] = rest
        return values

    def _write_rows(self, batch: Batch, values: Ints, free: int) -> list[int]:
        """Write the rows, and their lists from `free` on. Returns the walks."""
        rows = values[: self.shape.rows * ROW_INTS].reshape(-1, ROW_INTS)
        rows[:, COORDINATES:] = batch.coordinates
        walks: list[int] = []
        first_row = 0
        for segment, tree in zip(batch.segments, self._trees, strict=True):
            own = rows[first_row : first_row + segment.count]
            where = (segment.slot, segment.start, first_row)
            own[:, :COORDINATES] = (*where, segment.count, free, 0, CHAIN)
            first_row += segment.count
            if segment.pages is not None:
                values[free : free + len(segment.pages)] = segment.pages
                free += len(segment.pages)
            if tree is None:
                own[:, DEPTH] = np.arange(segment.count)
                walks += (*where, CHAIN, segment.count, 0, segment.parents is None)
                continue
            places = []
            for path, first_output in zip(tree.paths, tree.first_outputs, strict=True):
                values[free : free + len(path)] = path
                walks += (*where, free, len(path), first_output, False)
                places.append(free)
                free += len(path)
            own[:, DEPTH] = tree.depths
            own[:, PATH] = [places[path] for path in tree.path_of_row]
        return walks


def _query_tiles(rows: range, tile_rows: int) -> list[int]:
    return [n for first in rows[::tile_rows] for n in (first, min(tile_rows, rows.stop - first))]


def commit_tables(kept: Sequence[Kept]) -> Ints:
    """A walk for each segment, its first row and its accepted path; and then the paths."""
    walks: list[int] = []
    lists: list[int] = []
    for segment, first_row, path in kept:
        place = len(kept) * WALK_INTS + len(lists)
        walks += (segment.slot, segment.start, first_row, place, len(path), len(path), True)
        lists += list(path)
    return np.array(walks + lists, np.int32)
