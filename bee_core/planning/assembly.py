"""From a blueprint to running parts. This is where weights load."""

from __future__ import annotations

import contextlib

import attrs

from ..contracts.arrays import Floats
from ..contracts.backend import Backend, Device, Runner
from ..contracts.errors import DeviceError
from ..contracts.media import MediaEncoder
from ..contracts.options import Settings
from ..contracts.program import PagedCache, Program
from ..contracts.strategy import Strategy
from ..logs import get_logger
from ..plugins import negotiation
from ..plugins.registry import Registry
from . import split
from .blueprint import Blueprint, Part
from .fitting import Fitted, Fitter
from .key_scales import measure_key_scales
from .memory_plan import Room, size_text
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
        fitted = Fitter(asked, Room.here(backend, settings)).fit_or_refuse()
        blueprint = fitted.blueprint
        _warn_of_risks(blueprint)
        with contextlib.ExitStack() as resources:
            loader = _Loader(blueprint, resources)
            runner = loader.target()
            others = {
                (p.role, p.strategy): loader.load(p) for p in blueprint.parts if p.role != "model"
            }
            plans = blueprint.strategies
            strategies = [plan.open(others.get(("drafter", name))) for name, plan in plans.items()]
            media = sources.media.open(others["vision", ""]) if sources.media else None
            description = " + ".join(device.description for device in loader.devices.values())
            _announce(fitted, description)
            return cls(
                fitted, runner, loader.runners, strategies, media, description, resources.pop_all()
            )


class _Loader:
    """Opens each device once, and notes everything that must be closed."""

    def __init__(self, blueprint: Blueprint, resources: contextlib.ExitStack) -> None:
        self.devices: dict[Backend, Device] = {}
        self.runners: list[Runner] = []
        self._blueprint = blueprint
        self._resources = resources

    def load(self, part: Part, program: Program | None = None) -> Runner:
        runner = self._device(part.backend).load(program or part.program)
        self._resources.callback(runner.close)
        self.runners.append(runner)
        return runner

    def target(self) -> Runner:
        blueprint = self._blueprint
        parts = [part for part in blueprint.parts if part.role == "model"]
        programs = [part.program for part in parts]
        codec = blueprint.sources.registry.codecs[blueprint.settings["cache_type_k"]]
        if codec.balance_keys and blueprint.program.cache_layers():
            programs = split.share_key_scales(programs, self._key_scales(parts))
        runners = [self.load(part, program) for part, program in zip(parts, programs, strict=True)]
        return runners[0] if len(runners) == 1 else split.SplitRunner(programs, runners)

    def _key_scales(self, parts: list[Part]) -> Floats:
        sources = self._blueprint.sources
        cache = self._blueprint.program.cache
        assert isinstance(cache, PagedCache)
        exact = [
            sources.registry.encoding("f16", cache.keys.format.head_dim, p.backend.name)
            for p in parts
        ]
        device = self._device(parts[0].backend)
        if len(parts) > 1:
            cut = parts[0].program.graphs["main"].result
            assert cut is not None
            device = split.SplitDevice([self._device(part.backend) for part in parts], exact, cut)
        return measure_key_scales(device, sources.model, sources.vocabulary, exact[0])

    def _device(self, backend: Backend) -> Device:
        if backend not in self.devices:
            self.devices[backend] = backend.open(self._blueprint.settings)
            self._resources.callback(self.devices[backend].close)
        return self.devices[backend]


def _warn_of_risks(blueprint: Blueprint) -> None:
    sources, cache = blueprint.sources, blueprint.program.cache
    assert isinstance(cache, PagedCache)
    for encoding in {each.codec: each for each in (cache.keys, cache.values)}.values():
        if caution := sources.registry.codecs[encoding.codec].caution:
            log.warning(f"{encoding.codec}: {caution}")
        if encoding.kernels is None:
            log.warning(f"{encoding.codec} has no kernels here, so it runs through NumPy, slowly.")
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
