"""Making a run fit its memory: choose what the user left unstated, and advise on the rest."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from ..contracts.errors import ConfigError
from ..contracts.ops import Experts
from ..contracts.program import PagedCache
from ..logs import get_logger
from ..plugins import hints
from . import mixture
from .blueprint import Blueprint
from .memory_plan import MIB, MemoryPlan, Room, size_text
from .placement import can_stream
from .sources import Sources

log = get_logger("memory")

CONTEXT_STEP = 256
SHORTEST_CONTEXT = 2048  # Shrinking stops here: less would fail most conversations.
SMALL_BATCH = 256
USEFUL_CONTEXT = 16384  # Worth giving up slots for, or moving weights to the host.
# The shares of a machine's memory that an unstated context's pages may take: where a GPU wires
# them, used or not, and where they would push out weights that page from disk.
WIRED_SHARE, SHARE_BESIDE_PAGING = 1 / 8, 1 / 32
PLACEMENT_OPTIONS = ("cpu_moe", "n_cpu_moe", "override_tensor")


@attrs.frozen(eq=False)
class Fitted:
    blueprint: Blueprint
    plan: MemoryPlan
    shrunk: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        return self.shrunk + self.plan.notes

    @property
    def mixture_note(self) -> str:
        """A sentence on what `auto` took, if it was asked for."""
        settings, types = self.blueprint.settings, self.blueprint.cache_types
        if not mixture.is_mixed(settings) or not self.blueprint.program.cache_groups():
            return ""
        return f"Layers at --cache-bits {settings['cache_bits']:g}: {mixture.summary(types)}."


class Fitter:
    def __init__(self, asked: Blueprint, room: Room) -> None:
        self._asked = asked
        self._sources = asked.sources
        self._room = room

    def fit(self) -> Fitted:
        """The run as asked for, with what was left unstated made to fit."""
        return self._with_expert_cache(self._fit_streaming())

    def _with_expert_cache(self, fitted: Fitted) -> Fitted:
        """`auto` takes what the rest leaves."""
        settings = fitted.blueprint.settings
        if settings["moe_cache_mib"] != "auto" or not fitted.blueprint.placement.slots:
            return fitted
        sized, spare = Fitter(fitted.blueprint, self._room), settings["fit_target"] * MIB
        sizes = range(0, int(self._room.device - fitted.plan.total.device) // MIB)
        mib = _last(sizes, lambda mib: sized._try(moe_cache_mib=mib).plan.leaves(spare))
        return attrs.evolve(sized._try(moe_cache_mib=mib or 0), shrunk=fitted.shrunk)

    def _fit_streaming(self) -> Fitted:
        """Layers that --gpu-layers leaves out prefill on the card only if that costs no context."""
        settings, layers = self._asked.settings, len(self._sources.model.layer_outputs)
        partial = settings["gpu_layers"] in range(layers) and can_stream(self._asked.backend)
        if not partial or "op_offload" in settings.stated or not settings["op_offload"]:
            return self._fit_slots()
        whole = self.varied(op_offload=False)._fit_slots()
        streaming = Fitter(whole.blueprint, self._room)._try(op_offload=True)
        if streaming.plan.leaves(settings["fit_target"] * MIB):
            return attrs.evolve(streaming, shrunk=whole.shrunk)
        note = (
            "The card has no room for the cache of the layers on the CPU, so they prefill there "
            "too. A lower --gpu-layers or a smaller cache may read prompts many times faster."
        )
        return attrs.evolve(whole, shrunk=(*whole.shrunk, note))

    def _fit_slots(self) -> Fitted:
        settings, slots = self._asked.settings, self._asked.limits.slots
        context = settings["ctx_size"] or self._at_most(USEFUL_CONTEXT)

        def useful(fitted: Fitted) -> bool:
            return fitted.plan.fits and fitted.blueprint.limits.context >= context

        fitted = self._fit_bits()
        if useful(fitted) or not settings["fit"] or "parallel" in settings.stated:
            return fitted
        # Each slot has its own sliding window and recurrent state, which can outweigh the pages.
        while slots := slots // 2:
            fewer = self.varied(parallel=slots)._fit_bits()
            if useful(fewer):
                note = f"Requests run {slots} at a time, to leave memory for context (--parallel)."
                return attrs.evolve(fewer, shrunk=(note, *fewer.shrunk))
        return fitted

    def _fit_bits(self) -> Fitted:
        settings = self._asked.settings
        if not mixture.is_mixed(settings) or settings["cache_bits"]:
            return self._fit_sizes()
        least = mixture.least_bits(settings)
        fitted = self.varied(cache_bits=least)._fit_sizes()
        sized, spare = Fitter(fitted.blueprint, self._room), settings["fit_target"] * MIB

        def affordable(index: int) -> bool:
            """Beyond ample bits, more are not worth the last free memory, or paging weights."""
            bits = mixture.BUDGETS[index]
            plan = sized._try(cache_bits=bits).plan
            if bits <= mixture.AMPLE_BITS:
                return plan.fits
            roomy = plan.leaves(spare) and plan.host_bytes + spare <= self._room.host
            return roomy and bool(settings["ctx_size"] or sized._modest(cache_bits=bits))

        most = mixture.BUDGETS[_last(range(len(mixture.BUDGETS)), affordable) or 0]
        return attrs.evolve(sized._try(cache_bits=max(least, most)), shrunk=fitted.shrunk)

    def _fit_sizes(self) -> Fitted:
        settings = self._asked.settings
        asked = self._try()
        if not settings["fit"] or (asked.plan.fits and settings["ctx_size"]) or self._modest():
            return asked
        shortest = {"ctx_size": settings["ctx_size"] or self._at_most(SHORTEST_CONTEXT)}
        smallest = shortest | {"ubatch_size": settings["ubatch_size"] or SMALL_BATCH}
        changes = next((each for each in (shortest, smallest) if self._fits(**each)), None)
        changes = changes or self._placement()
        if changes is None:
            return self._try(**smallest)  # So that the shortfall is not that of an unasked context.
        if not settings["ctx_size"]:
            longest = self._longest_context(self._modest, **changes)
            changes["ctx_size"] = max(longest or 0, changes["ctx_size"])
        fitted = self._try(**changes)
        return attrs.evolve(fitted, shrunk=tuple(self._explain(fitted.blueprint)))

    def _at_most(self, context: int) -> int:
        return min(context, self._asked.limits.context)

    def _modest(self, **changes: Any) -> bool:
        """Whether the run leaves the machine room, as one that nobody asked for should."""
        fitted = self._try(**changes)
        plan, program = fitted.plan, fitted.blueprint.program
        spare: int = fitted.blueprint.settings["fit_target"] * MIB
        pages = program.cache.pages if isinstance(program.cache, PagedCache) else 0
        share = pages * program.page_bytes() / self._room.machine
        if plan.shared and plan.host_bytes + spare > self._room.host:
            return plan.leaves(spare) and share <= SHARE_BESIDE_PAGING
        wired = plan.shared and plan.kv_cache.device
        return plan.leaves(spare) and not (wired and share > WIRED_SHARE)

    def _placement(self) -> dict[str, Any] | None:
        """The least that a card can leave to the host: experts first, and then whole layers."""
        settings, model = self._asked.settings, self._sources.model
        stated = settings["gpu_layers"] != "auto" or any(settings[n] for n in PLACEMENT_OPTIONS)
        if stated or not self._asked.backend.discrete:
            return None
        layers = len(model.layer_outputs)
        options: list[dict[str, Any]] = []
        if any(isinstance(op, Experts) for op in model.graph.ops):
            options += [{"n_cpu_moe": count} for count in range(1, layers + 1)]
        if not settings["ctx_size"]:  # Whoever states a context would rather hear of smaller types.
            experts = options[-1] if options else {}
            options += [experts | {"gpu_layers": count} for count in range(layers - 1, 0, -1)]
        context = {"ctx_size": settings["ctx_size"] or self._at_most(USEFUL_CONTEXT)}
        limit: float = self._room.device - settings["fit_target"] * MIB

        def card_holds(option: dict[str, Any]) -> bool:
            return self._try(**option).plan.total.device <= limit

        for streaming in (settings["op_offload"], False):
            tried = [context | option | {"op_offload": streaming} for option in options]
            try:
                first = bisect.bisect_left(tried, True, key=card_holds)
            except ConfigError:  # The backend cannot hand over to the host.
                return None
            if first < len(tried):
                return tried[first] if self._fits(**tried[first]) else None
        return None

    def _explain(self, chosen: Blueprint) -> Iterator[str]:
        asked, settings = self._asked, chosen.settings
        layers = len(self._sources.model.layer_outputs)
        if (count := settings["n_cpu_moe"]) != asked.settings["n_cpu_moe"]:
            yield (
                f"The experts of {count} of {layers} layers run on the CPU, to fit the GPU's "
                f"memory (--n-cpu-moe {count})."
            )
        if (count := settings["gpu_layers"]) != asked.settings["gpu_layers"]:
            yield (
                f"Only {count} of {layers} layers fit the GPU (--gpu-layers {count}). The rest run "
                "on the CPU, which is much slower than a smaller quantisation would be."
            )
        if settings["ubatch_size"] != asked.settings["ubatch_size"]:
            yield f"Prompts are read {SMALL_BATCH} tokens at a time, to fit memory."
        if chosen.limits.context < asked.limits.context:
            yield (
                f"The context is {chosen.limits.context} tokens, not the trained "
                f"{asked.limits.context}, to leave memory free. `bee plan` shows what --ctx-size "
                "and other cache types allow."
            )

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
        plan = fitted.plan
        nbytes = plan.weights.device if plan.total.device > plan.room.device else plan.weights.total
        weights = f"Its weights alone take {size_text(nbytes)}"
        return f"{weights}, and no context fits beside them. Use a smaller model or quantisation."

    def remedies(self, fitted: Fitted) -> Iterator[str]:
        """Flags that were each tried, and fit."""
        settings, limits = fitted.blueprint.settings, fitted.blueprint.limits
        if context := self._longest_context(self._fits):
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
            whole = self.varied(op_offload=False)
            count = _last(
                counts, lambda n: whole._try(gpu_layers=n).plan.total.device <= self._room.device
            )
            if count and whole._fits(gpu_layers=count):
                yield f"--gpu-layers {count}"

    def _longest_context(self, holds: Callable[..., bool], **changes: Any) -> int | None:
        asked = self._asked.limits.context
        contexts = [*range(CONTEXT_STEP, asked, CONTEXT_STEP), asked]
        return _last(contexts, lambda context: holds(**{**changes, "ctx_size": context}))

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

    def longest_context(self) -> int:
        """The longest that could be stated, or 0."""
        return self._longest_context(self._fits, op_offload=False) or 0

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
