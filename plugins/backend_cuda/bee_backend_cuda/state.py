"""What a runner keeps between passes: windows, pages and recurrent states, and their snapshots."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Bytes
from bee_core.contracts.codec import PAGE_TOKENS, SINK_TOKENS
from bee_core.contracts.ops import Attention
from bee_core.contracts.program import Encoding, PagedCache, Program
from bee_core.devices.shapes import DELTA_SIZE_NAMES, delta_sizes, window_reach

from .formats import blocks, round_up
from .fragments import plain_fragment
from .launches import Buffer, Module

if TYPE_CHECKING:
    from .gpu import Gpu

LARGEST_HEAD = 256
LARGEST_GROUP = 64
RECURRENCE_THREADS = 128


class KeyValueCache:
    """The memory that kernels/cache.cuh describes."""

    def __init__(self, program: Program) -> None:
        layers, limits, cache = program.cache_layers(), program.limits, program.cache
        self.layers = len(layers)
        self.kv_heads, self.head_dim = layers[0].kv_heads, layers[0].head_dim
        attending = [op for op in program.ops() if isinstance(op, Attention)]
        self.group = max((op.heads // op.kv_heads for op in attending), default=1)
        if self.head_dim % 8 or self.head_dim > LARGEST_HEAD or self.group > LARGEST_GROUP:
            raise ConfigError(
                f"The CUDA backend needs a head size that is a multiple of 8, up to "
                f"{LARGEST_HEAD}, and at most {LARGEST_GROUP} query heads to a KV head; this "
                f"model has {self.head_dim} and {self.group}. Use --backend cpu."
            )
        self.paged = cache if isinstance(cache, PagedCache) else None
        self.reach = window_reach(program)
        self.ring = round_up(self.reach + max(limits.prefill_rows, limits.draft_rows), PAGE_TOKENS)
        self._heads = 2 * self.layers * self.kv_heads  # Of one slot.
        self._head_bytes = (self.ring + SINK_TOKENS) * self.head_dim * 2
        self.window_buffer = Buffer(limits.slots * self._heads * self._head_bytes)
        self.pages_buffer = Buffer(self.paged.pages * program.page_bytes() if self.paged else 0)

    @property
    def window(self) -> tuple[Any, ...]:
        return self.window_buffer, self.layers, self.ring

    @property
    def pages(self) -> tuple[Any, ...]:
        if self.paged is None:
            return None, 0, 0, 0
        keys, values = self.paged.keys.format, self.paged.values.format
        return self.pages_buffer, self.paged.pages, keys.nbytes, values.nbytes

    def module(self, file: str, **defines: int) -> Module:
        return Module.of(file, HEAD_DIM=self.head_dim, KV_HEADS=self.kv_heads, **defines)

    def spliced_module(self, file: str, **defines: int) -> Module:
        return self.module(file, **defines)._replace(headers=self._fragments)

    @functools.cached_property
    def _fragments(self) -> tuple[tuple[str, str], ...]:
        keys, values = (self.paged.keys, self.paged.values) if self.paged else (None, None)
        return ("key_fragment.cuh", _fragment(keys)), ("value_fragment.cuh", _fragment(values))

    def snapshot_bytes(self, length: int) -> int:
        return self._heads * (min(length, self.reach) + SINK_TOKENS) * self.head_dim * 2

    def transfer(self, gpu: Gpu, slot: int, length: int, saved: Bytes, *, restore: bool) -> None:
        token_bytes = 2 * self.head_dim
        window = self.window_buffer.address + slot * self._heads * self._head_bytes
        host = saved.ctypes.data
        for place, count in self._saved_runs(length):
            here = host, saved.nbytes // self._heads
            there = window + place * token_bytes, self._head_bytes
            target, source = (there, here) if restore else (here, there)
            gpu.copy_lines(target, source, count * token_bytes, self._heads)
            host += count * token_bytes

    def _saved_runs(self, length: int) -> Iterator[tuple[int, int]]:
        yield self.ring, SINK_TOKENS
        position = max(0, length - self.reach)
        while position < length:
            count = min(length - position, self.ring - position % self.ring)
            yield position % self.ring, count
            position += count


def _fragment(encoding: Encoding | None) -> str:
    # Sizing may come before the kernels are resolved, and `CudaDevice.load` refuses their lack.
    if encoding is None or not isinstance(encoding.kernels, str):
        return plain_fragment()
    return encoding.kernels


class RecurrentStates:
    """The states and tapes that kernels/delta.cu describes."""

    def __init__(self, program: Program) -> None:
        layers, limits = program.recurrent_layers(), program.limits
        op = layers[0]
        usual = all(n % 4 == 0 and n <= LARGEST_HEAD for n in (op.key_dim, op.value_dim))
        if not usual or len({delta_sizes(layer) for layer in layers}) > 1:
            raise ConfigError(
                "The CUDA backend needs DeltaNet layers of one shape, with head sizes that are "
                f"multiples of 4, up to {LARGEST_HEAD}; this model's are {op.key_dim} and "
                f"{op.value_dim}. Use --backend cpu."
            )
        self.layers = len(layers)
        lanes = next(lanes for lanes in (8, 4, 2, 1) if op.key_dim % (4 * lanes) == 0)
        self.columns = op.value_heads * op.value_dim
        self.blocks = op.value_heads * blocks(op.value_dim * lanes, 2 * RECURRENCE_THREADS)
        channels, taps = op.convolution.shape
        defines = zip(DELTA_SIZE_NAMES, delta_sizes(op), strict=True)
        self.module = Module("delta.cu", (*defines, ("LANES", lanes)))
        state_floats = self.columns * op.key_dim + (taps - 1) * channels
        self.slot_bytes = 4 * self.layers * state_floats
        self.tape_row_bytes = 4 * (2 * channels + 4 * op.value_heads)
        self.tape_rows = limits.slots * limits.draft_rows  # Of each layer.
        self.buffer = Buffer(limits.slots * self.slot_bytes)
        self.tape = Buffer(self.layers * self.tape_rows * self.tape_row_bytes)

    @property
    def states(self) -> tuple[Any, ...]:
        return self.buffer, self.layers

    def transfer(self, gpu: Gpu, slot: int, saved: Bytes, *, restore: bool) -> None:
        here, there = saved.ctypes.data, self.buffer.address + slot * self.slot_bytes
        target, source = (there, here) if restore else (here, there)
        gpu.copy(target, source, self.slot_bytes)


@attrs.frozen(eq=False)
class SavedSlot:
    length: int
    window: Bytes
    recurrent: Bytes

    @classmethod
    def empty(
        cls, length: int, cache: KeyValueCache | None, states: RecurrentStates | None
    ) -> SavedSlot:
        window = np.empty(cache.snapshot_bytes(length) if cache else 0, np.uint8)
        return cls(length, window, np.empty(states.slot_bytes if states else 0, np.uint8))

    @property
    def nbytes(self) -> int:
        return self.window.nbytes + self.recurrent.nbytes
