"""`bee plan`: the memory that a run would take, from the files' headers alone."""

from __future__ import annotations

import math
import re
from typing import Any

from ..contracts.backend import Backend
from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch
from ..planning import host_memory
from ..planning.blueprint import Blueprint
from ..planning.fitting import Fitted, Fitter
from ..planning.memory_plan import Room, size_text
from ..planning.sources import Sources
from ..plugins import negotiation
from ..plugins.registry import Registry
from . import terminal

LABELS = {
    "kv_cache": "KV cache",
    "recurrent_state": "recurrent state",
    "scratch": "scratch and program",
}


def run(settings: Settings) -> int:
    registry = Registry.discover()
    backend = negotiation.choose_backend(registry, settings)
    sources = Sources.open(registry, settings)
    fitter = Fitter(Blueprint.draw(sources, sources.settings, backend), _room(backend, settings))
    fitted = fitter.fit()
    if settings["json"]:
        terminal.print_json(
            _as_json(fitted, [] if fitted.plan.fits else list(fitter.remedies(fitted)))
        )
    else:
        _print(fitted, "" if fitted.plan.fits else fitter.advice(fitted))
    return 0


def _room(backend: Backend, settings: Settings) -> Room:
    if settings["memory"]:
        return Room.elsewhere(backend, settings["memory"])
    if (probe := backend.probe(settings)).available:
        return Room.here(backend, settings)
    if not backend.discrete:
        return Room.elsewhere(backend, host_memory.total_bytes())
    raise ConfigError(
        f"Give the card's size with --memory, such as --memory 24G. The {backend.name} backend is "
        f"not available here: {probe.description}"
    )


def _as_json(fitted: Fitted, remedies: list[str]) -> dict[str, Any]:
    plan = fitted.plan
    items = plan.items() | {"total": plan.total}
    return {
        **{name: memory.total for name, memory in items.items()},
        "fits": plan.fits,
        "host": {name: memory.host for name, memory in items.items()},
        "device": {name: memory.device for name, memory in items.items()},
        "pageable": plan.pageable,
        "backend": fitted.blueprint.backend.name,
        "ctx_size": fitted.blueprint.limits.context,
        "notes": fitted.notes,
        "remedies": remedies,
    }


def _print(fitted: Fitted, advice: str) -> None:
    plan, blueprint = fitted.plan, fitted.blueprint
    settings, limits = blueprint.settings, blueprint.limits
    print(
        f"{blueprint.sources.model.file.path.name} on {blueprint.backend.name}: {limits.context} "
        f"tokens, cache {settings['cache_type_k']}/{settings['cache_type_v']}, "
        f"{limits.slots} sequence{'s' * (limits.slots > 1)}\n"
    )
    labels = LABELS | {"checkpoints": f"checkpoints (up to {plan.checkpoint_count})"}
    rows: list[tuple[str, float, float]] = [
        (labels.get(name, name), memory.host, memory.device)
        for name, memory in (plan.items() | {"total": plan.total}).items()
        if memory.total
    ]
    rows.append(("available", plan.room.host, plan.room.device))
    columns = 3 if plan.total.device else 2
    cells = [
        [label, *(size_text(size) if 0 < size < math.inf else "" for size in sizes)][:columns]
        for label, *sizes in rows
    ]
    terminal.print_table(["", "host", "device"][:columns], cells, numbers=columns - 1)
    print()
    if plan.shared and plan.total.device:
        print("The device shares the host's memory, so both columns count against the host's.")
    if plan.pageable:
        print(f"{size_text(plan.pageable)} of the weights is read in place, and may be paged out.")
    print(
        *fitted.notes,
        "It fits." if plan.fits else f"It does not fit. {plan.shortfall()} {advice}",
        sep="\n",
    )


def _memory(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([MGT])(?:I?B)?", str(value).strip().upper())
    if not match or not float(match[1]):
        raise ValueError("expected a size such as 16G or 512M")
    return int(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2))


COMMAND = Command(
    "plan",
    "Show the memory that a run would take, and whether it fits",
    run,
    options=(
        Option(
            ("--memory",), _memory, None, "plan for a machine or a card with so much, as in 16G"
        ),
        Option(("--serve",), switch, False, "plan a server; so does any flag of `bee serve`"),
        terminal.JSON,
    ),
    loads_engine=True,
)
