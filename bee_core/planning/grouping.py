"""Sorting a graph's cache layers into groups."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.backend import CACHE_GROUPS, Backend
from ..contracts.ops import Attention, Op, StoreKeys
from ..contracts.program import CacheGroup, Encoding, Limits, PagedCache, Program
from .cache_layout import ring_pages

ANY_HEAD_SIZE = 128  # For a graph without cache layers, whose codecs are never used.


def reaches(ops: Iterable[Op]) -> dict[int, int]:
    """The longest window of each cache layer that only sliding attention reads."""
    furthest = defaultdict[int, float](float)
    for op in ops:
        if isinstance(op, Attention):
            furthest[op.layer] = max(furthest[op.layer], op.window or math.inf)
    return {layer: int(window) for layer, window in furthest.items() if window < math.inf}


def paged_cache(
    ops: Sequence[Op],
    backend: Backend,
    limits: Limits,
    *,
    codecs: Callable[[int], tuple[str, str]],
    encoding: Callable[[str, int, bool], Encoding],
    pages: int,
    tail: int,
) -> PagedCache:
    """`codecs` names a layer's cache types, and `encoding` resolves one, for a head size and for
    keys or values."""
    encoding = functools.cache(encoding)
    shapes = {op.layer: (op.kv_heads, op.head_dim) for op in ops if isinstance(op, StoreKeys)}
    windows = reaches(ops)

    def sliding(layer: int) -> int | None:
        """Where rings are smaller than the pool, as they are not in a short context."""
        if CACHE_GROUPS not in backend.features or layer not in windows:
            return None
        window = windows[layer]
        return window if limits.slots * ring_pages(window, limits) < pages else None

    alike = defaultdict(list)
    for layer in sorted(shapes):
        alike[shapes[layer], codecs(layer), sliding(layer)].append(layer)
    groups = tuple(
        CacheGroup(
            layers=tuple(layers),
            keys=encoding(keys, head_dim, False),
            values=encoding(values, head_dim, True),
            sliding=window,
        )
        for ((_, head_dim), (keys, values), window), layers in alike.items()
    )
    if not groups:
        keys, values = codecs(0)
        return PagedCache(
            encoding(keys, ANY_HEAD_SIZE, False), encoding(values, ANY_HEAD_SIZE, True), pages, tail
        )
    first = groups[0]
    plain = len(groups) == 1 and not first.sliding
    return PagedCache(first.keys, first.values, pages, tail, groups=() if plain else groups)


def with_key_scales(program: Program, scales: Sequence[Floats] | Floats) -> Program:
    """`scales` has each cache layer's [kv_heads, head_dim]."""
    cache = program.cache
    if not isinstance(cache, PagedCache):
        return program
    groups = tuple(
        attrs.evolve(group, key_scales=np.stack([scales[layer] for layer in group.layers]))
        for group in program.cache_groups()
    )
    if cache.groups:
        cache = attrs.evolve(cache, groups=groups)
    elif groups:
        cache = attrs.evolve(cache, key_scales=groups[0].key_scales)
    return attrs.evolve(program, cache=cache)
