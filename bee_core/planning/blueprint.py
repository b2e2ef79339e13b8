"""Everything that a run will load, and where: worked out from file headers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from ..contracts.backend import Backend
from ..contracts.codec import PAGE_TOKENS
from ..contracts.errors import ConfigError
from ..contracts.model import Model
from ..contracts.ops import Attention, Graph, Op, Tap, Value
from ..contracts.options import Settings
from ..contracts.program import Encoding, Limits, PagedCache, Program, RecentCache
from ..contracts.strategy import Budget, StrategyContext, StrategyPlan
from ..contracts.weights import ModelFile
from ..plugins import hints, negotiation
from .grouping import paged_cache
from .mixture import KEYS, VALUES, Types, planned_types
from .pictures import with_picture_graph
from .placement import CacheMaker, Placement, Stage
from .sources import Sources

# Rows of a prompt, and rows of logits, in one pass. A GPU needs more of both to be busy.
HOST_ROWS, HOST_LOGIT_ROWS = 512, 32
DEVICE_ROWS, DEVICE_LOGIT_ROWS = 2048, 128
# Each slot's sliding layers hold a whole pass of prompt. With more bytes than this for a token,
# long passes would take gigabytes.
MANY_SLIDING_BYTES = 128 << 10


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
    placement: Placement
    stages: tuple[Stage, ...]  # Of the target.
    parts: tuple[Part, ...]  # Every program: the stages', and then the others.
    rows: int  # As given to `draw`.
    cache_types: Types

    @classmethod
    def draw(
        cls,
        sources: Sources,
        settings: Settings,
        backend: Backend,
        rows: int = 1,
        cache_types: Types | None = None,
        placement: Placement | None = None,
    ) -> Blueprint:
        """Negotiate a run with these settings. A decode segment may have at least `rows` rows."""
        registry, model = sources.registry, sources.model
        limits, media = _limits(model, settings, backend), sources.media
        if media and media.whole_rows > limits.prefill_rows:
            limits = attrs.evolve(limits, prefill_rows=min(media.whole_rows, limits.context))
        host = registry.backends.get(negotiation.HOST, backend)
        drafting = host if settings["spec_draft_ngl"] == 0 else backend
        strategies = _strategies(sources, settings, limits, drafting)
        negotiation.check_strategies(backend, strategies)
        draft_rows = max(
            rows, limits.draft_rows if model.embedder else 1 + sum(combined_limit(strategies))
        )
        wanted_rows = max(limits.wanted_rows, limits.slots * draft_rows)
        limits = attrs.evolve(limits, draft_rows=draft_rows, wanted_rows=wanted_rows)
        taps = [model.layer_outputs[layer] for layer in tapped_layers(strategies)]
        graph = _with_taps(model.graph, taps)

        placement = placement or Placement.choose(model, settings, backend, host)
        cache_types = cache_types or planned_types(sources, settings, backend)
        cache = cache_maker(sources, cache_types, settings["kv_tail_tokens"], limits)
        (whole,) = Placement(backend, host).stages(graph, limits, cache)
        stages = tuple(placement.stages(graph, limits, cache))
        if media and media.picture_graph:
            own = attrs.evolve(model, graph=_with_taps(media.picture_graph, taps))
            placed = placement.alike(own, settings)
            stages = with_picture_graph(stages, placed.stages(own.graph, limits, cache))
            unplaced = Placement(backend, host).stages(own.graph, limits, cache)
            (whole,) = with_picture_graph([whole], unplaced)
        parts = [Part("model", stage.backend, stage.program) for stage in stages]
        for name, plan in strategies.items():
            if plan.program:
                parts.append(Part("drafter", drafting, plan.program, name))
        if media:
            parts.append(Part("vision", host if media.on_host else backend, media.program))
        for part in parts:
            negotiation.check_program(registry, part.backend, part.program, part.role)
        return cls(
            sources,
            settings,
            backend,
            whole.program,
            strategies,
            placement,
            stages,
            tuple(parts),
            rows,
            cache_types,
        )

    def redraw(self, **changes: Any) -> Blueprint:
        """The same run with other sizes, cache types or placement."""
        return self.draw(self.sources, self.settings.replace(**changes), self.backend, self.rows)

    @property
    def limits(self) -> Limits:
        return self.program.limits

    @property
    def draft_limit(self) -> Budget:
        return combined_limit(self.strategies)

    @property
    def features(self) -> frozenset[str]:
        """Those of every backend that runs a part of the target."""
        first, *others = (part.backend.features for part in self.parts if part.role == "model")
        return first.intersection(*others)


def combined_limit(plans: Mapping[str, StrategyPlan]) -> Budget:
    """The deepest path, and room beside it for the other strategies' paths and for branches."""
    depths = [plan.max_budget.depth for plan in plans.values() if not plan.needs_distributions]
    branches = sum(plan.max_budget.branches for plan in plans.values())
    depth = max(depths, default=0)
    return Budget(depth, sum(depths) - depth + branches if depth else 0)


