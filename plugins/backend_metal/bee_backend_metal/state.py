"""What a runner keeps between passes. Memory is shared, so NumPy moves and copies it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from bee_core.contracts.arrays import Floats
from bee_core.contracts.codec import SINK_TOKENS
from bee_core.contracts.errors import ConfigError
from bee_core.contracts.program import Encoding, PagedCache, Program
from bee_core.devices.shapes import DELTA_SIZE_NAMES, delta_sizes, window_reach

from . import fragments
from .gpu import Buffer, Part, groups
from .sources import Library

LARGEST_HEAD = 256  # Beyond it, attention's tiles overflow threadgroup memory.


class KeyValueCache:
    """The memory that kernels/cache.h describes."""

    def __init__(self, program: Program) -> None:
        layers, limits, cache = program.cache_layers(), program.limits, program.cache
        self.kv_heads, self.head_dim = layers[0].kv_heads, layers[0].head_dim
        if self.head_dim % 8 or self.head_dim > LARGEST_HEAD:
            raise ConfigError(
                f"The Metal backend needs a head size that is a multiple of 8, up to "
                f"{LARGEST_HEAD}; this model's is {self.head_dim}. Use --backend cpu."
            )
        self.paged = cache if isinstance(cache, PagedCache) else None
        self._reach = window_reach(program)
        self._ring = self._reach + max(limits.prefill_rows, limits.draft_rows)
        places = SINK_TOKENS + self._ring
        self._shape = len(layers), limits.slots, 2 * self.kv_heads, places, self.head_dim
        self._window = Buffer(2 * int(np.prod(self._shape)))
        layer_bytes = self.paged.pages * program.page_bytes() // len(layers) if self.paged else 0
        self.pages = [Buffer(layer_bytes) for _ in layers]

        sides = (self.paged.keys, self.paged.values) if self.paged else (None, None)
        self._fragments = tuple(map(_fragment, sides))
        self.bases = [side.format.basis if side else None for side in sides]
        key_bytes, value_bytes = (side.format.nbytes if side else 0 for side in sides)
        self.arguments: dict[str, int | float] = {
            "kv_heads": self.kv_heads,
            "places": places,
            "key_bytes": key_bytes,
            "value_bytes": value_bytes,
        }

    @property
    def buffers(self) -> list[Buffer]:
        return [self._window, *self.pages]

    @property
    def snapshot_bytes(self) -> int:
        return len(self.pages) * 4 * self.kv_heads * (SINK_TOKENS + self._reach) * self.head_dim

    def window(self, layer: int) -> Part:
        return Part(self._window, layer * self._window.nbytes // len(self.pages))

    def library(self, file: str, *, reads_pages: bool = False, **constants: int) -> Library:
        named = (("HEAD_DIM", self.head_dim), *constants.items())
        return Library(file, named, fragments=self._fragments if reads_pages else ())

    def keep(self, slot: int, start: int, path: Sequence[int]) -> None:
        """Move a tree's accepted rows to where a chain's would be."""
        if path[-1] != len(path) - 1:
            window = self._slot(slot)
            sources = self._places(start + np.array(path))
            window[:, :, self._places(start + np.arange(len(path)))] = window[:, :, sources]

    def save(self, slot: int, length: int) -> NDArray[np.uint16]:
        return self._slot(slot)[:, :, self._kept_places(length)]

    def restore(self, slot: int, length: int, saved: NDArray[np.uint16]) -> None:
        self._slot(slot)[:, :, self._kept_places(length)] = saved

    def _slot(self, slot: int) -> NDArray[np.uint16]:
        return self._window.array(np.uint16).reshape(self._shape)[:, slot]

    def _places(self, tokens: NDArray[Any]) -> NDArray[Any]:
        in_ring = SINK_TOKENS + (tokens - SINK_TOKENS) % self._ring
        return np.where(tokens < SINK_TOKENS, tokens, in_ring)

    def _kept_places(self, length: int) -> NDArray[Any]:
        return self._places(np.r_[:SINK_TOKENS, max(SINK_TOKENS, length - self._reach) : length])


def _fragment(encoding: Encoding | None) -> str:
    if encoding is None:
        return fragments.floats("f16")  # Never run: there are no pages.
    if not isinstance(encoding.kernels, str):
        raise ConfigError(
            f"The cache type {encoding.codec} gives the Metal backend no source fragment. Use "
            "another type, or --backend cpu."
        )
    return encoding.kernels


class RecurrentStates:
    """The states and replay buffers that kernels/delta.metal describes."""

    def __init__(self, program: Program) -> None:
        layers, limits = program.recurrent_layers(), program.limits
        op = layers[0]
        if len(set(map(delta_sizes, layers))) > 1 or op.key_dim % 16 or op.value_dim % 16:
            raise ConfigError(
                "The Metal backend needs DeltaNet layers of one shape, with heads a multiple of 16 "
                f"wide; this model's are {op.key_dim} and {op.value_dim}. Use --backend cpu."
            )
        constants = zip(DELTA_SIZE_NAMES, delta_sizes(op), strict=True)
        self.library = Library("delta.metal", tuple(constants))
        self.layers, self.columns = len(layers), op.value_heads * op.value_dim
        channels, taps = op.convolution.shape
        self._shape = self.layers, limits.slots, self.columns * op.key_dim + (taps - 1) * channels
        self.buffer = Buffer(4 * int(np.prod(self._shape)))
        self.replay_floats = 4 * groups(2 * channels + 2 * op.value_heads, 4)  # For each row.

    @property
    def snapshot_bytes(self) -> int:
        return self.buffer.nbytes // self._shape[1]

    def states(self, layer: int) -> Part:
        return Part(self.buffer, layer * self.buffer.nbytes // self.layers)

    def slot(self, slot: int) -> Floats:
        return self.buffer.array(np.float32).reshape(self._shape)[:, slot]


@attrs.frozen(eq=False)
class SavedSlot:
    length: int
    window: NDArray[np.uint16] | None
    recurrent: Floats | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.window, self.recurrent) if part is not None)
