"""What a backend is asked to run: graphs, their cache, and the limits of a batch."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from .arrays import Floats
from .codec import PAGE_TOKENS, PageFormat
from .ops import DeltaRule, Graph, Op, StoreKeys
from .weights import Weight


@attrs.frozen(eq=False)
class Encoding:
    """A codec, resolved for one head size and one backend."""

    codec: str
    format: PageFormat
    kernels: object | None = None  # None: run the reference, where the backend can.


@attrs.frozen(eq=False, kw_only=True)
class CacheGroup:
    """Cache layers with one head shape, one pair of codecs and one reach.

    With `sliding`, no query looks further back than so many tokens. The group then takes nothing
    from the pool: each slot has a ring of pages, in which a new page replaces one that has fallen
    behind. Those pages are rolling state, and a snapshot holds them.
    """

    layers: tuple[int, ...]
    keys: Encoding
    values: Encoding
    sliding: int | None = None
    key_scales: Floats | None = None  # As in `PagedCache`, for these layers.


@attrs.frozen(eq=False)
class PagedCache:
    """Sealed pages from one pool, plus an exact float16 window for each slot.

    A page id stands for PAGE_TOKENS tokens of every cache layer and KV head. A query at cache
    index q reads key k from the window if k < SINK_TOKENS or k >= PAGE_TOKENS * paged(q), and
    from its page otherwise: in prefill too, so batching never changes what a row sees.

    `groups`, if there are any, take the place of `keys`, `values` and `key_scales`. Only a backend
    with `CACHE_GROUPS` is given them.
    """

    keys: Encoding
    values: Encoding
    pages: int
    tail: int = 128
    # [cache layers, kv_heads, head_dim]: keys are multiplied by these, and queries divided.
    key_scales: Floats | None = None
    groups: tuple[CacheGroup, ...] = attrs.field(default=(), kw_only=True)

    def paged(self, index: int) -> int:
        """How many pages the query at cache index `index` reads."""
        return max(0, (index - self.tail) // PAGE_TOKENS)


@attrs.frozen
class RecentCache:
    """Only the last `tokens` committed tokens, in float16: a drafter's context.

    Every row of a segment that starts at cache index n sees the committed keys from n - tokens
    on. With 0, rows see only their own segment, as in a vision tower.

    While a slot has never held more than `tokens`, and the program has no recurrent layer, a
    segment may start below the committed length. The tokens from its start on are forgotten.
    """

    tokens: int


@attrs.frozen
class Limits:
    slots: int  # Sequences that hold rolling state at once.
    context: int  # The highest cache index, plus one.
    prefill_rows: int  # Rows in a prefill batch.
    draft_rows: int  # Rows in one segment of a decode batch, which has up to `slots` segments.
    wanted_rows: int  # Rows that pass a Select op in one batch.

    @property
    def rows(self) -> int:
        return max(self.prefill_rows, self.slots * self.draft_rows)


@attrs.frozen(eq=False)
class Program:
    """Graphs that share one cache."""

    graphs: Mapping[str, Graph]
    cache: PagedCache | RecentCache
    limits: Limits

    def ops(self) -> list[Op]:
        return [op for graph in self.graphs.values() for op in graph.ops]

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops() for weight in op.weights()))

    def cache_layers(self) -> list[StoreKeys]:
        """The first op on each cache layer, by layer number."""
        layers = {op.layer: op for op in reversed(self.ops()) if isinstance(op, StoreKeys)}
        return [layers[number] for number in range(len(layers))]

    def recurrent_layers(self) -> list[DeltaRule]:
        layers = {op.layer: op for op in self.ops() if isinstance(op, DeltaRule)}
        return [layers[number] for number in range(len(layers))]

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Of a paged cache. One that names no groups is a single group."""
        cache, layers = self.cache, tuple(range(len(self.cache_layers())))
        if isinstance(cache, RecentCache) or not layers:
            return ()
        whole = CacheGroup(
            layers=layers, keys=cache.keys, values=cache.values, key_scales=cache.key_scales
        )
        return cache.groups or (whole,)

    def page_bytes(self) -> int:
        """The bytes behind one page id."""
        layers = self.cache_layers()
        return sum(
            layers[layer].kv_heads * (group.keys.format.nbytes + group.values.format.nbytes)
            for group in self.cache_groups()
            for layer in group.layers
            if not group.sliding
        )
