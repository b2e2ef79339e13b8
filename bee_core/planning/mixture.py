"""Each cache layer's types: those that were named or, for `auto`, a mixture within a budget.

Memory is planned before any weight loads, so the budget alone fixes how many layers get each type,
for a typical spread of sensitivities. The measured ones then choose which layers those are.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

from ..contracts.arrays import Floats
from ..contracts.backend import Backend
from ..contracts.codec import PAGE_TOKENS
from ..contracts.errors import ConfigError
from ..contracts.ops import StoreKeys
from ..contracts.options import Settings
from ..plugins import hints
from ..plugins.negotiation import AUTO
from .grouping import reaches
from .placement import Stage
from .sources import CACHE_TYPE_OPTIONS, Sources

KEYS, VALUES = 0, 1
BUDGETS = tuple(quarters / 4 for quarters in range(8, 65))  # In bits a value: what fitting tries.
AMPLE_BITS = 4.5  # Fewer are taken only for a context that was asked for.
# Of sensitivities among layers, in octaves. Less than is measured, as the ranking is not exact.
SPREAD = 1.0

Types = Mapping[tuple[int, int], str]  # By the model's cache layer, and side.


class _Rung(NamedTuple):
    nbytes: int  # Of one head's page.
    error: float
    codec: str


def is_mixed(settings: Settings) -> bool:
    return any(settings[name] == AUTO for name in CACHE_TYPE_OPTIONS)


def least_bits(settings: Settings) -> float:
    """The budget as stated, or the one from which fitting works upwards."""
    return settings["cache_bits"] or (BUDGETS[0] if settings["ctx_size"] else AMPLE_BITS)


def planned_types(sources: Sources, settings: Settings, backend: Backend) -> Types:
    types = _named(sources, settings)
    mixed = [place for place, name in types.items() if name == AUTO]
    ladder = functools.cache(functools.partial(_ladder, sources, backend))
    spare, steps = 0.0, []
    for kind, places in _alike(sources, mixed).items():
        side, heads, head_dim = kind[:3]
        rungs = ladder(head_dim, side)
        for rank, place in enumerate(places):
            octaves = NormalDist(0, SPREAD).inv_cdf(1 - (rank + 0.5) / len(places))
            types[place] = rungs[0].codec
            spare += heads * head_dim * PAGE_TOKENS * least_bits(settings) / 8
            spare -= heads * rungs[0].nbytes
            for low, high in itertools.pairwise(rungs):
                cost = heads * (high.nbytes - low.nbytes)
                steps.append((2**octaves * (low.error - high.error) / cost, cost, place, high))
    for _, cost, place, rung in sorted(steps, reverse=True):  # The most gain for a byte first.
        spare -= cost
        if spare < 0:
            break
        types[place] = rung.codec
    return types


def ranked_types(
    sources: Sources, settings: Settings, planned: Types, stages: Sequence[Stage], harm: Floats
) -> Types:
    """The planned types, exchanged among layers of equal cost so that the most harmed gain."""
    types = dict(planned)
    mixed = [place for place, name in _named(sources, settings).items() if name == AUTO]
    for places in _alike(sources, mixed, stages).values():  # These were planned best first.
        by_harm = sorted(places, key=lambda place: -harm[place])
        types.update(zip(by_harm, (planned[place] for place in places), strict=True))
    return types


def summary(types: Types) -> str:
    """As in `keys 20 turbo4 + 10 kvarn5, values 30 turbo4`."""

    def counts(side: int) -> str:
        found = Counter(name for place, name in types.items() if place[1] == side)
        return " + ".join(f"{count} {name}" for name, count in found.most_common())

    return f"keys {counts(KEYS)}, values {counts(VALUES)}"


def _layers(sources: Sources) -> dict[int, StoreKeys]:
    return {op.layer: op for op in sources.model.graph.ops if isinstance(op, StoreKeys)}


def _named(sources: Sources, settings: Settings) -> dict[tuple[int, int], str]:
    windows = reaches(sources.model.graph.ops)
    return {
        (layer, side): (layer in windows and settings[f"{option}_swa"]) or settings[option]
        for layer in sorted(_layers(sources))
        for side, option in enumerate(("cache_type_k", "cache_type_v"))
    }


def _alike(
    sources: Sources, places: Sequence[tuple[int, int]], stages: Sequence[Stage] = ()
) -> dict[tuple[int, ...], list[tuple[int, int]]]:
    """Those in which a type takes the same bytes, of the same memory."""
    layers, windows = _layers(sources), reaches(sources.model.graph.ops)
    alike = defaultdict(list)
    for layer, side in places:
        op, held = layers[layer], (layer in stage.layers for stage in stages)
        alike[side, op.kv_heads, op.head_dim, windows.get(layer, 0), *held].append((layer, side))
    return alike


def _ladder(sources: Sources, backend: Backend, head_dim: int, side: int) -> list[_Rung]:
    """The types that are worth their bytes, smallest first. Each step gains less than the last."""

    def runnable() -> Iterator[_Rung]:
        registry = sources.registry
        for name, error in hints.MIXED_CACHES.items():
            if name in registry.codecs and registry.runs(name, backend.name):
                with contextlib.suppress(ConfigError):  # It cannot store heads of this size.
                    page = registry.codecs[name].format_for(head_dim, values=side == VALUES)
                    yield _Rung(page.nbytes, error, name)

    rungs = sorted(runnable())
    ladder = rungs[:1]
    while larger := [rung for rung in rungs if rung.nbytes > ladder[-1].nbytes]:
        last = ladder[-1]
        ladder.append(min(larger, key=lambda r: (r.error - last.error) / (r.nbytes - last.nbytes)))
    return ladder
