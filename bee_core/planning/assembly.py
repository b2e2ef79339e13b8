"""From a blueprint to running parts. This is where weights load."""

from __future__ import annotations

import contextlib
import functools

import attrs

from ..contracts.arrays import Floats
from ..contracts.backend import Backend, Device, Runner
from ..contracts.errors import DeviceError
from ..contracts.media import MediaEncoder
from ..contracts.ops import Graph
from ..contracts.options import Settings
from ..contracts.program import Limits, Program
from ..contracts.strategy import Strategy
from ..logs import get_logger
from ..plugins import negotiation
from ..plugins.registry import Registry
from . import mixture, staged_runner
from .auto_drafting import with_automatic_drafting
from .blueprint import Blueprint, cache_maker
from .fitting import Fitted, Fitter
from .grouping import with_key_scales
from .key_scales import measure_key_scales
from .memory_plan import Room, size_text
from .sensitivity import measure_sensitivity
from .sources import Sources

log = get_logger("engine")


@attrs.frozen(eq=False)
class Assembly:
    fitted: Fitted
    runner: Runner  # The target's.
    runners: list[Runner]  # Everything loaded, drafters too.
    strategies: list[Strategy]  # In the blueprint's order.
    media: MediaEncoder | None
    description: str  # Of the devices.
    resources: contextlib.ExitStack

    @classmethod
    def load(cls, registry: Registry, settings: Settings, rows: int = 1) -> Assembly:
        backend = negotiation.choose_backend(registry, settings)
        sources = Sources.open(registry, settings)
        try:
            return cls._on(backend, sources, rows)
        except DeviceError as fault:
            if settings["backend"] != "auto" or backend.name == negotiation.HOST:
                raise
            log.warning(f"{fault} Using the CPU instead.")
        return cls._on(registry.backends[negotiation.HOST], sources, rows)

    @classmethod
    def _on(cls, backend: Backend, sources: Sources, rows: int) -> Assembly:
        settings = sources.settings
        # Negotiate first: a refusal of the settings holds on every machine, and says more.
        asked = Blueprint.draw(sources, settings, backend, rows)
        room = Room.here(backend, settings)
        fitted = Fitter(with_automatic_drafting(asked, room), room).fit_or_refuse()
        _warn_of_risks(fitted.blueprint)
        with contextlib.ExitStack() as resources:
            loader = _Loader(fitted, resources)
            blueprint = loader.ranked()
            fitted = attrs.evolve(fitted, blueprint=blueprint)
            runner = loader.target(blueprint)
            others = {
                (p.role, p.strategy): loader.load(p.backend, p.program)
                for p in blueprint.parts
                if p.role != "model"
            }
            plans = blueprint.strategies
            strategies = [plan.open(others.get(("drafter", name))) for name, plan in plans.items()]
            for name, strategy in zip(plans, strategies, strict=True):
                negotiation.check_methods(name, plans[name], strategy)
            media = sources.media.open(others["vision", ""]) if sources.media else None
            description = " + ".join(device.description for device in loader.devices.values())
            _announce(fitted, description)
            return cls(
                fitted, runner, loader.runners, strategies, media, description, resources.pop_all()
            )


