"""The two attention kernels: which one serves a cache group, and its variant for a batch."""

from __future__ import annotations

from typing import NamedTuple

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.planning import GroupLayout

from .cards import Card
from .formats import blocks, round_up

WARP_QUERIES, MOST_QUERIES = 16, 128
LEAST_WARPS = 4
HEADER_ROOM = 2048  # Of shared memory, for the headers of staged pages. Large heads get twice.
# The sums of a larger head are too many for one warp's registers. Two share them, and swap scores.
LARGE_HEAD, SWAP_ROOM = 256, 8192
LARGE_SHARED_BYTES = 128 * 1024
# By head size: the blocks of 16 queries whose sums and scores a thread's registers can hold.
CODE_QUERY_BLOCKS = {128: (1, 2, 3, 4), 256: (1, 2, 3, 4, 6)}
BLOCK_ROOM = 1024  # The shared memory that the driver takes for each block.


class Variant(NamedTuple):
    """All the variants of one kernel give the same bits."""

    defines: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int
    resident: int  # Blocks on a multiprocessor.


class TileKernel:
    """kernels/attention.cu"""

    file = "attention.cu"

    def __init__(self, group: GroupLayout, card: Card) -> None:
        self._head_dim, self._large = group.head_dim, group.head_dim > LARGE_HEAD
        self.tile = 64 if group.head_dim <= 128 else 32
        self.resident = 3 if group.head_dim <= 128 and card.shared_bytes > LARGE_SHARED_BYTES else 2
        self.static_bytes = sum(n * self.tile // PAGE_TOKENS for n in _encoded_bytes(group))
        room = card.shared_bytes - self.static_bytes - HEADER_ROOM
        if self._large:
            room -= HEADER_ROOM + SWAP_ROOM
        lines = room // _line_bytes(round_up(group.head_dim, 64))
        most_queries = MOST_QUERIES // 2 if self._large else MOST_QUERIES
        self._tiles = 1 if self._large and lines < 2 * self.tile + most_queries else 2
        self.most_queries = min(most_queries, lines - self._tiles * self.tile)

    def variant(self, queries: int) -> Variant:
        query_blocks = 1 << (blocks(max(queries, 1), WARP_QUERIES) - 1).bit_length()
        warps = max(LEAST_WARPS, 2 * query_blocks if self._large else query_blocks)
        slices = warps // query_blocks
        channels = round_up(self._head_dim, 16 * max(slices, 2))
        defines = {
            "TILE": self.tile,
            "QUERY_BLOCKS": query_blocks,
            "SLICES": slices,
            "WARPS": warps,
            "CHANNELS": channels,
            "RESIDENT": self.resident if warps == LEAST_WARPS else 1,
            "ONE_TILE": int(self._tiles == 1),
        }
        lines = (self._tiles * self.tile + queries) * _line_bytes(channels)
        return Variant(tuple(defines.items()), 32 * warps, lines, self.resident)


class CodeKernel:
    """kernels/attention_codes.cu"""

    file, tile, static_bytes = "attention_codes.cu", PAGE_TOKENS, 0

    def __init__(self, group: GroupLayout, card: Card) -> None:
        self._head_dim, self._card = group.head_dim, card
        self._staged_bytes = sum(_encoded_bytes(group))
        choices = CODE_QUERY_BLOCKS[group.head_dim]
        self._query_blocks = [n for n in choices if self._shared_bytes(n) <= card.shared_bytes]
        self.most_queries = WARP_QUERIES * max(self._query_blocks, default=0)

    @property
    def resident(self) -> int:
        return self.variant(1).resident

    def variant(self, queries: int) -> Variant:
        query_blocks = next(n for n in self._query_blocks if WARP_QUERIES * n >= queries)
        nbytes = self._shared_bytes(query_blocks)
        # Registers hold no more with many queries, and all variants have the same splits.
        wanted = 2 if self._head_dim == 128 or query_blocks == 1 else 1
        resident = min(wanted, (self._card.shared_bytes + BLOCK_ROOM) // (nbytes + BLOCK_ROOM))
        defines = {
            "TILE": self.tile,
            "QUERY_BLOCKS": query_blocks,
            "HALVES": 1 if queries <= WARP_QUERIES // 2 else 2,
            "WARPS": self._head_dim // 32,
            "RESIDENT": resident,
        }
        return Variant(tuple(defines.items()), self._head_dim, nbytes, resident)

    def _shared_bytes(self, query_blocks: int) -> int:
        """As the kernel's `Shared`."""
        warps = self._head_dim // 32
        per_query = 2 * (self._head_dim + PAGE_TOKENS) + 20 + 4 * warps
        lines = warps * 32 * _line_bytes(32)
        return WARP_QUERIES * query_blocks * per_query + lines + self._staged_bytes + 32


Kernel = TileKernel | CodeKernel


def choose(group: GroupLayout, card: Card, prompts: bool) -> Kernel:
    """On float16 pages, the tile kernel is the quicker except for a prompt's large heads."""
    gains = _encoded_bytes(group) or (group.keys and prompts and group.head_dim > 128)
    if gains and group.head_dim in CODE_QUERY_BLOCKS:
        kernel = CodeKernel(group, card)
        if kernel.most_queries >= max(group.queries_per_head, 2 * WARP_QUERIES):
            return kernel
    return TileKernel(group, card)


def _encoded_bytes(group: GroupLayout) -> list[int]:
    """Of one head's page, on each side that is compressed."""
    sides = (side.format.nbytes for side in (group.keys, group.values) if side)
    return [nbytes for nbytes in sides if nbytes < 2 * PAGE_TOKENS * group.head_dim]


def _line_bytes(channels: int) -> int:
    return 2 * (channels + 8)
