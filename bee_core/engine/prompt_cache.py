"""Handing out slots and pages, starting each sequence from the most that can be reused.

That is an idle slot whose sequence the prompt continues, or a checkpoint: a copy of a sequence's
rolling state, which shares its sealed pages.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs
import numpy as np

from ..contracts.arrays import Ints
from ..contracts.prompt_store import Keys, State
from .drafting import Drafting
from .prompt import Prompt, shared_length
from .target import Slot, Target

WORTH_A_CHECKPOINT = 64  # Tokens that an optional checkpoint must save.
_NOTHING: Keys = np.empty(0, np.int64)


@attrs.frozen(eq=False)
class Checkpoint:
    keys: Keys
    pages: list[int]
    state: State


class PromptCache:
    """At most `capacity` checkpoints. The least recently used go first, each slot's latest last."""

    def __init__(self, target: Target, drafting: Drafting, capacity: int) -> None:
        self.checkpoints: list[Checkpoint] = []  # Least recently used first.
        self._target = target
        self._drafting = drafting
        self._capacity = capacity
        self._latest: dict[int, Checkpoint] = {}
        self._loans: list[list[int]] = []  # Pages that are being filled from a store.
        # An idle slot keeps its last sequence, which the next turn often continues. Oldest first.
        self._idle: dict[Slot, Keys] = dict.fromkeys(target.slots, _NOTHING)

    @property
    def room(self) -> int:
        """Checkpoints that one prompt can leave without displacing another slot's latest."""
        return max(0, self._capacity - len(self._target.slots) + 1)

    def longest_shared(self, keys: Keys) -> int:
        known = [*self._idle.values(), *(each.keys for each in self.checkpoints)]
        return max((shared_length(keys, each) for each in known), default=0)

    def reusable(self, keys: Keys) -> int:
        """The tokens of a prompt that would need no prefill."""
        source = self._best(keys)
        return (
            len(source.keys) if isinstance(source, Checkpoint) else source.length if source else 0
        )

    def fits(
        self, keys: Keys, reuse: bool, without: Collection[Slot] = (), pinned: Slot | None = None
    ) -> bool:
        """Whether the pool would do, were all that is cached dropped, and the slots `without`."""
        slots, source = self._target.slots, self._best(keys, pinned) if reuse else None
        running = (slot for slot in slots if slot not in self._idle and slot not in without)
        held = {page for slot in running for page in slot.pages.ids.tolist()}
        own: list[int] = []
        if source:
            own = source.pages if isinstance(source, Checkpoint) else source.pages.ids.tolist()
        fresh = max(0, slots[0].pages.needed(len(keys) - 1) - len(own))
        return len(held.union(own)) + fresh <= self._target.pool.capacity

    def acquire(self, prompt: Prompt, reuse: bool, pinned: Slot | None = None) -> Slot | None:
        """An idle slot with pages for the prompt, or None while running sequences hold them."""
        if not self.fits(prompt.keys, reuse, pinned=pinned):
            return None
        source = self._best(prompt.keys, pinned) if reuse else None
        slot = source if isinstance(source, Slot) else pinned or self._least_missed(prompt.keys)
        del self._idle[slot]
        try:
            if isinstance(source, Checkpoint):
                self._restore(slot, source, prompt.tokens)
                self._use(slot, source)
            elif source is None:
                slot.clear()
        except BaseException:
            self.release(slot, None)
            raise
        self.reserve(slot, len(prompt) - 1)
        return slot

    def release(self, slot: Slot, keys: Keys | None) -> None:
        """Make a slot idle. With `keys`, its sequence stays for a later prompt to continue."""
        if keys is None:
            slot.clear()
        self._idle[slot] = _NOTHING if keys is None else keys[: slot.length]

    def reserve(self, slot: Slot, index: int, depth: int = 0) -> bool:
        """Take the pages for a pass, giving up whatever is merely cached if need be."""
        if enough := self._free_up(slot.pages.missing(index, depth)):
            slot.pages.reserve(index, depth)
        return enough

    def save(self, slot: Slot, keys: Keys) -> Checkpoint:
        """Take a checkpoint of a slot, whose sequence is the beginning of `keys`."""
        keys = keys[: slot.length]
        as_long = (each for each in self.checkpoints if len(each.keys) == len(keys))
        checkpoint = next((each for each in as_long if _begins_with(keys, each.keys)), None)
        if checkpoint is None:
            self._latest.pop(slot.number, None)
            self._make_room()  # Before the copy, so the plan holds at the peak.
            checkpoint = self._copy(slot, keys)
            self.add(checkpoint)
        self._use(slot, checkpoint)
        return checkpoint

    def add(self, checkpoint: Checkpoint) -> None:
        self._target.pool.share(checkpoint.pages)
        self._make_room()
        self.checkpoints.append(checkpoint)

    def borrow(self, length: int) -> list[int]:
        """Pages for a checkpoint that `fits`. A request that needs them may take them back."""
        count = self._target.settled_pages(length)
        self._free_up(count)
        self._loans.append([self._target.pool.take() for _ in range(count)])
        return self._loans[-1]

    def has_lent(self, pages: list[int]) -> bool:
        return any(loan is pages for loan in self._loans)

    def give_back(self, pages: list[int]) -> None:
        if self.has_lent(pages):
            self._loans = [loan for loan in self._loans if loan is not pages]
            self._target.pool.release(pages)

    def copy_of(self, slot: Slot) -> list[Checkpoint]:
        """An idle slot's last checkpoint and its end, if it has them. They hold no pages."""
        if not len(keys := self._idle[slot]):
            return []
        earlier = [each for each in self.checkpoints if continues(keys, each.keys)]
        return [*sorted(earlier, key=lambda each: len(each.keys))[-1:], self._copy(slot, keys)]

    def fill(self, slot: Slot, checkpoints: Sequence[Checkpoint]) -> None:
        """Give an idle slot what `copy_of` gave."""
        self.release(slot, None)
        for earlier in checkpoints[:-1] if self.room else ():
            self.add(earlier)
        if checkpoints:
            keys = checkpoints[-1].keys
            self._restore(slot, checkpoints[-1], np.maximum(keys, -1).astype(np.int32))
            self.release(slot, keys)

    def erase(self, slot: Slot) -> int:
        """Forget an idle slot's sequence and its checkpoints. Returns its length."""
        keys = self._idle[slot]
        for checkpoint in self.checkpoints.copy():
            if shared_length(keys, checkpoint.keys) == len(checkpoint.keys):
                self._drop(checkpoint)
        self.release(slot, None)
        return len(keys)

    def _free_up(self, pages: int) -> bool:
        while pages > self._target.pool.free:
            stale = next((idle for idle in self._idle if len(idle.pages.ids)), None)
            if stale is not None:
                self.release(stale, None)
            elif self.checkpoints:
                self._evict()
            elif self._loans:
                self.give_back(self._loans[0])
            else:
                return False
        return True

    def _make_room(self) -> None:
        while len(self.checkpoints) >= self._capacity:
            self._evict()

    def _copy(self, slot: Slot, keys: Keys) -> Checkpoint:
        target = self._target.runner.save(slot.number, slot.length)
        state = [target, *self._drafting.save(slot.number)]
        return Checkpoint(keys.copy(), slot.pages.settled(slot.length), state)

    def _best(self, keys: Keys, pinned: Slot | None = None) -> Slot | Checkpoint | None:
        """The longest sequence from which `keys` goes on, with at least one token to run."""
        known: dict[Slot | Checkpoint, Keys] = {each: each.keys for each in self.checkpoints}
        idle = (slot for slot in self._idle if pinned in (None, slot))
        known.update((slot, self._idle[slot]) for slot in idle if len(self._idle[slot]))
        usable = (source for source, held in known.items() if continues(keys, held))
        return max(usable, key=lambda source: len(known[source]), default=None)

    def _least_missed(self, keys: Keys) -> Slot:
        """An earlier turn of this very conversation, or an empty slot, or the longest idle."""

        def superseded(slot: Slot) -> bool:
            return 2 * shared_length(keys, self._idle[slot]) > slot.length

        return min(self._idle, key=lambda slot: (not superseded(slot), slot.length > 0))

    def _restore(self, slot: Slot, checkpoint: Checkpoint, tokens: Ints) -> None:
        slot.pages.reset(checkpoint.pages)
        slot.length = len(checkpoint.keys)
        target, *strategies = checkpoint.state
        assert target is not None
        self._target.runner.restore(slot.number, target)
        self._drafting.restore(slot.number, tokens[: slot.length], strategies)

    def _evict(self) -> None:
        spare = (each for each in self.checkpoints if each not in self._latest.values())
        self._drop(next(spare, self.checkpoints[0]))

    def _drop(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.remove(checkpoint)
        self._latest = {n: each for n, each in self._latest.items() if each is not checkpoint}
        self._target.pool.release(checkpoint.pages)

    def _use(self, slot: Slot, checkpoint: Checkpoint) -> None:
        self.checkpoints.remove(checkpoint)
        self.checkpoints.append(checkpoint)
        self._latest[slot.number] = checkpoint


def continues(keys: Keys, prefix: Keys) -> bool:
    return len(prefix) < len(keys) and _begins_with(keys, prefix)


def _begins_with(keys: Keys, prefix: Keys) -> bool:
    # A prompt is held against every checkpoint, and their last keys rule out nearly all.
    if len(prefix) and keys[len(prefix) - 1] != prefix[-1]:
        return False
    return np.array_equal(keys[: len(prefix)], prefix)


def checkpoint_places(
    prompt: Ints, start: int, shared: int, end_tokens: frozenset[int], every: int
) -> list[int]:
    """Where a prompt that is run from `start` should leave checkpoints, ascending.

    A window or a recurrent state cannot be rewound, so these are the places where a later prompt
    is likely to part from this one. `shared` is where this one parted from earlier ones.
    """
    # A message ends at an end token. The next turn keeps everything up to the last of them,
    # however the template then rewrites the reply.
    ends = [int(i) + 1 for i in np.flatnonzero(np.isin(prompt[:-1], list(end_tokens)))]
    last = ends[-1] if ends else len(prompt) - 1
    # The end of the system prompt, and the start of the last message, which may be edited.
    optional = {*ends[:1], *ends[-2:-1], shared}
    if every > 0:
        optional.update(range(every, last, every))
    places = [start]
    for place in sorted(optional):
        if places[-1] + WORTH_A_CHECKPOINT <= place < last:
            places.append(place)
    # Another question about the same picture should not read its rows again.
    pictured = [int(i) + 1 for i in np.flatnonzero(prompt[:-1] < 0)[-1:]]
    places = sorted({*places, *(place for place in pictured if start < place < last)})
    # Text that goes on long after its last message is no chat: its own end is the better place.
    final = [last] if len(prompt) - last <= WORTH_A_CHECKPOINT else [last, len(prompt) - 1]
    return places[1:] + [place for place in final if place > start]
