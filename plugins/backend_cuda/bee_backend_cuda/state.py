"""What a runner keeps between passes: windows, pages and recurrent states, and their snapshots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from bee_core import ConfigError
from bee_core.contracts.codec import PAGE_TOKENS, SINK_TOKENS
from bee_core.contracts.program import Encoding, Limits, PagedCache, Program
from bee_core.planning import GroupLayout, RecurrentLayout

from .formats import blocks, round_up
from .fragments import plain_fragment
from .launches import Buffer, Module, Place
from .splits import prompt_rows

LARGEST_HEAD, LARGEST_DELTA_HEAD = 512, 256
MOST_QUERIES_PER_HEAD = 64
RECURRENCE_THREADS = 128


class Region(NamedTuple):
    """Part of a snapshot: `lines` runs of `nbytes`, which lie `pitch` bytes apart."""

    start: Place
    pitch: int
    nbytes: int
    lines: int


class GroupCache:
    """The memory that kernels/cache.cuh describes."""

    def __init__(self, layout: GroupLayout, program: Program) -> None:
        head_dim, queries, limits = layout.head_dim, layout.queries_per_head, program.limits
        if head_dim % 8 or head_dim > LARGEST_HEAD or queries > MOST_QUERIES_PER_HEAD:
            raise ConfigError(
                f"The CUDA backend needs a head size that is a multiple of 8, up to "
                f"{LARGEST_HEAD}, and at most {MOST_QUERIES_PER_HEAD} query heads to a KV head; "
                f"this model has {head_dim} and {queries}. Use --backend cpu."
            )
        self.layout, layers = layout, len(layout.layers)
        self.tail = program.cache.tail if isinstance(program.cache, PagedCache) else -1
        longest = max(limits.prefill_rows, limits.draft_rows)
        self._ring = round_up(layout.reach + longest, PAGE_TOKENS)
        self.heads = 2 * layers * layout.kv_heads  # Of one slot, on both sides.
        self._head_bytes = (self._ring + SINK_TOKENS) * head_dim * 2
        self.window_buffer = Buffer(limits.slots * self.heads * self._head_bytes)
        self.pages_buffer = Buffer(layout.pages * layout.page_bytes)
        sides = layout.keys, layout.values
        self.window: tuple[Any, ...] = self.window_buffer, layers, self._ring
        page_bytes = (side.format.nbytes if side else 0 for side in sides)
        self.pages: tuple[Any, ...] = self.pages_buffer, layout.pages, *page_bytes
        names = "key_fragment.cuh", "value_fragment.cuh"
        self._fragments = tuple(zip(names, map(_fragment, sides), strict=True))

    def module(self, file: str, **defines: int) -> Module:
        layout = self.layout
        return Module.of(file, HEAD_DIM=layout.head_dim, KV_HEADS=layout.kv_heads, **defines)

    def spliced_module(self, file: str, **defines: int) -> Module:
        return self.module(file, **defines)._replace(headers=self._fragments)

    @property
    def most_snapshot_bytes(self) -> int:
        window = self.heads * (self.layout.reach + SINK_TOKENS) * self.layout.head_dim * 2
        return window + self.layout.snapshot_page_bytes

    def regions(self, slot: int, length: int) -> Iterator[Region]:
        layout, token_bytes = self.layout, 2 * self.layout.head_dim
        window = self.window_buffer.at(slot * self.heads * self._head_bytes)
        tokens = layout.snapshot_tokens(length)
        first = tokens.start % self._ring
        unwrapped = min(len(tokens), self._ring - first)
        runs = (self._ring, SINK_TOKENS), (first, unwrapped), (0, len(tokens) - unwrapped)
        for place, count in runs:
            if count:
                start = window.at(place * token_bytes)
                yield Region(start, self._head_bytes, count * token_bytes, self.heads)
        yield from map(self.page, layout.snapshot_pages(slot, length).tolist())

    def page(self, page: int) -> Region:
        """What lies behind one id, in all the group's layers."""
        layers = len(self.layout.layers)
        nbytes = self.layout.page_bytes // layers
        return Region(
            self.pages_buffer.at(page * nbytes), self.layout.pages * nbytes, nbytes, layers
        )


def _fragment(encoding: Encoding | None) -> str:
    # Sizing may come before the kernels are resolved, and `CudaDevice.load` refuses their lack.
    if encoding is None or not isinstance(encoding.kernels, str):
        return plain_fragment()
    return encoding.kernels


class RecurrentStates:
    """The states and tapes that kernels/delta.cu describes."""

    def __init__(self, layers: list[RecurrentLayout], limits: Limits) -> None:
        layout = layers[0]
        dims = layout.key_dim, layout.value_dim
        if len(set(layers)) > 1 or any(n % 4 or n > LARGEST_DELTA_HEAD for n in dims):
            raise ConfigError(
                "The CUDA backend needs DeltaNet layers of one shape, with head sizes that are "
                f"multiples of 4, up to {LARGEST_DELTA_HEAD}; this model's are {layout.key_dim} "
                f"and {layout.value_dim}. Use --backend cpu."
            )
        self.layers = len(layers)
        lanes = next(lanes for lanes in (8, 4, 2, 1) if layout.key_dim % (4 * lanes) == 0)
        self.blocks = layout.value_heads * blocks(layout.value_dim * lanes, 2 * RECURRENCE_THREADS)
        self.module = Module("delta.cu", (*layout.defines(), ("LANES", lanes)))
        self.most_snapshot_bytes = 4 * self.layers * layout.state_floats
        self.buffer = Buffer(limits.slots * self.most_snapshot_bytes)
        self.states: tuple[Any, ...] = self.buffer, self.layers
        self.tape_row_bytes = 4 * (2 * layout.channels + 4 * layout.value_heads)
        self.tape_rows = limits.slots * limits.draft_rows  # Of each layer.
        # Prompts are never replayed, so their rows may run on into the next layers' tapes.
        rows = self.layers * self.tape_rows + prompt_rows(limits)
        self.tape = Buffer(rows * self.tape_row_bytes)

    def regions(self, slot: int, length: int) -> Iterator[Region]:
        nbytes = self.most_snapshot_bytes
        yield Region(self.buffer.at(slot * nbytes), nbytes, nbytes, 1)
