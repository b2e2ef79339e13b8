"""Storing keys, sealing pages, attending, and keeping an accepted path."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.codec import PAGE_TOKENS

from ..formats import round_up
from ..launches import Buffer, Launch, Pointer, Work
from ..state import KeyValueCache
from .context import Pass

SEAL_WARPS = 8
NO_WINDOW = 2**30


def store_keys(step: Pass, op: ops.StoreKeys, queries: Pointer | None = None) -> Iterator[Work]:
    cache, floats = _cache(step), step.weights.floats
    q, query_norm, heads, pitch = None, None, 0, 0
    if isinstance(op, ops.Attention):
        q, query_norm = step.floats(op.q), floats(op.query_norm)
        heads, pitch = op.heads, op.head_dim * (1 + op.gated)
    projections = (
        *(q, step.floats(op.k), step.floats(op.v), query_norm, floats(op.key_norm)),
        *(_key_scales(step, op.layer), heads, pitch, float(op.epsilon)),
    )
    turns = (_rope(step, op.rope), _basis(step, "keys"), _basis(step, "values"))
    yield Launch(
        cache.module("heads.cu"),
        "prepare_heads",
        (step.rows, heads + 2 * op.kv_heads),
        round_up(op.head_dim, 32),
        (step.table("rows"), projections, *turns, cache.window, queries, op.layer),
    )
    if step.shape.seals:
        yield seal(cache, step.table("seals"), step.shape.seals, range(op.layer, op.layer + 1))


def attention(step: Pass, op: ops.Attention) -> Iterator[Work]:
    cache, splitting, shape = _cache(step), step.resources.splitting, step.shape
    assert splitting is not None
    queries = step.temporary(2 * step.rows * op.out.width)
    yield from store_keys(step, op, queries)

    near_splits = 1 if shape.prefill else splitting.near
    far_modulus = shape.far_splits if shape.prefill else splitting.far
    partials = (
        step.temporary(8 * splitting.capacity * op.heads),
        step.temporary(4 * splitting.capacity * op.out.width),
        near_splits + shape.far_splits,
    )
    tail = cache.paged.tail if cache.paged else -1
    job = (
        *(step.resources.tables, step.table("rows"), queries, cache.window, cache.pages, partials),
        (step.table("near_tiles"), shape.near_tiles, near_splits, near_splits),
        (step.table("far_tiles"), shape.far_tiles, far_modulus, shape.far_splits),
        *(tail, cache.reach, min(op.window or NO_WINDOW, NO_WINDOW), op.causal),
        *(op.layer, op.heads // op.kv_heads, op.scale * math.log2(math.e)),
    )
    variant = splitting.variant(shape.queries)
    defines = {name.upper(): value for name, value in variant._asdict().items()}
    module = cache.spliced_module("attention.cu", TILE=splitting.tile, **defines)
    per_head = shape.near_tiles * near_splits + shape.far_tiles * shape.far_splits
    grid, shared_bytes = (per_head * op.kv_heads,), splitting.shared_bytes(shape.queries)
    yield Launch(module, "attend", grid, 32 * variant.warps, (job,), shared_bytes)

    gates = step.floats(op.q) if op.gated else None
    yield Launch(
        cache.module("heads.cu"),
        "join_splits",
        (step.rows, op.heads),
        round_up(op.head_dim, 32),
        (partials, _basis(step, "values", inverse=True), gates, step.sink(op.out), shape.prefill),
    )


def seal(cache: KeyValueCache, seals: Pointer, count: int, layers: range) -> Launch:
    grid = (2 * cache.kv_heads * PAGE_TOKENS // SEAL_WARPS, count, len(layers))
    arguments = (seals, cache.window, cache.pages, layers.start)
    return Launch(cache.spliced_module("seal.cu"), "seal", grid, 32 * SEAL_WARPS, arguments)


def keep_path(cache: KeyValueCache, tables: Buffer, walks: int) -> Launch:
    grid = (2 * cache.layers * cache.kv_heads, walks)
    threads = round_up(cache.head_dim, 32)
    arguments = (tables, tables, cache.window)
    return Launch(cache.module("heads.cu"), "keep_path", grid, threads, arguments)


def _cache(step: Pass) -> KeyValueCache:
    assert step.resources.cache is not None
    return step.resources.cache


def _rope(step: Pass, rope: ops.Rope | None) -> tuple[Any, ...]:
    if rope is None:
        return None, None, 0, False, 1.0
    frequencies = step.scratch.constant((rope, "frequencies"), rope.frequencies.astype(np.float32))
    axes = step.scratch.constant((rope, "axes"), rope.axes.astype(np.int32))
    return frequencies, axes, len(rope.frequencies), rope.adjacent, float(rope.magnitude)


def _basis(step: Pass, side: str, *, inverse: bool = False) -> tuple[Any, ...]:
    paged = _cache(step).paged
    basis = getattr(paged, side).format.basis if paged else None
    if basis is None:
        return None, None, 0
    before = step.scratch.constant((side, "before"), basis.signs_before.astype(np.float32))
    after = step.scratch.constant((side, "after"), basis.signs_after.astype(np.float32))
    return (after, before, basis.size) if inverse else (before, after, basis.size)


def _key_scales(step: Pass, layer: int) -> Buffer | None:
    paged = _cache(step).paged
    if paged is None or paged.key_scales is None:
        return None
    return step.scratch.constant(("key scales", layer), paged.key_scales[layer].astype(np.float32))
