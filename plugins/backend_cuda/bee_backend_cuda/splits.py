"""How attention shares out its work: tiles of keys, tiles of queries, and splits."""

from __future__ import annotations

from typing import NamedTuple

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits

from .cards import LARGEST, Card
from .formats import blocks, round_up
from .state import KeyValueCache

MOST_QUERIES = 128
FEW_SPLITS = 16  # Short contexts launch only so many far splits.
PREFILL_SPLITS = 4  # Of a full prefill batch. A shorter one may use more.
HEADER_ROOM = 1024  # Of shared memory, for the header of a staged page.
TUNE = {"warps1": 4, "slices": 4, "plain_ahead": 1, "line": 128, "most": 128, "resident": 3, "resident256": 2}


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
        self._cache, self._limits = cache, limits
        self.tile = 64 if cache.head_dim <= 128 else 32
        lines = (card.shared_bytes - self._staged_bytes()) // (2 * round_up(cache.head_dim, 64) + 16)
        most_queries = min(TUNE["most"], lines - 2 * self.tile)
        self.tile_rows = max(1, most_queries // cache.group)
        roomy = cache.head_dim <= 128 and card.shared_bytes > 128 * 1024
        self._resident = TUNE["resident"] if roomy else TUNE["resident256"]  # Blocks on a multiprocessor.
        self._blocks = min(card.multiprocessors, LARGEST.multiprocessors) * self._resident
        # One row's blocks fill the card once.
        splits = min(max(self._blocks // cache.kv_heads, 2), 128)
        if cache.paged:
            self.near = min(blocks(cache.reach, self.tile), splits // 2)
            pages = cache.paged.paged(limits.context - 1)
            self.far = max(1, min(splits - self.near, pages * PAGE_TOKENS // self.tile))
        else:
            self.near, self.far = min(blocks(cache.reach, self.tile) + 1, splits), 1

    @property
    def capacity(self) -> int:
        """The most rows times splits of any pass."""
        decoding = self._limits.slots * self._limits.draft_rows * (self.near + self.far)
        return max(decoding, self._limits.prefill_rows * PREFILL_SPLITS)

    def queries(self, longest_segment: int) -> int:
        """The most in one query tile."""
        return min(longest_segment, self.tile_rows) * self._cache.group

    def variant(self, queries: int) -> Variant:
        query_blocks = 1 << (blocks(queries, 16) - 1).bit_length()
        slices = max(1, TUNE["slices"] // query_blocks)
        warps = max(TUNE["warps1"] if query_blocks == 1 else 4, query_blocks)
        channels = round_up(self._cache.head_dim, 16 * max(slices, 2))
        most = 3 if self._cache.head_dim <= 128 else 2
        resident = 1 if query_blocks > 4 else min(most, self._resident) if slices == 1 else self._resident
        return Variant(query_blocks, slices, warps, channels, resident)

    def shared_bytes(self, queries: int) -> int:
        """For the lines of keys, values and queries."""
        return 2 * (2 * self.tile + queries) * (self.variant(queries).channels + 8)

    def _staged_bytes(self) -> int:
        sizes = self._cache.pages[2:]
        encoded = [nbytes for nbytes in sizes if nbytes < 2 * PAGE_TOKENS * self._cache.head_dim]
        return sum(nbytes * self.tile // PAGE_TOKENS + HEADER_ROOM for nbytes in encoded)

    def far_tiles(self, last_index: int) -> int:
        paged = self._cache.paged
        return paged.paged(last_index) * PAGE_TOKENS // self.tile if paged else 0

    def decode_far(self, last_index: int) -> int:
        """Far splits to launch. Rounded up, so that few graphs serve a growing sequence."""
        tiles = self.far_tiles(last_index)
        return min(self.far, FEW_SPLITS if tiles <= FEW_SPLITS else self.far) if tiles else 0

    def prefill_far(self, last_index: int, rows: int, query_tiles: int) -> int:
        to_fill = blocks(self._blocks, query_tiles * self._cache.kv_heads)
        return min(self.far_tiles(last_index), to_fill, self.capacity // rows - 1)
