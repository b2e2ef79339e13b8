"""`bee plan`: the memory that a run would take and what to run, from the files' headers alone."""

from __future__ import annotations

import math
import shlex
from typing import Any

from ..contracts.backend import Backend
from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch
from ..loading import hub
from ..options import memory_size
from ..planning import host_memory
from ..planning.auto_drafting import with_automatic_drafting
from ..planning.blueprint import Blueprint
from ..planning.fitting import Fitted, Fitter
from ..planning.memory_plan import Room, size_text
from ..planning.sources import Sources
from ..plugins import negotiation
from ..plugins.registry import Registry
from . import plan_advice, terminal

SERVER_SLOTS = 4
LABELS = {
    "kv_cache": "KV cache",
    "recurrent_state": "recurrent state",
    "scratch": "scratch and program",
}


@hub.headers_only()
def run(settings: Settings) -> int:
    if settings["serve"] and settings["parallel"] == -1:
        settings = settings.replace(parallel=SERVER_SLOTS)
    registry = Registry.discover()
    backend = negotiation.choose_backend(registry, settings)
    sources = Sources.open(registry, settings.with_defaults(spec_type=("auto",)))
    room = _room(backend, settings).capped(settings)
    asked = Blueprint.draw(sources, sources.settings, backend)
    fitter = Fitter(with_automatic_drafting(asked, room), room)
    fitted = fitter.fit()
    contexts: dict[str, int] = {}
    if settings["advice"] and not sources.model.embedder:  # That has no cache.
        longest = max(settings["ctx_size"], sources.model.trained_context)
        contexts = plan_advice.contexts(fitter, longest)
    command = plan_advice.command(settings, fitter, fitted, contexts) if settings["advice"] else []
    if settings["json"]:
        terminal.print_json(_as_json(fitter, fitted) | {"contexts": contexts, "command": command})
        return 0
    _print(fitted, _refusal(fitter, fitted))
    if any(contexts.values()):
        print()
        rows = [[name, str(context or "none")] for name, context in contexts.items()]
        terminal.print_table(["cache type", "most tokens that fit"], rows, numbers=1)
    if command:
        print(f"\n{shlex.join(command)}")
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


def _as_json(fitter: Fitter, fitted: Fitted) -> dict[str, Any]:
    plan = fitted.plan
    room = {"host": plan.room.host, "device": plan.room.device if plan.total.device else math.inf}
    items = plan.items() | {"total": plan.total}
    return {
        **{name: memory.total for name, memory in items.items()},
        "fits": plan.fits,
        "host": {name: memory.host for name, memory in items.items()},
        "device": {name: memory.device for name, memory in items.items()},
        "pageable": plan.pageable,
        "backend": fitted.blueprint.backend.name,
        "ctx_size": fitted.blueprint.limits.context,
        "cache_bits": fitted.blueprint.settings["cache_bits"],
        "notes": _notes(fitted),
        "remedies": [] if plan.fits else list(fitter.remedies(fitted)),
        "refusal": _refusal(fitter, fitted),
        "needs": {"host": plan.host_bytes, "device": plan.total.device},
        "room": {place: int(size) for place, size in room.items() if size < math.inf},
    }


def _print(fitted: Fitted, refusal: str) -> None:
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
    if fitted.mixture_note:
        print(fitted.mixture_note)
    if plan.shared and plan.total.device:
        print("The device shares the host's memory, so both columns count against the host's.")
    if plan.pageable:
        print(f"{size_text(plan.pageable)} of the weights is read in place, and may be paged out.")
    verdict = f"It does not fit. {refusal}" if refusal else "It fits."
    if not refusal and (excess := plan.host_bytes - plan.room.host) > 0:
        verdict = (
            f"It runs, but {size_text(excess)} of weights will page from disk, which is slower."
        )
    print(*_notes(fitted), verdict, sep="\n")


def _notes(fitted: Fitted) -> tuple[str, ...]:
    context, model = fitted.blueprint.limits.context, fitted.blueprint.sources.model
    if context <= model.trained_context:
        return fitted.notes
    beyond = (
        f"The model was trained for {model.trained_context} tokens. Expect worse answers beyond."
    )
    return (*fitted.notes, beyond)


def _refusal(fitter: Fitter, fitted: Fitted) -> str:
    return "" if fitted.plan.fits else f"{fitted.plan.shortfall()} {fitter.advice(fitted)}"


COMMAND = Command(
    "plan",
    "Show the memory that a run would take, and what to run",
    run,
    options=(
        Option(("--memory",), memory_size, None, "plan for a machine or a card with so much"),
        Option(("--serve",), switch, False, "plan a server; so does any flag of `bee serve`"),
        Option(
            ("--advice",),
            switch,
            True,
            "compare cache types, and print a command",
            negations=("--no-advice",),
        ),
        terminal.JSON,
    ),
    loads_engine=True,
    examples=(
        "bee plan -hf OWNER/REPO:Q4_K_M",
        "bee plan -m model.gguf --backend metal --memory 16G",
        "bee plan serve -m model.gguf -c 64k --port 8080",
    ),
)
