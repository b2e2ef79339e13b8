"""`--spec-type auto`: add each strategy that offers itself, if memory has room for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import attrs

from ..contracts.errors import BeeError
from ..loading import hub
from ..loading.gguf_file import open_gguf
from ..logs import get_logger
from ..plugins.negotiation import AUTO
from .blueprint import Blueprint
from .fitting import Fitter
from .memory_plan import MIB, MemoryPlan, Room

log = get_logger("engine")

AMPLE_CONTEXT = 8192  # A strategy is affordable if an unstated context can still be this long,
KEPT_SHARE = 0.75  # or, where it never could, if this share of it is left.


def with_automatic_drafting(asked: Blueprint, room: Room) -> Blueprint:
    """At most one drafter is added, and none beside one that the user gave."""
    chosen, sources = asked, asked.sources
    if AUTO not in asked.settings["spec_type"] or sources.model.embedder:
        return asked
    for kind in sources.registry.strategies.values():
        if kind.automatic(sources.model) and kind.name not in chosen.strategies:
            chosen = _attempt(chosen, room, kind.name, partial(_with_strategy, name=kind.name))
    if asked.settings["hf_repo"] and not _drafters(chosen):
        chosen = _attempt(chosen, room, "the repository's drafter", _with_companion)
    return chosen


def _with_strategy(blueprint: Blueprint, name: str) -> Blueprint:
    return blueprint.redraw(spec_type=(*blueprint.strategies, name))


def _with_companion(blueprint: Blueprint) -> Blueprint:
    settings, sources = blueprint.settings, blueprint.sources
    path = hub.fetch_companion_drafter(settings["hf_repo"], list(sources.registry.strategies))
    if path is None:
        return blueprint
    file = open_gguf(path, mmap=settings["mmap"], mlock=settings["mlock"])
    with_file = attrs.evolve(blueprint, sources=attrs.evolve(sources, draft_file=file))
    return with_file.redraw(spec_draft_model=str(path))


def _attempt(
    before: Blueprint, room: Room, what: str, add: Callable[[Blueprint], Blueprint]
) -> Blueprint:
    """Nobody asked for it, so nothing about it may keep the model from running."""
    try:
        after = add(before)
        if after is before or _drafters(after) > max(1, _drafters(before)):
            return before
        if _affordable(before, after, room):
            return after
        log.info(f"Not drafting with {what}: memory has no room for it.")
    except BeeError as fault:
        log.info(f"Not drafting with {what}. {fault}")
    return before


def _drafters(blueprint: Blueprint) -> int:
    return sum(part.role == "drafter" for part in blueprint.parts)


def _affordable(before: Blueprint, after: Blueprint, room: Room) -> bool:
    settings = after.settings
    if settings["ctx_size"]:
        sample, spare = after, 0
    else:
        sample = after.redraw(ctx_size=min(AMPLE_CONTEXT, after.limits.context))
        spare = settings["fit_target"] * MIB
    if MemoryPlan.of(sample, room).leaves(spare):
        return True
    old, new = (Fitter(each, room).fit() for each in (before, after))
    was, now = old.blueprint, new.blueprint
    same_speed = bool(was.placement.offloaded) == bool(now.placement.offloaded)
    same_speed &= all(
        was.settings[key] == now.settings[key] for key in ("gpu_layers", "ubatch_size")
    )
    return new.plan.fits and same_speed and now.limits.context >= KEPT_SHARE * was.limits.context
