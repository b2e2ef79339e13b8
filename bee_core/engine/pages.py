"""Page ids: who holds each, and when each is encoded. The bytes belong to the backend."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

import numpy as np

from ..contracts.arrays import Ints
from ..contracts.codec import PAGE_TOKENS
from ..contracts.program import PagedCache, Program


class PagePool:
    """Reference counts. The lowest free id goes first, so untouched memory stays untouched."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self._free = list(range(pages))
        self._holders = [0] * pages

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)


class PageTable:
    """One sequence's pages, and how far their encoding has come."""

    def __init__(self, program: Program, pool: PagePool) -> None:
        assert isinstance(program.cache, PagedCache)
        self._cache = program.cache
        self._layers = len(program.cache_layers())
        self._tail = program.cache.tail
        self._wait = min(self._tail, PAGE_TOKENS)  # Between a page's last token and its first read.
        self._pool = pool
        # The last page of a full context is never read, so it is never encoded.
        self._most = self._cache.paged(program.limits.context - 1)
        self._ids = np.zeros(self._most, np.int32)
        self._count = 0
        self._sealed = 0  # In units of one layer of one page; see Segment.seal.

    @property
    def ids(self) -> Ints:
        return self._ids[: self._count]

    def max_depth(self, start: int) -> int:
        """The deepest draft below index `start` that needs no page with uncommitted tokens."""
        return (start // PAGE_TOKENS + 1) * PAGE_TOKENS + self._tail - 1 - start

    def needed(self, index: int, depth: int = 0) -> int:
        """Pages that it takes to run the row at `index`, and drafts that deep below it."""
        return -(-self._due(index, depth) // max(self._layers, 1))

    def missing(self, index: int, depth: int = 0) -> int:
        if index + depth + self._wait - self._tail < (self._count + 1) * PAGE_TOKENS:
            return 0  # At nearly every step.
        return max(0, self.needed(index, depth) - self._count)

    def reserve(self, index: int, depth: int = 0) -> None:
        for _ in range(self.missing(index, depth)):
            self._ids[self._count] = self._pool.take()
            self._count += 1

    def seal(self, index: int, depth: int = 0) -> range:
        """Reserve pages as above, and hand out the encoding that falls due."""
        start, due = self._sealed, self._due(index, depth)
        if due > start:
            self.reserve(index, depth)
            self._sealed = due
        return range(start, self._sealed)

    def settled(self, length: int) -> list[int]:
        """The pages that a copy of this sequence, at its present `length`, can share."""
        return [int(page) for page in self.ids[: self.settled_count(length)]]

    def settled_count(self, length: int) -> int:
        return self._cache.paged(length - 1) if self._layers else 0

    def reset(self, shared: list[int] | None = None) -> None:
        """Let go of every page, and begin again from sealed pages that another holds."""
        shared = shared or []
        self._pool.share(shared)
        self._pool.release(self.ids.tolist())
        self._count = len(shared)
        self._ids[: self._count] = shared
        self._sealed = self._count * self._layers

    def _due(self, index: int, depth: int) -> int:
        # A full page waits a tail before its first read. Encoding it layer by layer over that
        # wait keeps a slow encoder from stalling any one token.
        layers, tail, wait = self._layers, self._tail, self._wait
        pages = (index - tail) // PAGE_TOKENS if index > tail else 0  # As PagedCache.paged.
        waited = index + wait - tail - (pages + 1) * PAGE_TOKENS
        due = pages * layers + (layers * waited // wait if waited > 0 else 0)
        if depth:
            due = max(due, self._cache.paged(index + depth) * layers)
        return min(due, self._most * layers)
