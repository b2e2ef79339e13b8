"""What a program keeps between batches: its sizes, its memory, and copies of a slot's part.

native/runtime/cache.h and delta_rule.h give the layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ...contracts import ops
from ...contracts.arrays import Bytes
from ...contracts.codec import PAGE_TOKENS, SINK_TOKENS
from ...contracts.errors import ConfigError
from ...contracts.program import Program
from ...planning import CacheLayout, GroupLayout, RecurrentLayout, SlotSnapshot
from .memory import aligned, allocate

STRIP = 32  # A recurrent state's columns are padded to a multiple of this.
MAX_TAPS = 16


def _blocks(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class GroupShape:
    def __init__(self, layout: GroupLayout, program: Program) -> None:
        self.layout, limits = layout, program.limits
        paged = layout.keys is not None
        causal = all(op.causal for op in program.ops() if isinstance(op, ops.Attention))
        # Whether a prompt can pass through the window a part at a time.
        self.in_chunks = paged and causal and not layout.shared
        rows = limits.draft_rows if self.in_chunks else max(limits.prefill_rows, limits.draft_rows)
        # The committed tokens that a segment needs, from their block's start, and its own.
        kept = layout.reach if paged else layout.reach + PAGE_TOKENS
        self.blocks = _blocks(min(kept + rows, limits.context + limits.draft_rows))
        # Where nothing committed is ever read, the layers can take turns in one window.
        self.window_layers = len(layout.layers) if layout.reach or layout.shared else 1
        lanes, token_bytes = self.window_layers * layout.kv_heads, 4 * layout.head_dim
        self.windows = limits.slots, lanes, self.blocks, PAGE_TOKENS * token_bytes
        self.sinks = limits.slots, lanes * SINK_TOKENS * token_bytes * paged
        self.pages = layout.pages, layout.page_bytes

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, (self.pages, self.windows, self.sinks)))

    def snapshot_bytes(self, context: int) -> int:
        lengths = range(max(0, context - PAGE_TOKENS), context + 1)
        blocks = max(len(self.live_blocks(length)) for length in lengths)
        _, lanes, _, block_bytes = self.windows
        return lanes * blocks * block_bytes + self.sinks[1] + self.layout.snapshot_page_bytes

    def live_blocks(self, length: int) -> list[int]:
        """The places in a ring that a sequence of `length` tokens may still read or seal."""
        tokens = self.layout.snapshot_tokens(length)
        if not tokens:
            return []
        # A paged window is read from the start of a block, and sealed a block at a time.
        first = _blocks(tokens.start) if self.layout.keys else tokens.start // PAGE_TOKENS
        return [block % self.blocks for block in range(first, _blocks(length))]


class CacheShape:
    def __init__(self, program: Program) -> None:
        self.program, self.layout = program, CacheLayout(program)
        self.groups = [GroupShape(group, program) for group in self.layout.groups]
        recurrent, limits = self.layout.recurrent, program.limits
        if any(layer.taps > MAX_TAPS for layer in recurrent):
            raise ConfigError(f"The CPU runs convolutions of at most {MAX_TAPS} taps.")
        drafts = limits.slots * limits.draft_rows
        journals = (aligned(4 * drafts * (r.channels + 2 * r.value_heads)) for r in recurrent)
        # By recurrent layer. The states' are those within one slot.
        *self.state_offsets, self.state_bytes = (
            0,
            *itertools.accumulate(map(_state_bytes, recurrent)),
        )
        *self.journal_offsets, self.journal_bytes = 0, *itertools.accumulate(journals)

    @property
    def kv_bytes(self) -> int:
        return sum(group.nbytes for group in self.groups)

    @property
    def snapshot_bytes(self) -> int:
        context = self.program.limits.context
        return sum(group.snapshot_bytes(context) for group in self.groups) + self.state_bytes


def _state_bytes(layer: RecurrentLayout) -> int:
    matrices = layer.value_heads * layer.key_dim * -(-layer.value_dim // STRIP) * STRIP
    return aligned(4 * (matrices + (layer.taps - 1) * layer.channels))


def _zeros(*shape: int) -> Bytes:
    return allocate(math.prod(shape)).reshape(shape)


class GroupMemory:
    def __init__(self, shape: GroupShape) -> None:
        self.shape = shape
        self.pages = _zeros(*shape.pages)
        self.windows = _zeros(*shape.windows)
        self.sinks = _zeros(*shape.sinks)


class CacheMemory:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.groups = [GroupMemory(group) for group in shape.groups]
        self.states = _zeros(shape.program.limits.slots, shape.state_bytes)
        self.journal = _zeros(shape.journal_bytes)

    def save(self, slot: int, length: int) -> SlotSnapshot:
        parts = list(self._rolling_state(slot, length))
        # Not from the heap, which may keep what is freed.
        saved = _zeros(sum(part.nbytes for part in parts))
        for part, copy in _beside(parts, saved):
            copy[...] = part
        return SlotSnapshot(length, [saved])

    def restore(self, slot: int, snapshot: SlotSnapshot) -> None:
        parts = list(self._rolling_state(slot, snapshot.length))
        for part, copy in _beside(parts, snapshot.arrays[0]):
            part[...] = copy

    def read_page(self, page: int) -> Bytes:
        return np.concatenate([np.empty(0, np.uint8), *self._page_parts(page)])

    def write_page(self, page: int, data: Bytes) -> None:
        for part, copy in _beside(self._page_parts(page), data):
            part[...] = copy

    def _page_parts(self, page: int) -> list[Bytes]:
        return [group.pages[page] for group in self.groups if not group.shape.layout.ring]

    def _rolling_state(self, slot: int, length: int) -> Iterator[Bytes]:
        yield self.states[slot]
        for group in self.groups:
            yield group.sinks[slot]
            yield from (group.windows[slot, :, place] for place in group.shape.live_blocks(length))
            yield from (
                group.pages[page] for page in group.shape.layout.snapshot_pages(slot, length)
            )


def _beside(parts: list[Bytes], whole: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
    """Each part, with its run of the whole in the same shape."""
    start = 0
    for part in parts:
        yield part, whole[start : start + part.nbytes].reshape(part.shape)
        start += part.nbytes
