"""Handing out slots and pages, starting each sequence from the most that can be reused."""

from __future__ import annotations

import numpy as np

from ..contracts.arrays import Ints
from .prompt import Keys, shared_length
from .prompt_cache import PromptCache, continues
from .target import Slot, Target

_NOTHING: Keys = np.empty(0, np.int64)


class Slots:
    def __init__(self, target: Target, checkpoints: PromptCache) -> None:
        self.checkpoints = checkpoints
        self._pool = target.pool
        self._all = target.slots
        # An idle slot keeps its last sequence, which the next turn often continues. Oldest first.
        self._idle: dict[Slot, Keys] = dict.fromkeys(target.slots, _NOTHING)

    def longest_shared(self, keys: Keys) -> int:
        in_slots = (shared_length(keys, held) for held in self._idle.values())
        return max(self.checkpoints.longest_shared(keys), *in_slots, 0)

    def acquire(self, keys: Keys, tokens: Ints, reuse: bool) -> Slot | None:
        """An idle slot with pages for all of `keys`, or None while running sequences hold them."""
        checkpoint = self.checkpoints.best(keys) if reuse else None
        saved = len(checkpoint.keys) if checkpoint else 0
        usable = [s for s, held in self._idle.items() if s.length > saved and continues(keys, held)]
        if reuse and usable:
            slot, checkpoint = max(usable, key=lambda slot: slot.length), None
            start = slot.length
        else:
            slot, start = self._least_missed(keys), saved
        if not self._fits(slot, len(keys), checkpoint.pages if checkpoint else None, start):
            return None
        del self._idle[slot]
        try:
            if checkpoint:
                self.checkpoints.restore(slot, checkpoint, tokens)
            elif not start:
                slot.clear()
        except BaseException:
            self.release(slot, None)
            raise
        self.reserve(slot, len(keys) - 1)
        return slot

    def release(self, slot: Slot, keys: Keys | None) -> None:
        """Make a slot idle. With `keys`, its sequence stays for a later prompt to continue."""
        if keys is None:
            slot.clear()
        self._idle[slot] = _NOTHING if keys is None else keys[: slot.length]

    def reserve(self, slot: Slot, index: int, depth: int = 0) -> bool:
        """Take the pages for a pass, giving up whatever is merely cached if need be."""
        while slot.pages.missing(index, depth) > self._pool.free:
            stale = next((idle for idle in self._idle if len(idle.pages.ids)), None)
            if stale is not None:
                self.release(stale, None)
            elif not self.checkpoints.evict():
                return False
        slot.pages.reserve(index, depth)
        return True

    def _least_missed(self, keys: Keys) -> Slot:
        """An earlier turn of this very conversation, or an empty slot, or the longest idle."""

        def superseded(slot: Slot) -> bool:
            return 2 * shared_length(keys, self._idle[slot]) > slot.length

        return min(self._idle, key=lambda slot: (not superseded(slot), slot.length > 0))

    def _fits(self, slot: Slot, size: int, shared: list[int] | None, start: int) -> bool:
        """Whether the pool would do, were everything dropped that no running sequence holds."""
        held = {page for s in self._all if s not in self._idle for page in s.pages.ids.tolist()}
        own = shared if shared is not None else slot.pages.ids.tolist() if start else []
        fresh = max(0, slot.pages.needed(size - 1) - len(own))
        return len(held.union(own)) + fresh <= self._pool.capacity
