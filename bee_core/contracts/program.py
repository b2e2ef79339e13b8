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


@attrs.frozen(eq=False)
class PagedCache:
    """Sealed pages from one pool, plus an exact float16 window for each slot.

    A page id stands for PAGE_TOKENS tokens of every cache layer and KV head. A query at cache
    index q reads key k from the window if k < SINK_TOKENS or k >= PAGE_TOKENS * paged(q), and
    from its page otherwise: in prefill too, so batching never changes what a row sees.
    """

    keys: Encoding
    values: Encoding
    pages: int
    tail: int = 128
    # [cache layers, kv_heads, head_dim]: keys are multiplied by these, and queries divided.
    key_scales: Floats | None = None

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
    """Graphs that share one cache. All its attention layers have the same KV head shape."""

    graphs: Mapping[str, Graph]
    cache: PagedCache | RecentCache
    limits: Limits

    def ops(self) -> list[Op]:
        return [op for graph in self.graphs.values() for op in graph.ops]

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops() for weight in op.weights()))

    def cache_layers(self) -> list[StoreKeys]:
        """One op for each cache layer, by layer number."""
        layers = {op.layer: op for op in self.ops() if isinstance(op, StoreKeys)}
        return [layers[number] for number in range(len(layers))]

    def recurrent_layers(self) -> list[DeltaRule]:
        layers = {op.layer: op for op in self.ops() if isinstance(op, DeltaRule)}
        return [layers[number] for number in range(len(layers))]

    def page_bytes(self) -> int:
        """The bytes behind one page id."""
        if isinstance(self.cache, RecentCache):
            return 0
        head_bytes = self.cache.keys.format.nbytes + self.cache.values.format.nbytes
        return head_bytes * sum(layer.kv_heads for layer in self.cache_layers())
