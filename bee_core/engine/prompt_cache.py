"""Checkpoints: a copy of a sequence's rolling state, which shares its sealed pages."""

from __future__ import annotations

import attrs
import numpy as np

from ..contracts.arrays import Ints
from ..contracts.backend import Snapshot
from .drafting import Drafting
from .prompt import Keys, shared_length
from .target import Slot, Target

WORTH_A_CHECKPOINT = 64  # Tokens that an optional checkpoint must save.


@attrs.frozen(eq=False)
class Checkpoint:
    keys: Keys
    pages: list[int]
    target: Snapshot
    strategies: list[Snapshot | None]


class PromptCache:
    """At most `capacity` checkpoints. The least recently used go first, each slot's latest last."""

    def __init__(self, target: Target, drafting: Drafting, capacity: int) -> None:
        self._target = target
        self._drafting = drafting
        self._capacity = capacity
        self._checkpoints: list[Checkpoint] = []  # Least recently used first.
        self._latest: dict[int, Checkpoint] = {}

    def __len__(self) -> int:
        return len(self._checkpoints)

    @property
    def room(self) -> int:
        """Checkpoints that one prompt can leave without displacing another slot's latest."""
        return max(0, self._capacity - len(self._target.slots) + 1)

    def best(self, keys: Keys) -> Checkpoint | None:
        """The longest checkpoint from which `keys` goes on, with at least one token to run."""
        usable = (each for each in self._checkpoints if continues(keys, each.keys))
        return max(usable, key=lambda each: len(each.keys), default=None)

    def longest_shared(self, keys: Keys) -> int:
        return max((shared_length(keys, each.keys) for each in self._checkpoints), default=0)

    def save(self, slot: Slot, keys: Keys) -> None:
        keys = keys[: slot.length]
        known = (each for each in self._checkpoints if np.array_equal(each.keys, keys))
        checkpoint = next(known, None)
        if checkpoint is None:
            self._latest.pop(slot.number, None)
            while len(self) >= self._capacity:  # Before the copy, so the plan holds at the peak.
                self.evict()
            state = self._target.runner.save(slot.number, slot.length)
            pages = slot.pages.settled(slot.length)
            checkpoint = Checkpoint(keys.copy(), pages, state, self._drafting.save(slot.number))
            self._target.pool.share(pages)
        self._use(slot, checkpoint)

    def restore(self, slot: Slot, checkpoint: Checkpoint, tokens: Ints) -> None:
        slot.pages.reset(checkpoint.pages)
        slot.length = len(checkpoint.keys)
        self._target.runner.restore(slot.number, checkpoint.target)
        self._drafting.restore(slot.number, tokens[: slot.length], checkpoint.strategies)
        self._use(slot, checkpoint)

    def evict(self) -> bool:
        """Drop one checkpoint, if there is any."""
        if not self._checkpoints:
            return False
        spare = (each for each in self._checkpoints if each not in self._latest.values())
        checkpoint = next(spare, self._checkpoints[0])
        self._checkpoints.remove(checkpoint)
        self._latest = {n: each for n, each in self._latest.items() if each is not checkpoint}
        self._target.pool.release(checkpoint.pages)
        return True

    def _use(self, slot: Slot, checkpoint: Checkpoint) -> None:
        if checkpoint in self._checkpoints:
            self._checkpoints.remove(checkpoint)
        self._checkpoints.append(checkpoint)
        self._latest[slot.number] = checkpoint


def continues(keys: Keys, prefix: Keys) -> bool:
    return len(prefix) < len(keys) and np.array_equal(keys[: len(prefix)], prefix)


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
