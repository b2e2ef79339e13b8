"""Match what a run needs against what is declared, before any weight loads.

There is no table of bad pairs here: something is refused because nothing declares it.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from ..contracts.backend import CACHE_GROUPS, TAPS, TREES, Backend, Probe
from ..contracts.errors import ConfigError, ModelError
from ..contracts.model import Model
from ..contracts.ops import Custom
from ..contracts.options import Settings
from ..contracts.program import Program
from ..contracts.strategy import ControllerType, StrategyContext, StrategyPlan, StrategyType
from ..contracts.weights import ModelFile
from ..logs import get_logger
from .registry import Registry
from .unread_keys import WatchedKeys

log = get_logger("plugins")

HOST = "cpu"  # The built-in backend, which takes whatever is kept off a GPU.
AUTO = "auto"  # In --spec-type: the strategies that offer themselves.


def describe(registry: Registry, file: ModelFile, settings: Settings) -> Model:
    name = file.architecture
    if name not in registry.architectures:
        advice = registry.way_out(name, ()) or "None of Bee's packages runs it."
        raise ModelError(
            f"{file.path} has the architecture {name!r:.60}. {advice} "
            + " ".join([f"Installed: {', '.join(registry.architectures)}.", *registry.skipped()])
        )
    keys = WatchedKeys(file.metadata)
    model = registry.architectures[name].describe(attrs.evolve(file, metadata=keys), settings)
    for prefix, rewrite in registry.rewrites.items():
        if any(key.startswith(f"{prefix}.") for key in keys):
            model = rewrite.apply(model)
    if unread := next(keys.unread(name), None):
        _refuse_key(registry, file, unread)
    return attrs.evolve(model, file=file)


def _refuse_key(registry: Registry, file: ModelFile, key: str) -> None:
    fault = f"{file.path} has the key {key!r:.80}, which changes the arithmetic and nothing reads."
    name = file.architecture
    owner = next((p for p in registry.plugins if name in p.offers.get("architectures", ())), None)
    if owner and owner.contract < 2 and owner.version != "built in":
        log.warning(f"{fault} Its replies may be wrong.")  # Such plugins ran it before.
        return
    advice = registry.way_out(key, ()) or "Use another model or another conversion of it."
    raise ModelError(f"{fault} {advice}")


def choose_backend(registry: Registry, settings: Settings) -> Backend:
    """The backend asked for, available or not; or the best available one."""
    named = settings["backend"] != "auto"
    backend = registry.find(registry.backends, settings["backend"], "backend") if named else None
    if settings["gpu_layers"] == 0 or settings["device"] == "none":
        return registry.find(registry.backends, HOST, "backend")
    if backend:
        if backend.name == HOST and settings["device"]:
            log.warning(f"--device has no effect with --backend {HOST}. Leave one of them out.")
        return backend
    for backend in sorted(registry.backends.values(), key=lambda each: -each.priority):
        probe = backend.probe(settings)
        if probe.available:
            return backend
        # Someone who names a GPU setting expects a GPU, and must hear that there is none.
        expected = settings.stated & {"gpu_layers", "device"}
        (log.warning if expected else log.debug)(f"Not using {backend.name}: {probe.description}")
    raise ConfigError("No backend is available. `bee plugins` says why.")


def require_available(backend: Backend, settings: Settings) -> Probe:
    probe = backend.probe(settings)
    if not probe.available:
        raise ConfigError(f"The {backend.name} backend is not available: {probe.description}")
    return probe


def named_strategies(registry: Registry, settings: Settings) -> list[StrategyType]:
    known = {
        word: kind for kind in registry.strategies.values() for word in (kind.name, *kind.aliases)
    }
    return [
        registry.find(known, word, "strategy") for word in settings["spec_type"] if word != AUTO
    ]


def choose_strategies(registry: Registry, context: StrategyContext) -> list[StrategyType]:
    """Those named by --spec-type, then those that the other settings imply."""
    named = named_strategies(registry, context.settings)
    implied = [kind for kind in registry.strategies.values() if kind.implied(context)]
    return list({kind.name: kind for kind in named + implied}.values())


def plan_strategies(kinds: list[StrategyType], context: StrategyContext) -> dict[str, StrategyPlan]:
    """Plans in running order: a strategy that builds on distributions comes after their source."""
    plans = {kind.name: kind.plan(context) for kind in kinds}
    for name, plan in plans.items():
        if plan.needs_distributions and not any(p.gives_distributions for p in plans.values()):
            raise ConfigError(
                f"The strategy {name} builds on a drafter's distributions, and no strategy in use "
                "gives any. Add a drafter with --spec-draft-model, or leave it out."
            )
        layers = len(context.target.layer_outputs)
        if not all(0 <= layer < layers for layer in plan.taps):
            raise ConfigError(
                f"The strategy {name} reads layers {list(plan.taps)} of a model with {layers}. "
                "Use a drafter that was made for this model."
            )
    return dict(sorted(plans.items(), key=lambda item: item[1].needs_distributions))


def choose_controller(registry: Registry, settings: Settings) -> ControllerType:
    name = settings["spec_dm_controller"]
    best = max(registry.controllers.values(), key=lambda each: each.priority)
    chosen = registry.find(registry.controllers, name, "controller") if name else best
    return chosen if settings["spec_dm_adaptive"] else registry.controllers["fixed"]


def check_strategies(backend: Backend, plans: Mapping[str, StrategyPlan]) -> None:
    for name, plan in plans.items():
        needs = set(plan.features)
        if plan.taps:
            needs.add(TAPS)
        if plan.max_budget.branches or len(plans) > 1:
            needs.add(TREES)
        if missing := needs - backend.features:
            raise ConfigError(
                f"The strategy {name} needs {' and '.join(sorted(missing))}, which the "
                f"{backend.name} backend lacks. Change --spec-type, or use --backend {HOST}."
            )


def check_methods(name: str, plan: StrategyPlan, strategy: object) -> None:
    methods = ("observe", "save", "restore", *(["propose"] if plan.max_budget.depth else []))
    if missing := [each for each in methods if not callable(getattr(strategy, each, None))]:
        raise ConfigError(
            f"The strategy {name} lacks {' and '.join(missing)}. Its plugin must define "
            f"{', '.join(methods)}, or derive from bee_core.contracts.strategy.Strategy."
        )


def check_program(registry: Registry, backend: Backend, program: Program, what: str) -> None:
    fault = _unsupported(backend, program)
    if fault:
        able = [
            name for name, other in registry.backends.items() if not _unsupported(other, program)
        ]
        advice = (
            f"Use --backend {' or '.join(able)}" if able else "Use another file, such as a Q4_K_M"
        )
        raise ConfigError(
            f"The {what} has {fault}, which the {backend.name} backend lacks. {advice}."
        )


def program_needs(program: Program) -> set[str]:
    """The features that a backend must declare to run it."""
    needs = {need for op in program.ops() for need in op.needs()}
    shapes = {(op.kv_heads, op.head_dim) for op in program.cache_layers()}
    if len(shapes) > 1 or len(program.cache_groups()) > 1:
        needs.add(CACHE_GROUPS)
    return needs


def _unsupported(backend: Backend, program: Program) -> str:
    for op in program.ops():
        if op.kind not in backend.ops:
            return f"the op {op.kind}"
        if isinstance(op, Custom) and backend.name != HOST and backend.name not in op.kernels:
            return f"the op {op.name}"
    if missing := program_needs(program) - backend.features:
        return f"a need of {' and '.join(sorted(missing))}"
    for weight in program.weights():
        if weight.type not in backend.weight_types:
            return f"{weight.name} in the weight type {weight.type}"
    return ""
