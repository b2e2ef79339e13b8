"""Making a run fit its memory: shrink what the user left unstated, and advise on the rest."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ..contracts.errors import ConfigError
from ..logs import get_logger
from ..plugins import hints
from .blueprint import Blueprint
from .memory_plan import MemoryPlan, Room, size_text
from .sources import Sources

log = get_logger("memory")

CONTEXT_STEP = 256
SHORTEST_CONTEXT = 2048  # Shrinking stops here: less would fail most conversations.
SMALL_BATCH = 256


@attrs.frozen(eq=False)
class Fitted:
    blueprint: Blueprint
    plan: MemoryPlan
    shrunk: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        return self.shrunk + self.plan.notes


class Fitter:
    def __init__(self, asked: Blueprint, room: Room) -> None:
        self._asked = asked
        self._sources = asked.sources
        self._room = room

    def fit(self) -> Fitted:
        """The run as asked for if it fits, or else with unstated sizes shrunk, if that fits."""
        settings, context = self._asked.settings, self._asked.limits.context
        asked = self._try()
        if asked.plan.fits or not settings["fit"]:
            return asked
        changes: dict[str, Any] = {}
        notes = []
        if not settings["ctx_size"]:
            changes["ctx_size"] = min(SHORTEST_CONTEXT, context)
        if not self._try(**changes).plan.fits and not settings["ubatch_size"]:
            changes["ubatch_size"] = SMALL_BATCH
            notes.append(f"Prompts are read {SMALL_BATCH} tokens at a time, to fit memory.")
        if not self._try(**changes).plan.fits:
            return self._try(**changes)  # So that the shortfall is not that of an unasked context.
        if not settings["ctx_size"]:
            changes["ctx_size"] = self._longest_context(**changes) or changes["ctx_size"]
        if changes.get("ctx_size", context) < context:
            notes.append(
                f"The context is {changes['ctx_size']} tokens, not the trained {context}, to fit "
                "memory. `bee plan` shows what other cache types allow."
            )
        return attrs.evolve(self._try(**changes), shrunk=tuple(notes))

    def fit_or_refuse(self) -> Fitted:
        fitted = self.fit()
        for note in fitted.notes:
            log.warning(note)
        if not fitted.plan.fits:
            if fitted.blueprint.settings["fit"]:
                raise ConfigError(f"{fitted.plan.shortfall()} {self.advice(fitted)}")
            log.warning(f"{fitted.plan.shortfall()} Loading all the same, as --fit is off.")
        return fitted

    def advice(self, fitted: Fitted) -> str:
        if remedies := list(self.remedies(fitted)):
            return f"It would fit with {', or with '.join(remedies)}."
        weights = f"Its weights alone take {size_text(fitted.plan.weights.total)}"
        return f"{weights}, and no context fits beside them. Use a smaller model or quantisation."

    def remedies(self, fitted: Fitted) -> Iterator[str]:
        """Flags that were each tried, and fit."""
        settings, limits = fitted.blueprint.settings, fitted.blueprint.limits
        if context := self._longest_context():
            yield f"--ctx-size {context}"
        for name in self.recommended_cache_types():
            if self._fits(cache_type_k=name, cache_type_v=name):
                yield f"--cache-type-k {name} --cache-type-v {name}"
                break
        if limits.slots > 1 and self._fits(parallel=1):
            yield "--parallel 1"
        if settings["cache_ram"] > 0 and self._fits(cache_ram=0):
            yield "--cache-ram 0"
        if not settings["mmap"]:
            with_mapping = Sources.open(
                self._sources.registry,
                settings.replace(mmap=True, hf_repo=None, spec_draft_hf=None),
            )
            if Fitter(attrs.evolve(self._asked, sources=with_mapping), self._room)._fits(mmap=True):
                yield "--mmap"
        if fitted.plan.total.device > self._room.device:
            counts = range(1, len(self._sources.model.layer_outputs))
            # Too few layers on the GPU overflow the host instead, so search on its memory alone.
            count = _last(
                counts, lambda n: self._try(gpu_layers=n).plan.total.device <= self._room.device
            )
            if count and self._fits(gpu_layers=count):
                yield f"--gpu-layers {count}"

    def _longest_context(self, **changes: Any) -> int | None:
        asked = self._asked.limits.context
        contexts = [*range(CONTEXT_STEP, asked, CONTEXT_STEP), asked]
        return _last(contexts, lambda context: self._fits(**{**changes, "ctx_size": context}))

    def recommended_cache_types(self) -> list[str]:
        """Those that run here, best first: the first that fits loses least."""

        def runs(name: str) -> bool:
            try:
                self._try(cache_type_k=name, cache_type_v=name)
            except ConfigError:
                return False
            return True

        firsts = (next(filter(runs, row), None) for row in hints.RECOMMENDED_CACHES)
        return [name for name in firsts if name]

    def varied(self, **changes: Any) -> Fitter:
        return Fitter(self._asked.redraw(**changes), self._room)

    def _fits(self, **changes: Any) -> bool:
        try:
            return self._try(**changes).plan.fits
        except ConfigError:  # The backend refuses that variant.
            return False

    def _try(self, **changes: Any) -> Fitted:
        blueprint = self._asked.redraw(**changes) if changes else self._asked
        return Fitted(blueprint, MemoryPlan.of(blueprint, self._room))


def _last(values: Sequence[int], holds: Callable[[int], bool]) -> int | None:
    """The last value for which `holds`, given that it holds for all before it."""
    count = bisect.bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count else None
