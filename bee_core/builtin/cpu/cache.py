"""What a program keeps between batches: its sizes, its memory, and copies of a slot's part.

native/runtime/cache.h and delta_rule.h give the layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import attrs

from ...contracts import ops
from ...contracts.arrays import Bytes
from ...contracts.codec import PAGE_TOKENS, SINK_TOKENS
from ...contracts.errors import ConfigError
from ...contracts.program import PagedCache, Program
from .memory import aligned, allocate

STRIP = 32  # A recurrent state's columns are padded to a multiple of this.
MAX_TAPS = 16


def _blocks(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@attrs.frozen(eq=False)
class CacheShape:
    program: Program
    layers: int
    window_layers: int
    heads: int
    head_dim: int
    blocks: int  # In each ring.
    state_offsets: Mapping[int, int]  # By recurrent layer, within a slot.
    state_bytes: int  # Of one slot.
    journal_offsets: Mapping[int, int]
    journal_bytes: int

    @classmethod
    def of(cls, program: Program) -> CacheShape:
        layers, recurrent = program.cache_layers(), program.recurrent_layers()
        head_shapes = {(op.kv_heads, op.head_dim) for op in layers} or {(0, 0)}
        if len(head_shapes) > 1:
            raise ConfigError(f"The CPU needs one KV head shape in all layers: {head_shapes}.")
        if any(op.convolution.columns > MAX_TAPS for op in recurrent):
            raise ConfigError(f"The CPU runs convolutions of at most {MAX_TAPS} taps.")
        forgets = not isinstance(program.cache, PagedCache) and program.cache.tokens == 0
        draft_rows = program.limits.slots * program.limits.draft_rows
        journals = (4 * draft_rows * (op.qkv.width + 2 * op.value_heads) for op in recurrent)
        *state_offsets, state_bytes = [0, *itertools.accumulate(map(_state_bytes, recurrent))]
        *journal_offsets, journal_bytes = [0, *itertools.accumulate(map(aligned, journals))]
        return cls(
            program,
            len(layers),
            1 if forgets else len(layers),
            *head_shapes.pop(),
            _ring_blocks(program),
            dict(enumerate(state_offsets)),
            state_bytes,
            dict(enumerate(journal_offsets)),
            journal_bytes,
        )

    @property
    def windows(self) -> tuple[int, ...]:
        """[slot, layer and head, block, bytes]"""
        lanes = self.window_layers * self.heads
        return self.program.limits.slots, lanes, self.blocks, PAGE_TOKENS * 4 * self.head_dim

    @property
    def sinks(self) -> tuple[int, int]:
        """[slot, bytes]"""
        tokens = SINK_TOKENS if isinstance(self.program.cache, PagedCache) else 0
        return self.program.limits.slots, self.layers * self.heads * tokens * 4 * self.head_dim

    @property
    def pool_bytes(self) -> int:
        cache = self.program.cache
        return cache.pages * self.program.page_bytes() if isinstance(cache, PagedCache) else 0

    @property
    def kv_bytes(self) -> int:
        return self.pool_bytes + math.prod(self.windows) + math.prod(self.sinks)

    @property
    def snapshot_bytes(self) -> int:
        context = self.program.limits.context
        lengths = range(max(0, context - PAGE_TOKENS), context + 1)
        blocks = max(len(self.live_blocks(length)) for length in lengths)
        _, lanes, _, block_bytes = self.windows
        return lanes * blocks * block_bytes + self.sinks[1] + self.state_bytes

    def live_blocks(self, length: int) -> list[int]:
        """The places in a ring that a sequence of `length` tokens may still read or seal."""
        cache = self.program.cache
        if isinstance(cache, PagedCache):
            first = cache.paged(length - 1)
        elif cache.tokens:
            first = max(0, length - cache.tokens) // PAGE_TOKENS
        else:
            return []
        return [block % self.blocks for block in range(first, _blocks(length))]


def _state_bytes(op: ops.DeltaRule) -> int:
    matrices = op.value_heads * op.key_dim * -(-op.value_dim // STRIP) * STRIP
    return aligned(4 * (matrices + (op.convolution.columns - 1) * op.qkv.width))


def _ring_blocks(program: Program) -> int:
    """Room for the committed tokens that a segment needs, from their block's start, and its own."""
    cache, limits = program.cache, program.limits
    rows = max(limits.prefill_rows, limits.draft_rows)
    if isinstance(cache, PagedCache):
        kept = cache.tail
        if all(op.causal for op in program.ops() if isinstance(op, ops.Attention)):
            rows = limits.draft_rows  # Prefill passes through in chunks.
    else:
        kept = cache.tokens
    return _blocks(min(PAGE_TOKENS + kept + rows, limits.context + limits.draft_rows))


@attrs.frozen(eq=False)
class SlotCopy:
    places: list[int]
    window: Bytes
    sinks: Bytes
    state: Bytes

    @property
    def nbytes(self) -> int:
        return self.window.nbytes + self.sinks.nbytes + self.state.nbytes


def _zeros(*shape: int) -> Bytes:
    return allocate(math.prod(shape)).reshape(shape)


def _copy(source: Bytes) -> Bytes:
    copy = _zeros(*source.shape)  # Not from the heap, which may keep what is freed.
    copy[...] = source
    return copy


class CacheMemory:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.pages = _zeros(shape.pool_bytes)
        self.windows = _zeros(*shape.windows)
        self.sinks = _zeros(*shape.sinks)
        self.states = _zeros(shape.program.limits.slots, shape.state_bytes)
        self.journal = _zeros(shape.journal_bytes)

    def save(self, slot: int, length: int) -> SlotCopy:
        places = self.shape.live_blocks(length)
        _, lanes, _, block_bytes = self.shape.windows
        window = _zeros(len(places), lanes, block_bytes)
        for copy, place in zip(window, places, strict=True):
            copy[...] = self.windows[slot, :, place]
        return SlotCopy(places, window, _copy(self.sinks[slot]), _copy(self.states[slot]))

    def restore(self, slot: int, saved: SlotCopy) -> None:
        for copy, place in zip(saved.window, saved.places, strict=True):
            self.windows[slot, :, place] = copy
        self.sinks[slot] = saved.sinks
        self.states[slot] = saved.state