class _Loader:
    """Opens each device once, and notes everything that must be closed."""

    def __init__(self, fitted: Fitted, resources: contextlib.ExitStack) -> None:
        self.devices: dict[Backend, Device] = {}
        self.runners: list[Runner] = []
        self._blueprint, self._settings = fitted.blueprint, fitted.blueprint.settings
        if fitted.plan.experts_in_place:
            self._settings = self._settings.replace(repack=False)
        self._resources = resources

    def load(self, backend: Backend, program: Program) -> Runner:
        runner = self._device(backend).load(program)
        self._resources.callback(runner.close)
        self.runners.append(runner)
        return runner

    def ranked(self) -> Blueprint:
        """The blueprint, with a mixture's best types in the layers that need them most."""
        plan, sources, settings = self._blueprint, self._blueprint.sources, self._blueprint.settings
        if not mixture.is_mixed(settings) or len(plan.program.cache_groups()) < 2:
            return plan
        model, vocabulary = sources.model, sources.vocabulary
        harm = measure_sensitivity(self._load_exact, model, vocabulary, self._key_scales)
        types = mixture.ranked_types(sources, settings, plan.cache_types, plan.stages, harm)
        # A new placement would bring a second expert cache to the card.
        return Blueprint.draw(sources, settings, plan.backend, plan.rows, types, plan.placement)

    def target(self, blueprint: Blueprint) -> Runner:
        sources = blueprint.sources
        programs = [stage.program for stage in blueprint.stages]
        codecs = [sources.registry.codecs[g.keys.codec] for g in blueprint.program.cache_groups()]
        if any(codec.balance_keys for codec in codecs):
            scales = self._key_scales
            programs = [
                with_key_scales(stage.program, [scales[layer] for layer in stage.layers])
                for stage in blueprint.stages
            ]
        runners = map(self.load, (stage.backend for stage in blueprint.stages), programs)
        return staged_runner.join(blueprint.stages, list(runners))

    @functools.cached_property
    def _key_scales(self) -> list[Floats]:
        sources = self._blueprint.sources
        return measure_key_scales(self._load_exact, sources.model, sources.vocabulary)

    def _load_exact(self, graph: Graph, limits: Limits) -> Runner:
        """A short-lived runner whose cache is all tail, placed as the model is."""
        blueprint = self._blueprint
        exact = dict.fromkeys(blueprint.cache_types, "f16")
        cache = cache_maker(blueprint.sources, exact, limits.context, limits)
        stages = blueprint.placement.stages(graph, limits, cache)
        runners = [self._device(stage.backend).load(stage.program) for stage in stages]
        return staged_runner.join(stages, runners)

    def _device(self, backend: Backend) -> Device:
        if backend not in self.devices:
            self.devices[backend] = backend.open(self._settings)
            self._resources.callback(self.devices[backend].close)
        return self.devices[backend]


def _warn_of_risks(blueprint: Blueprint) -> None:
    sources, groups = blueprint.sources, blueprint.program.cache_groups()
    used = {side.codec: side for group in groups for side in (group.keys, group.values)}
    for encoding in used.values():
        if caution := sources.registry.codecs[encoding.codec].caution:
            log.warning(f"{encoding.codec}: {caution}")
        if encoding.kernels is None:
            log.warning(f"{encoding.codec} has no kernels here, so it runs through NumPy, slowly.")
    if slots := blueprint.placement.cache_slots:
        log.warning(
            f"The card caches {slots} of each host layer's experts. It rounds unlike the CPU, so a "
            "seed's text now depends on earlier requests and on drafts (--moe-cache-mib 0)."
        )
    elif "moe_cache_mib" in blueprint.settings.stated and sources.settings["moe_cache_mib"]:
        log.warning("--moe-cache-mib has no effect: the card has none of the host's experts.")
    if blueprint.limits.context > sources.model.trained_context:
        log.warning(
            f"The context of {blueprint.limits.context} tokens is beyond the trained "
            f"{sources.model.trained_context}. Expect worse answers there, or use --rope-scaling."
        )


def _announce(fitted: Fitted, devices: str) -> None:
    blueprint, settings = fitted.blueprint, fitted.blueprint.settings
    drafts = f", drafting by {' + '.join(blueprint.strategies)}" if blueprint.strategies else ""
    log.info(f"{blueprint.sources.model.file.path.name} on {devices}")
    log.info(
        f"Context {blueprint.limits.context}, cache {settings['cache_type_k']}/"
        f"{settings['cache_type_v']} of up to {size_text(fitted.plan.kv_cache.total)}{drafts}"
    )
    if fitted.mixture_note:
        log.info(fitted.mixture_note)
