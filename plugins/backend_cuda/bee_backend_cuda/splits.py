"""How attention shares out its work: tiles of keys, tiles of queries, and splits."""

from __future__ import annotations

from typing import NamedTuple

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits

from .cards import LARGEST, Card
from .formats import blocks, round_up
from .state import KeyValueCache

WARP_QUERIES, MOST_QUERIES = 16, 128
LEAST_WARPS = 4
MOST_SPLITS = 128
FEW_SPLITS = 16  # Short contexts launch only so many far splits.
PREFILL_SPLITS = 4  # Of a full prefill batch. A shorter one may use more.
HEADER_ROOM = 2048  # Of shared memory, for the headers of staged pages.


class Variant(NamedTuple):
    """Of kernels/attention.cu. All of them give the same bits."""

    query_blocks: int
    slices: int
    warps: int
    channels: int
    resident: int


class Splitting:
    """A decoded row's bits depend on `near` and `far`, so they are fixed for a loaded program."""

    def __init__(self, cache: KeyValueCache, limits: Limits, card: Card) -> None:
        self._cache, self._limits, self._card = cache, limits, card
        self.tile = 64 if cache.head_dim <= 128 else 32
        plain = 2 * PAGE_TOKENS * cache.head_dim
        self._staged_bytes = sum(n * self.tile // PAGE_TOKENS for n in cache.pages[2:] if n < plain)
        room = card.shared_bytes - self._staged_bytes - HEADER_ROOM
        lines = room // _line_bytes(round_up(cache.head_dim, 64))
        self.tile_rows = max(1, min(MOST_QUERIES, lines - 2 * self.tile) // cache.group)

        # One row's blocks fill the card once: so many on each multiprocessor.
        self._resident = 3 if cache.head_dim <= 128 and card.shared_bytes > 128 * 1024 else 2
        self._blocks = min(card.multiprocessors, LARGEST.multiprocessors) * self._resident
        splits = min(max(self._blocks // cache.kv_heads, 2), MOST_SPLITS)
        if cache.paged:
            self.near = min(blocks(cache.reach, self.tile), splits // 2)
            self.far = max(1, min(splits - self.near, self._far_tiles(limits.context - 1)))
        else:
            self.near, self.far = min(blocks(cache.reach, self.tile) + 1, splits), 1

    @property
    def capacity(self) -> int:
        """The most rows times splits of any pass."""
        decoding = self._limits.slots * self._limits.draft_rows * (self.near + self.far)
        prefill = self._limits.prefill_rows * (PREFILL_SPLITS if self._cache.paged else 1)
        return max(decoding, prefill)

    def queries(self, longest_segment: int) -> int:
        """The most in one query tile."""
        return min(longest_segment, self.tile_rows) * self._cache.group

    def variant(self, queries: int) -> Variant:
        query_blocks = 1 << (blocks(queries, WARP_QUERIES) - 1).bit_length()
        warps = max(LEAST_WARPS, query_blocks)
        slices = warps // query_blocks
        channels = round_up(self._cache.head_dim, 16 * max(slices, 2))
        resident = self._resident if warps == LEAST_WARPS else 1
        return Variant(query_blocks, slices, warps, channels, resident)

    def shared_bytes(self, queries: int) -> int:
        """For the lines of keys, values and queries.

        It is enough to keep one more block off a multiprocessor. Blocks that start early would
        otherwise crowd onto the first that fall free, and the most crowded sets the time.
        """
        lines = (2 * self.tile + queries) * _line_bytes(self.variant(queries).channels)
        return max(lines, self._card.shared_bytes // (self._resident + 1) - self._staged_bytes)

    def decode_far(self, last_index: int) -> int:
        """Far splits to launch. Rounded up, so that few graphs serve a growing sequence."""
        tiles = self._far_tiles(last_index)
        return min(self.far, FEW_SPLITS if tiles <= FEW_SPLITS else self.far) if tiles else 0

    def prefill_far(self, last_index: int, rows: int, query_tiles: int) -> int:
        to_fill = blocks(self._blocks, query_tiles * self._cache.kv_heads)
        return min(self._far_tiles(last_index), to_fill, self.capacity // rows - 1)

    def _far_tiles(self, last_index: int) -> int:
        paged = self._cache.paged
        return paged.paged(last_index) * PAGE_TOKENS // self.tile if paged else 0


def _line_bytes(channels: int) -> int:
    return 2 * (channels + 8)
