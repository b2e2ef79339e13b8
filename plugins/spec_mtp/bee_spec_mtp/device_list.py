"""The short list of a backend that drafts a whole chain itself, and so needs all of it at hand.

The list is the head's first rows, and then places that hold the conversations' other tokens. The
embedding table has the same rows, so that a draft's column is also its next input.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from bee_core.contracts.arrays import Bytes, Floats, Ints
from bee_core.contracts.backend import WeightReloading
from bee_core.contracts.batch import Top
from bee_core.contracts.weights import Weight

PLACES = 4096


@attrs.frozen(eq=False)
class _ListedRows:
    """A Storage of the rows of the tokens that are listed now."""

    source: Weight
    tokens: Ints
    mapped: bool = attrs.field(default=False, init=False)

    def view(self, offset: int, nbytes: int) -> Bytes:
        rows = self.source.bytes()
        first, skipped = divmod(offset, rows.shape[1])
        count = -(-(skipped + nbytes) // rows.shape[1])
        return rows[self.tokens[first : first + count]].ravel()[skipped : skipped + nbytes]

    def evict(self, offset: int, nbytes: int) -> None:
        """The target still reads the source."""


class Listing:
    """Which token each row of the device's head and table stands for."""

    def __init__(self, head: Weight, table: Weight, size: int) -> None:
        self.size, self.vocabulary_size = size, head.rows
        self.tokens = np.arange(min(size + PLACES, head.rows), dtype=np.int32)
        whole = len(self.tokens) == head.rows
        self.head, self.table = head if whole else self._listed(head), self._listed(table)

    def _listed(self, weight: Weight) -> Weight:
        rows = weight.slice_rows(0, len(self.tokens))
        return attrs.evolve(rows, storage=_ListedRows(weight, self.tokens), offset=0)


class DeviceList:
    """All sequences share it, so a draft may be another conversation's token. That does no harm."""

    def __init__(self, listing: Listing, runner: WeightReloading) -> None:
        self._listing, self._runner = listing, runner
        self.tokens = listing.tokens  # By column of the drafter's logits.
        self._rare: dict[int, set[int]] = {}  # By slot.
        self._placed = set(listing.tokens[listing.size :].tolist())
        self._missing: dict[int, set[int]] = {}  # By slot: those of `_rare` that are not placed.
        self._places = itertools.cycle(range(listing.size, len(listing.tokens)))

    def begin(self, slot: int) -> None:
        self._rare[slot], self._missing[slot] = set(), set()

    def add(self, slot: int, tokens: Ints) -> None:
        listing = self._listing
        rare = {t for t in tokens.tolist() if listing.size <= t < listing.vocabulary_size}
        self._rare[slot] |= rare
        self._missing[slot] |= rare - self._placed

    def covers(self, slots: Sequence[int]) -> bool:
        """Whether it holds all the tokens of these sequences, now that it has tried to."""
        if not any(self._missing[slot] for slot in slots):
            return True
        sets = [self._rare[slot] for slot in slots]
        needed = sets[0].union(*sets[1:]) if len(sets) > 1 else sets[0]
        if len(needed) > len(self._placed):
            return False
        missing = set().union(*(self._missing[slot] for slot in slots))
        rows = [self._place(token, needed) for token in sorted(missing)]
        changed = range(min(rows), max(rows) + 1)
        for weight in (self._listing.head, self._listing.table):
            self._runner.reload(weight, changed)
        return True

    def merged(self, slot: int, top: Top, normed: Floats) -> Top:
        return top._replace(ids=self.tokens[top.ids])

    def _place(self, token: int, needed: set[int]) -> int:
        row = next(row for row in self._places if self.tokens[row] not in needed)
        old, self.tokens[row] = int(self.tokens[row]), token
        self._placed ^= {old, token}
        for slot, missing in self._missing.items():
            missing.discard(token)
            if old in self._rare[slot]:
                missing.add(old)
        return row
