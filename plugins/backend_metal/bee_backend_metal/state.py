"""What a runner keeps between passes. Memory is shared, so NumPy moves and copies it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bee_core.contracts.arrays import Bytes, Floats
from bee_core.contracts.codec import SINK_TOKENS
from bee_core.contracts.errors import ConfigError
from bee_core.contracts.program import Limits
from bee_core.planning import GroupLayout, RecurrentLayout

from . import fragments
from .gpu import Buffer, Part, groups
from .sources import Library

# Beyond these, attention's tiles overflow threadgroup memory.
HEAD_SIZES = (*range(8, 257, 8), 384, 512)
Held = tuple[NDArray[Any], Any]  # An array, and the index of a snapshot's part of it.


class GroupCache:
    """The memory that kernels/cache.h describes, for each layer of a group."""

    def __init__(self, layout: GroupLayout, limits: Limits) -> None:
        if layout.head_dim not in HEAD_SIZES:
            raise ConfigError(
                "The Metal backend needs a head size of 384, 512 or a multiple of 8 up to 256; "
                f"this model's is {layout.head_dim}. Use --backend cpu."
            )
        self.layout, layers = layout, len(layout.layers)
        self._ring = layout.reach + max(limits.prefill_rows, limits.draft_rows)
        places = SINK_TOKENS + self._ring
        self._shape = layers, limits.slots, 2 * layout.kv_heads, places, layout.head_dim
        self._window = Buffer(2 * math.prod(self._shape))
        self.pages = [Buffer(layout.pages * layout.page_bytes // layers) for _ in range(layers)]
        self.buffers = [self._window, *self.pages]
        kept = layers * 4 * layout.kv_heads * (SINK_TOKENS + layout.reach) * layout.head_dim
        self.snapshot_bytes = kept + layout.snapshot_page_bytes
        self._fragments = fragments.of_codecs(layout.keys, layout.values)
        self.arguments: dict[str, int | float] = {
            "kv_heads": layout.kv_heads,
            "places": places,
            "key_bytes": layout.keys.format.nbytes if layout.keys else 0,
            "value_bytes": layout.values.format.nbytes if layout.values else 0,
        }

    def window(self, layer: int) -> Part:
        return Part(self._window, layer * self._window.nbytes // len(self.pages))

    def library(self, file: str, *, reads_pages: bool = False, **constants: int) -> Library:
        named = (("HEAD_DIM", self.layout.head_dim), *constants.items())
        return Library(file, named, fragments=self._fragments if reads_pages else ())

    def keep(self, slot: int, start: int, path: Sequence[int]) -> None:
        """Move a tree's accepted rows to where a chain's would be."""
        if path[-1] != len(path) - 1:
            window = self._slot(slot)
            sources = self._places(start + np.array(path))
            window[:, :, self._places(start + np.arange(len(path)))] = window[:, :, sources]

    def held(self, slot: int, length: int) -> Iterator[Held]:
        first = max(SINK_TOKENS, self.layout.snapshot_tokens(length).start)
        yield self._slot(slot), np.s_[:, :, self._places(np.r_[:SINK_TOKENS, first:length])]
        ids = self.layout.snapshot_pages(slot, length)
        for pages in self.pages_by_id() if len(ids) else ():
            yield pages, ids

    def pages_by_id(self) -> list[Bytes]:
        """For each layer, [ids, bytes]."""
        return [pages.array(np.uint8).reshape(self.layout.pages, -1) for pages in self.pages]

    def _slot(self, slot: int) -> NDArray[np.uint16]:
        return self._window.array(np.uint16).reshape(self._shape)[:, slot]

    def _places(self, tokens: NDArray[Any]) -> NDArray[Any]:
        in_ring = SINK_TOKENS + (tokens - SINK_TOKENS) % self._ring
        return np.where(tokens < SINK_TOKENS, tokens, in_ring)


class RecurrentStates:
    """The states that kernels/delta.metal describes."""

    def __init__(self, layers: Sequence[RecurrentLayout], limits: Limits) -> None:
        sizes = layers[0]
        if len(set(layers)) > 1 or sizes.key_dim % 16 or sizes.value_dim % 16:
            raise ConfigError(
                "The Metal backend needs DeltaNet layers of one shape, with heads a multiple of 16 "
                f"wide; this model's are {sizes.key_dim} and {sizes.value_dim}. Use --backend cpu."
            )
        self.library = Library("delta.metal", sizes.defines())
        self.layers, self.columns = len(layers), sizes.value_heads * sizes.value_dim
        self.replay_floats = 4 * groups(2 * sizes.channels + 2 * sizes.value_heads, 4)  # A row's.
        self._shape = self.layers, limits.slots, sizes.state_floats
        self.snapshot_bytes = 4 * self.layers * sizes.state_floats
        self.buffers = [Buffer(limits.slots * self.snapshot_bytes)]

    def states(self, layer: int) -> Part:
        return Part(self.buffers[0], layer * self.buffers[0].nbytes // self.layers)

    def slot(self, slot: int) -> Floats:
        return self.buffers[0].array(np.float32).reshape(self._shape)[:, slot]

    def held(self, slot: int, length: int) -> Iterator[Held]:
        yield self.slot(slot), np.arange(self.layers)
