"""Sharing memory out by the models' plans.

Free memory would mislead: a cache takes its pages only as it fills, and mapped weights count as
free. So the room is measured while nothing is loaded, and each model is charged its whole plan.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import attrs

from bee_core import ConfigError

from .catalog import Entry
from .processes import output_of

# A model that would have a longer context alone settles for this, rather than evict another.
ENOUGH_CONTEXT = 32768

Sizes = Mapping[str, int]  # Bytes under "host" and, with a GPU, "device".
_FLAGS = {"host": "--max-memory", "device": "--max-device-memory"}


@attrs.frozen
class Share:
    needs: Sizes
    words: tuple[str, ...] = ()  # The flags that hold a server to it.


@attrs.frozen
class _Plan:
    share: Share
    room: Sizes
    context: int
    refusal: str  # Empty if it fits.


class Budget:
    def __init__(self, margin: int) -> None:
        self._margin = margin
        self._room: dict[str, int] = {}
        self._plans: dict[tuple[Entry, tuple[str, ...]], _Plan] = {}

    async def share(self, entry: Entry, taken: Sequence[Share]) -> Share | None:
        """None if another model must leave first. Raises BeeError if that would not help."""
        if not taken:
            plan = await _plan(entry, ())
            self._room, self._plans = dict(plan.room), {}
            return plan.share
        alone = await self._within(entry, self._room)
        if alone.share.needs["device"] and "device" not in self._room:  # The others use no GPU.
            self._room["device"] = (await _plan(entry, ())).room["device"]
            alone = await self._within(entry, self._room)
        if alone.refusal:
            raise ConfigError(alone.refusal)
        left = {
            place: size - self._margin - sum(each.needs[place] for each in taken)
            for place, size in self._room.items()
        }
        plan = await self._within(entry, left)
        # Beside others, it may not count on its weights being paged out.
        whole = all(plan.share.needs[place] <= max(size, 0) for place, size in left.items())
        enough = plan.context >= min(alone.context, ENOUGH_CONTEXT)
        return plan.share if whole and enough else None

    async def _within(self, entry: Entry, room: Sizes) -> _Plan:
        limits = tuple(f"{_FLAGS[place]}={max(size >> 20, 1)}M" for place, size in room.items())
        if (entry, limits) not in self._plans:
            # As on a machine so large that only the limits count.
            self._plans[entry, limits] = await _plan(entry, limits, "--memory=64T")
        return self._plans[entry, limits]


async def _plan(entry: Entry, limits: tuple[str, ...], *more: str) -> _Plan:
    words = ("--serve", "--json", "--no-advice", *entry.words, *limits, *more)
    plan = json.loads(await output_of("plan", *words))
    return _Plan(Share(plan["needs"], limits), plan["room"], plan["ctx_size"], plan["refusal"])
