"""What a program keeps between passes, in counts and ids. The order of the bytes is a backend's."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from ..contracts.arrays import Floats, Ints
from ..contracts.batch import Batch, Segment
from ..contracts.codec import PAGE_TOKENS
from ..contracts.errors import ConfigError
from ..contracts.ops import Attention, DeltaRule, StoreKeys
from ..contracts.program import CacheGroup, Encoding, Limits, PagedCache, Program

_NO_PAGES: Ints = np.zeros(0, np.int32)


def ring_pages(sliding: int, limits: Limits) -> int:
    """From the oldest page that a pass's first row sees to the last that the pass can seal."""
    return (sliding + max(limits.prefill_rows, limits.draft_rows) - 2) // PAGE_TOKENS + 1


class Seal(NamedTuple):
    """A page to encode, in some of a group's layers."""

    slot: int
    page: int  # Its number in the sequence.
    id: int
    layers: range  # Counted within the group.
    early: bool  # Its tokens were all committed before this pass.


@attrs.frozen(eq=False, kw_only=True)
class GroupLayout:
    """Cache layers that one compiled kernel serves. Without codecs, they keep only a window."""

    layers: tuple[int, ...]  # The program's numbers, ascending.
    kv_heads: int
    head_dim: int
    queries_per_head: int  # The most query heads that read one KV head.
    shared: bool  # Some layer is read by a later op than the one that stores it.
    reach: int  # The most committed tokens that a later pass reads or seals from the window.
    program_layers: int  # Of all groups: the count behind `Segment.seal`.
    keys: Encoding | None = None
    values: Encoding | None = None
    key_scales: Floats | None = None
    pages: int = 0  # The ids that it has memory for.
    sliding: int | None = None
    ring: int = 0  # If it slides: the pages of each slot.

    @property
    def page_bytes(self) -> int:
        """Behind one id, in all its layers."""
        head_bytes = sum(side.format.nbytes for side in (self.keys, self.values) if side)
        return len(self.layers) * self.kv_heads * head_bytes

    def page_ids(self, segment: Segment) -> Ints:
        """The id of each of a sequence's pages. Those behind a sliding window repeat later ones."""
        if segment.pages is None:
            return _NO_PAGES
        return (
            self._ring_ids(segment.slot, range(len(segment.pages))) if self.ring else segment.pages
        )

    def seals(self, segments: Sequence[Segment]) -> Iterator[Seal]:
        """This group's part of each segment's `seal`."""
        for segment in segments:
            if not segment.seal:
                continue
            ids, count = self.page_ids(segment), self.program_layers
            for page in range(segment.seal.start // count, -(-segment.seal.stop // count)):
                bounds = (segment.seal.start - page * count, segment.seal.stop - page * count)
                if layers := range(*(bisect.bisect_left(self.layers, at) for at in bounds)):
                    early = (page + 1) * PAGE_TOKENS <= segment.start
                    yield Seal(segment.slot, page, int(ids[page]), layers, early)

    def snapshot_tokens(self, length: int) -> range:
        """The window's tokens that a snapshot must hold, beside the first SINK_TOKENS."""
        return range(max(0, length - self.reach), length)

    def snapshot_pages(self, slot: int, length: int) -> Ints:
        """The ids of the pages that a snapshot must hold: none unless the group slides."""
        if not self.sliding:
            return _NO_PAGES
        first = max(0, length - self.sliding + 1) // PAGE_TOKENS
        return self._ring_ids(slot, range(first, length // PAGE_TOKENS))

    @property
    def snapshot_page_bytes(self) -> int:
        """The most that those pages take."""
        return -(-(self.sliding - 1) // PAGE_TOKENS) * self.page_bytes if self.sliding else 0

    def _ring_ids(self, slot: int, pages: range) -> Ints:
        return slot * self.ring + np.arange(pages.start, pages.stop, dtype=np.int32) % self.ring


@attrs.frozen
class RecurrentLayout:
    """A DeltaNet layer's sizes."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, op: DeltaRule) -> RecurrentLayout:
        return cls(op.key_heads, op.value_heads, op.key_dim, op.value_dim, op.convolution.columns)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        """For one slot: each head's matrix, and the convolution's history."""
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels

    def defines(self) -> tuple[tuple[str, int], ...]:
        """The sizes as constants for a kernel's source."""
        return tuple((name.upper(), size) for name, size in attrs.asdict(self).items())


@attrs.frozen(eq=False)
class SlotSnapshot:
    """A slot's rolling state as plain arrays, whose order and layout are the backend's."""

    length: int
    arrays: Sequence[NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class CacheLayout:
    def __init__(self, program: Program) -> None:
        self._limits = program.limits
        self._pool = program.cache.pages if isinstance(program.cache, PagedCache) else 0
        self.groups = _groups(program)
        self.recurrent = [RecurrentLayout.of(op) for op in program.recurrent_layers()]
        self._places = {
            layer: (group, index)
            for group in self.groups
            for index, layer in enumerate(group.layers)
        }

    def locate(self, layer: int) -> tuple[GroupLayout, int]:
        """A cache layer's group, and its number there."""
        return self._places[layer]

    def check(self, batch: Batch) -> None:
        """Raise ValueError for a batch that would take kernels beyond their buffers."""
        limits, prefill = self._limits, batch.role == "prefill"
        most_rows = limits.prefill_rows if prefill else limits.draft_rows
        fits = len(batch.segments) <= (1 if prefill else limits.slots)
        fits &= sum(segment.count for segment in batch.segments) <= limits.rows
        fits &= all(
            segment.count <= (limits.prefill_rows if segment.prompt else most_rows)
            and 0 <= segment.slot < limits.slots
            for segment in batch.segments
        )
        pages = [
            each.pages for each in batch.segments if each.pages is not None and each.pages.size
        ]
        fits &= not pages or bool(np.concatenate(pages).max() < self._pool)
        if not fits:
            raise ValueError(f"the batch exceeds the program's {limits}")


def _groups(program: Program) -> list[GroupLayout]:
    uses: dict[int, list[StoreKeys]] = defaultdict(list)
    for op in program.ops():
        if isinstance(op, StoreKeys):
            uses[op.layer].append(op)
    cache, limits = program.cache, program.limits
    reach = cache.tail + PAGE_TOKENS if isinstance(cache, PagedCache) else cache.tokens

    def window_only(layers: Sequence[int]) -> GroupLayout:
        ops = [op for layer in layers for op in uses[layer]]
        shapes = {(op.kv_heads, op.head_dim) for op in ops}
        if len(shapes) > 1:
            raise ConfigError(
                f"Layers of one cache group differ in their KV heads: {sorted(shapes)}. "
                "Give each shape a group of its own."
            )
        attending = [op for op in ops if isinstance(op, Attention)]
        return GroupLayout(
            layers=tuple(layers),
            kv_heads=ops[0].kv_heads,
            head_dim=ops[0].head_dim,
            queries_per_head=max((op.heads // op.kv_heads for op in attending), default=1),
            shared=not all(op.store for op in attending),
            reach=min(reach, limits.context),
            program_layers=len(uses),
        )

    def paged(group: CacheGroup, pool: int) -> GroupLayout:
        ring = ring_pages(group.sliding, limits) if group.sliding else 0
        fields = attrs.asdict(group, recurse=False)
        pages = limits.slots * ring or pool
        return attrs.evolve(window_only(group.layers), **fields, ring=ring, pages=pages)

    if isinstance(cache, PagedCache):
        return [paged(group, cache.pages) for group in program.cache_groups()]
    by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
    for op in program.cache_layers():
        by_shape[op.kv_heads, op.head_dim].append(op.layer)
    return [window_only(layers) for layers in by_shape.values()]