def tapped_layers(plans: Mapping[str, StrategyPlan]) -> tuple[int, ...]:
    return tuple(sorted({layer for plan in plans.values() for layer in plan.taps}))


def _with_taps(graph: Graph, values: Sequence[Value]) -> Graph:
    ops: list[Op] = []
    for op in graph.ops:
        ops += [op, *(Tap(x=value) for value in values if value in op.writes())]
    return Graph(tuple(ops), graph.result)


def cache_maker(sources: Sources, types: Types, tail: int, limits: Limits) -> CacheMaker:
    def make(
        ops: Sequence[Op], backend: Backend, layers: Sequence[int]
    ) -> PagedCache | RecentCache:
        if sources.model.embedder:
            return RecentCache(0)

        def encoding(codec: str, head_dim: int, values: bool) -> Encoding:
            return sources.registry.encoding(codec, head_dim, backend.name, values)

        def codecs(own: int) -> tuple[str, str]:
            if not layers:
                return "f16", "f16"
            return types[layers[own], KEYS], types[layers[own], VALUES]

        return paged_cache(
            ops,
            backend,
            limits,
            codecs=codecs,
            encoding=encoding,
            pages=max(0, (limits.context - 1 - tail) // PAGE_TOKENS),  # What the last token reads.
            tail=tail,
        )

    return make


def _limits(model: Model, settings: Settings, backend: Backend) -> Limits:
    if model.embedder:
        return model.embedder.limits(settings)
    context = settings["ctx_size"] or model.trained_context
    rows, logit_rows = (
        (DEVICE_ROWS, DEVICE_LOGIT_ROWS) if backend.discrete else (HOST_ROWS, HOST_LOGIT_ROWS)
    )
    sliding = (op for op in model.graph.ops if isinstance(op, Attention) and op.window and op.store)
    if sum(4 * op.k.width for op in sliding) > MANY_SLIDING_BYTES:
        rows = HOST_ROWS
    rows = min(settings["ubatch_size"] or rows, settings["batch_size"], context)
    slots = max(settings["parallel"], 1)
    return Limits(slots, context, rows, 1 + settings["spec_draft_n_max"], min(logit_rows, rows))


def _strategies(
    sources: Sources, settings: Settings, limits: Limits, backend: Backend
) -> dict[str, StrategyPlan]:
    if sources.model.embedder:
        return {}
    registry = sources.registry

    def describe(file: ModelFile) -> Model:  # The target's RoPE flags are not a drafter's.
        return negotiation.describe(registry, file, registry.settings())

    context = StrategyContext(
        settings,
        sources.model,
        sources.vocabulary,
        limits,
        sources.draft_file,
        architectures=tuple(registry.architectures),
        describe=describe,
        ops=backend.ops,
    )
    plans = negotiation.plan_strategies(negotiation.choose_strategies(registry, context), context)
    if settings["spec_draft_model"] and not any(plan.program for plan in plans.values()):
        file, models = sources.draft_file, ", ".join(registry.architectures)
        advice = registry.way_out(file.architecture if file else hints.SAFETENSORS_DRAFTER, ())
        raise ConfigError(
            f"No strategy can use {settings['spec_draft_model']} as a drafter. "
            + (advice or f"A draft model is a GGUF file whose architecture is one of {models}.")
        )
    return plans
