"""Drafting from part of the head, which would otherwise be most of what a draft reads.

Tokenizers number their tokens roughly by frequency, so the device multiplies by the head's first
rows. The conversation's other tokens are few as a rule, and the host scores those.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.batch import Top
from bee_core.contracts.weights import Weight

MOST_ON_HOST = 256  # Beyond so many, the whole head on the device is the cheaper.


class HostLists:
    """Every sequence's short list."""

    def __init__(self, head: Weight, size: int) -> None:
        self._head, self._size = head, size
        self._lists: dict[int, ShortList] = {}

    def begin(self, slot: int) -> None:
        self._lists[slot] = ShortList(self._head, self._size)

    def add(self, slot: int, tokens: Ints) -> None:
        self._lists[slot].add(tokens)

    def covers(self, slots: Sequence[int]) -> bool:
        return not any(self._lists[slot].overflows for slot in slots)

    def merged(self, slot: int, top: Top, normed: Floats) -> Top:
        return self._lists[slot].merged(top, normed)


class ShortList:
    """One sequence's tokens beyond the first `size`, with their rows of the head."""

    def __init__(self, head: Weight, size: int) -> None:
        self._head, self._size = head, size
        self._ids: list[int] = []
        self._rows = np.zeros((0, head.columns), np.float32)

    @property
    def overflows(self) -> bool:
        return len(self._ids) > MOST_ON_HOST

    def add(self, tokens: Ints) -> None:
        if not self.overflows:
            rare = tokens[(tokens >= self._size) & (tokens < self._head.rows)]
            self._ids = list(dict.fromkeys([*self._ids, *rare.tolist()]))

    def merged(self, top: Top, normed: Floats) -> Top:
        """One row's candidates from the device, with these tokens' among them."""
        if not self._ids:
            return top
        if new := self._ids[len(self._rows) :]:
            self._rows = np.vstack([self._rows, self._head.take_rows(new).floats()])
        scores = np.einsum("tw,w->t", self._rows, normed)  # Not BLAS, whose threads would spin.
        ids, values = np.append(top.ids[0], self._ids), np.append(top.values[0], scores)
        best = np.argsort(-values, kind="stable")[: top.ids.shape[1]]
        total = top.log_total
        if total is not None:
            total = np.logaddexp(total, np.logaddexp.reduce(scores))
        return Top(ids[None, best].astype(np.int32), values[None, best], total)
