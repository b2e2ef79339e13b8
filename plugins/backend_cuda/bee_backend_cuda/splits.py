"""How attention shares out its work: tiles of keys, tiles of queries, and splits."""

from __future__ import annotations

from typing import NamedTuple

from bee_core.contracts.batch import SHARED_PROMPT_ROWS
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits, PagedCache, Program
from bee_core.planning import GroupLayout

from .cards import LARGEST, Card
from .formats import blocks, round_up

WARP_QUERIES, MOST_QUERIES = 16, 128
LEAST_WARPS = 4
MOST_SPLITS = 128
FEW_SPLITS = 16  # Short contexts launch only so many far splits.
HEADER_ROOM = 2048  # Of shared memory, for the headers of staged pages. Large heads get twice.
# The sums of a larger head are too many for one warp's registers. Two share them, and swap scores.
LARGE_HEAD, SWAP_ROOM = 256, 8192


def prompt_rows(limits: Limits) -> int:
    """The most that share a decode batch."""
    return min(SHARED_PROMPT_ROWS, limits.prefill_rows)


class Variant(NamedTuple):
    """Of kernels/attention.cu. All of them give the same bits."""

    query_blocks: int
    slices: int
    warps: int
    channels: int
    resident: int
    one_tile: int


class Splitting:
    """A row's bits depend on `near`, `far` and `prompt_far`, so they are fixed for a program."""

    def __init__(self, group: GroupLayout, program: Program, card: Card) -> None:
        self._group, self._card, limits = group, card, program.limits
        self._paged = program.cache if isinstance(program.cache, PagedCache) else None
        self.tile = 64 if group.head_dim <= 128 else 32
        self._large = group.head_dim > LARGE_HEAD
        plain = 2 * PAGE_TOKENS * group.head_dim
        sides = [side.format.nbytes for side in (group.keys, group.values) if side]
        self._staged_bytes = sum(n * self.tile // PAGE_TOKENS for n in sides if n < plain)
        room = card.shared_bytes - self._staged_bytes - HEADER_ROOM
        if self._large:
            room -= HEADER_ROOM + SWAP_ROOM
        lines = room // _line_bytes(round_up(group.head_dim, 64))
        most_queries = MOST_QUERIES // 2 if self._large else MOST_QUERIES
        self._tiles = 1 if self._large and lines < 2 * self.tile + most_queries else 2
        queries = min(most_queries, lines - self._tiles * self.tile)
        self.tile_rows = max(1, queries // group.queries_per_head)

        # One row's blocks fill the card once: so many on each multiprocessor.
        self._resident = 3 if group.head_dim <= 128 and card.shared_bytes > 128 * 1024 else 2
        self._blocks = min(card.multiprocessors, LARGEST.multiprocessors) * self._resident
        splits = min(max(self._blocks // group.kv_heads, 2), MOST_SPLITS)
        if self._paged:
            self.near = min(blocks(group.reach, self.tile), splits // 2)
            self.far = max(1, min(splits - self.near, self._far_tiles(limits.context - 1)))
        else:
            self.near, self.far = min(blocks(group.reach, self.tile) + 1, splits), 1

        # Of a full prefill batch. A shorter one may use more.
        prefill_splits = 1 if not self._paged else 2 if self._large else 4
        decoding = limits.slots * limits.draft_rows * (self.near + self.far)
        # The most rows times splits of any launch.
        self.capacity = max(decoding, limits.prefill_rows * prefill_splits)
        self.prompt_far = min(
            self.far, limits.prefill_rows * prefill_splits // prompt_rows(limits) - 1
        )

    def queries(self, longest_segment: int) -> int:
        """The most in one query tile."""
        return min(longest_segment, self.tile_rows) * self._group.queries_per_head

    def variant(self, queries: int) -> Variant:
        query_blocks = 1 << (blocks(max(queries, 1), WARP_QUERIES) - 1).bit_length()
        warps = max(LEAST_WARPS, 2 * query_blocks if self._large else query_blocks)
        slices = warps // query_blocks
        channels = round_up(self._group.head_dim, 16 * max(slices, 2))
        resident = self._resident if warps == LEAST_WARPS else 1
        return Variant(query_blocks, slices, warps, channels, resident, int(self._tiles == 1))

    def shared_bytes(self, queries: int, grid: int) -> int:
        """For the lines of keys, values and queries.

        In a grid that fills the card, it is enough to keep one more block off a multiprocessor.
        Blocks that start early would otherwise crowd onto the first that fall free, and the most
        crowded sets the time. A small grid leaves the room to the next kernels.
        """
        lines = (self._tiles * self.tile + queries) * _line_bytes(self.variant(queries).channels)
        if grid <= (self._resident - 1) * self._card.multiprocessors:
            return lines
        return max(lines, self._card.shared_bytes // (self._resident + 1) - self._staged_bytes)

    def reply_far(self, last_index: int) -> int:
        """Far splits to launch. Rounded up, so that few graphs serve a growing sequence."""
        tiles = self._far_tiles(last_index)
        return min(self.far, FEW_SPLITS if tiles <= FEW_SPLITS else self.far) if tiles else 0

    def shared_prompt_far(self, last_index: int) -> int:
        return min(self.prompt_far, self._far_tiles(last_index))

    def prefill_far(self, last_index: int, rows: int, query_tiles: int) -> int:
        to_fill = blocks(self._blocks, query_tiles * self._group.kv_heads)
        return min(self._far_tiles(last_index), to_fill, self.capacity // rows - 1)

    def _far_tiles(self, last_index: int) -> int:
        """Up to the last that a query reads from pages. A short sliding window reads none."""
        sliding = self._group.sliding
        if not self._paged or (sliding and sliding <= self._paged.tail):
            return 0
        return self._paged.paged(last_index) * PAGE_TOKENS // self.tile


def _line_bytes(channels: int) -> int:
    return 2 * (channels + 8)
