"""Everything that a run will load, and where: worked out from file headers alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import attrs

from ..contracts.backend import EXACT_PREFILL, Backend
from ..contracts.errors import ConfigError
from ..contracts.media import MediaContext, MediaPlan
from ..contracts.model import Model, Vocabulary
from ..contracts.ops import Graph, StoreKeys
from ..contracts.options import Settings
from ..contracts.program import Limits, PagedCache, Program
from ..contracts.strategy import Budget, StrategyContext, StrategyPlan
from ..contracts.weights import ModelFile
from ..loading import hub
from ..loading.gguf_file import open_gguf
from ..plugins import negotiation
from ..plugins.registry import Registry
from ..text.tokenizer import Tokenizer
from . import split
from .drafting import combined_limit, tapped_layers
from .prompting import template_loader

if TYPE_CHECKING:
    from ..text.chat_template import ChatTemplate

# Rows of a prompt, and rows of logits, in one pass. A GPU needs more of both to be busy.
HOST_ROWS, HOST_LOGIT_ROWS = 512, 32
DEVICE_ROWS, DEVICE_LOGIT_ROWS = 2048, 128


@attrs.frozen(eq=False)
class Sources:
    """The files of a run, opened and described."""

    registry: Registry
    settings: Settings  # With local paths in place of repositories.
    model: Model
    vocabulary: Vocabulary
    template: Callable[[], ChatTemplate]
    draft_file: ModelFile | None
    media: MediaPlan | None

    @classmethod
    def open(cls, registry: Registry, settings: Settings) -> Sources:
        _check_names(registry, settings)
        settings = _fetched(settings)
        read = functools.partial(open_gguf, mmap=settings["mmap"], mlock=settings["mlock"])
        file = read(settings["model"])
        model = negotiation.describe(registry, file, settings)
        vocabulary = Tokenizer(file)
        if len(vocabulary) > model.embedding.rows:
            raise file.damaged(
                f"has {len(vocabulary)} tokens for {model.embedding.rows} embeddings"
            )
        draft = Path(settings["spec_draft_model"]) if settings["spec_draft_model"] else None
        # A folder or a safetensors file is for some strategy to read in its own way.
        foreign = draft and draft.exists() and (draft.is_dir() or draft.suffix == ".safetensors")
        draft_file = read(draft) if draft and not foreign else None
        context = MediaContext(settings, model, vocabulary)
        media = next(filter(None, (kind.plan(context) for kind in registry.media.values())), None)
        template = template_loader(settings, file, vocabulary)
        return cls(registry, settings, model, vocabulary, template, draft_file, media)


@attrs.frozen(eq=False)
class Part:
    role: Literal["model", "drafter", "vision"]
    backend: Backend
    program: Program
    strategy: str = ""


@attrs.frozen(eq=False)
class Blueprint:
    sources: Sources
    settings: Settings
    backend: Backend
    program: Program  # The whole target, even when its parts run on two backends.
    strategies: Mapping[str, StrategyPlan]
    parts: tuple[Part, ...]

    @classmethod
    def draw(
        cls, sources: Sources, settings: Settings, backend: Backend, rows: int = 1
    ) -> Blueprint:
        """Negotiate a run with these settings. A decode segment may have at least `rows` rows."""
        registry, model = sources.registry, sources.model
        limits = _limits(model, settings, backend)
        strategies = _strategies(sources, settings, limits)
        negotiation.check_strategies(backend, strategies)
        draft_rows = max(rows, 1 + sum(combined_limit(strategies)))
        wanted_rows = max(limits.wanted_rows, limits.slots * draft_rows)
        limits = attrs.evolve(limits, draft_rows=draft_rows, wanted_rows=wanted_rows)
        taps = [model.layer_outputs[layer] for layer in tapped_layers(strategies)]
        graph = split.with_taps(model.graph, taps)

        def program(graph: Graph, on: Backend) -> Program:
            return Program(
                {"main": graph}, paged_cache(sources, settings, on, limits.context), limits
            )

        whole = program(graph, backend)
        parts = [Part("model", backend, whole)]
        host = registry.backends.get(negotiation.HOST, backend)
        if kept := _layers_on_host(model, settings, backend):
            lower, upper = split.cut(graph, model.layer_outputs[kept - 1])
            parts = [
                Part("model", on, program(g, on)) for g, on in ((lower, host), (upper, backend))
            ]
        for name, plan in strategies.items():
            if plan.program:
                on = host if settings["spec_draft_ngl"] == 0 else backend
                parts.append(Part("drafter", on, plan.program, name))
        if media := sources.media:
            parts.append(Part("vision", host if media.on_host else backend, media.program))
        for part in parts:
            negotiation.check_program(registry, part.backend, part.program, part.role)
        return cls(sources, settings, backend, whole, strategies, tuple(parts))

    @property
    def limits(self) -> Limits:
        return self.program.limits

    @property
    def draft_limit(self) -> Budget:
        return combined_limit(self.strategies)

    @property
    def exact_prefill(self) -> bool:
        return EXACT_PREFILL in self.backend.features


def paged_cache(sources: Sources, settings: Settings, backend: Backend, context: int) -> PagedCache:
    layers = (op for op in sources.model.graph.ops if isinstance(op, StoreKeys))
    head_dim = next((op.head_dim for op in layers), 128)
    keys, values = (
        sources.registry.encoding(settings[f"cache_type_{side}"], head_dim, backend.name)
        for side in "kv"
    )
    cache = PagedCache(keys, values, pages=0, tail=settings["kv_tail_tokens"])
    return attrs.evolve(cache, pages=cache.paged(context - 1))


def _check_names(registry: Registry, settings: Settings) -> None:
    """Catch a mistyped name before a download, not after it."""
    for side in "kv":
        registry.find(registry.codecs, settings[f"cache_type_{side}"], "cache type")
    negotiation.named_strategies(registry, settings)
    negotiation.choose_controller(registry, settings)
    for guard in registry.guards.values():
        guard.check(settings)


def _fetched(settings: Settings) -> Settings:
    for local, remote in (("model", "hf_repo"), ("spec_draft_model", "spec_draft_hf")):
        if settings[local] and settings[remote]:
            flags = " and ".join("--" + name.replace("_", "-") for name in (local, remote))
            raise ConfigError(f"{flags} each name a model. Give one of them.")
    if settings["hf_repo"]:
        settings = settings.replace(
            model=str(hub.fetch_model(settings["hf_repo"], settings["hf_file"]))
        )
    if not settings["model"]:
        raise ConfigError("No model was named. Give a GGUF file with -m, or a repository with -hf.")
    if settings["spec_draft_hf"]:
        settings = settings.replace(
            spec_draft_model=str(hub.fetch_drafter(settings["spec_draft_hf"]))
        )
    return settings


def _limits(model: Model, settings: Settings, backend: Backend) -> Limits:
    context = settings["ctx_size"] or model.trained_context
    rows, logit_rows = (
        (DEVICE_ROWS, DEVICE_LOGIT_ROWS) if backend.discrete else (HOST_ROWS, HOST_LOGIT_ROWS)
    )
    rows = min(settings["ubatch_size"] or rows, settings["batch_size"], context)
    slots = max(settings["parallel"], 1)
    return Limits(slots, context, rows, 1 + settings["spec_draft_n_max"], min(logit_rows, rows))


def _strategies(sources: Sources, settings: Settings, limits: Limits) -> dict[str, StrategyPlan]:
    registry = sources.registry

    def describe(file: ModelFile) -> Model:  # The target's RoPE flags are not a drafter's.
        return negotiation.describe(registry, file, registry.settings())

    context = StrategyContext(
        settings, sources.model, sources.vocabulary, limits, sources.draft_file, describe
    )
    plans = negotiation.plan_strategies(negotiation.choose_strategies(registry, context), context)
    if settings["spec_draft_model"] and not any(plan.program for plan in plans.values()):
        kind = sources.draft_file.architecture if sources.draft_file else "dflash"
        advice = registry.way_out(kind, ()) or "Name a drafter's GGUF file, or leave it out."
        raise ConfigError(
            f"No strategy can use {settings['spec_draft_model']} as a drafter. {advice}"
        )
    return plans


def _layers_on_host(model: Model, settings: Settings, backend: Backend) -> int:
    count = settings["gpu_layers"]
    if backend.name == negotiation.HOST or not isinstance(count, int) or count < 0:
        return 0
    return max(0, len(model.layer_outputs) - count)
