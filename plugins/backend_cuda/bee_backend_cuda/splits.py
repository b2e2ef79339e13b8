"""How attention shares out its work: tiles of keys, tiles of queries, and splits."""

from __future__ import annotations

from bee_core.contracts.batch import SHARED_PROMPT_ROWS
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Limits, PagedCache, Program
from bee_core.planning import GroupLayout

from . import attention_kernels
from .attention_kernels import Kernel
from .cards import LARGEST, Card
from .formats import blocks

MOST_SPLITS = 128
FEW_SPLITS = 16  # Short contexts launch only so many far splits.


def prompt_rows(limits: Limits) -> int:
    """The most that share a decode batch."""
    return min(SHARED_PROMPT_ROWS, limits.prefill_rows)


class Splitting:
    """A row's bits depend on `near`, `far` and `prompt_far`, so they are fixed for a program."""

    def __init__(self, group: GroupLayout, program: Program, card: Card) -> None:
        self._group, self._card, limits = group, card, program.limits
        self._paged = program.cache if isinstance(program.cache, PagedCache) else None
        self.replies = attention_kernels.choose(group, card, prompts=False)
        self.prompts = attention_kernels.choose(group, card, prompts=True)

        splits = min(max(self._blocks(self.replies) // group.kv_heads, 2), MOST_SPLITS)
        window_tiles = blocks(group.reach, self.replies.tile)
        if self._paged:
            self.near = min(window_tiles, splits // 2)
            room = splits - blocks(self.near, 2)  # Near splits end early, so two take turns.
            self.far = max(1, min(room, self._far_tiles(self.replies, limits.context - 1)))
        else:
            self.near, self.far = min(window_tiles + 1, splits), 1

        # Of a full prefill batch. A shorter one may use more.
        large = group.head_dim > attention_kernels.LARGE_HEAD
        prefill_splits = 1 if not self._paged else 2 if large else 4
        decoding = limits.slots * limits.draft_rows * (self.near + self.far)
        # The most rows times splits of any launch.
        self.capacity = max(decoding, limits.prefill_rows * prefill_splits)
        self.prompt_far = min(
            self.far, limits.prefill_rows * prefill_splits // prompt_rows(limits) - 1
        )

    def kernel(self, prompts: bool) -> Kernel:
        return self.prompts if prompts else self.replies

    def tile_rows(self, prompts: bool) -> int:
        return max(1, self.kernel(prompts).most_queries // self._group.queries_per_head)

    def queries(self, prompts: bool, longest_segment: int) -> int:
        """The most in one query tile."""
        return min(longest_segment, self.tile_rows(prompts)) * self._group.queries_per_head

    def shared_bytes(self, prompts: bool, queries: int, grid: int) -> int:
        """In a grid that fills the card, enough to keep one more block off a multiprocessor.

        Blocks that start early would otherwise crowd onto the first that fall free, and the most
        crowded sets the time. A small grid leaves the room to the next kernels.
        """
        kernel = self.kernel(prompts)
        *_, needed, resident = kernel.variant(queries)
        if grid <= (resident - 1) * self._card.multiprocessors:
            return needed
        return max(needed, self._card.shared_bytes // (resident + 1) - kernel.static_bytes)

    def reply_far(self, last_index: int) -> int:
        """Far splits to launch. Rounded up, so that few graphs serve a growing sequence."""
        tiles = self._far_tiles(self.replies, last_index)
        return min(self.far, FEW_SPLITS if tiles <= FEW_SPLITS else self.far) if tiles else 0

    def shared_prompt_far(self, last_index: int) -> int:
        return min(self.prompt_far, self._far_tiles(self.prompts, last_index))

    def prefill_far(self, last_index: int, rows: int, query_tiles: int) -> int:
        to_fill = blocks(self._blocks(self.prompts), query_tiles * self._group.kv_heads)
        return min(self._far_tiles(self.prompts, last_index), to_fill, self.capacity // rows - 1)

    def _blocks(self, kernel: Kernel) -> int:
        """As many as fill the card once."""
        return min(self._card.multiprocessors, LARGEST.multiprocessors) * kernel.resident

    def _far_tiles(self, kernel: Kernel, last_index: int) -> int:
        """Up to the last that a query reads from pages. A short sliding window reads none."""
        sliding = self._group.sliding
        if not self._paged or (sliding and sliding <= self._paged.tail):
            return 0
        return self._paged.paged(last_index) * PAGE_TOKENS // kernel.tile
