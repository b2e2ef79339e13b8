"""Storing keys, sealing pages, and attention."""

from __future__ import annotations

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.codec import PAGE_TOKENS

from ..gpu import Buffer, Launch, groups
from ..state import KeyValueCache
from ..tables import Tables
from .context import Matrix, Pass, Seal

KEYS, VALUES = 0, 1
QUERY_GAP = 32
UNLIMITED = 1 << 30  # Tokens. Kernels subtract it from a cache index without overflow.


def store_keys(work: Pass, op: ops.StoreKeys) -> None:
    _store(work, op, None)


def attend(work: Pass, op: ops.Attention) -> None:
    cache, shape, tables = _cache(work), work.shape, work.tables
    queries = work.scratch("queries", shape.rows, op.heads * op.head_dim // 2)  # Of halves.
    _store(work, op, queries)

    group = op.heads // op.kv_heads
    capacity = shape.rows * group + shape.segments * QUERY_GAP
    sums = work.scratch("sums", shape.splits * op.kv_heads * capacity, op.head_dim)
    totals = work.scratch("totals", sums.rows, 2)
    sizes = (1, 2, 4) if op.head_dim <= 128 else (1, 2)  # What threadgroup memory has room for.
    tiles = next((size for size in sizes if 8 * size >= shape.longest * group), sizes[-1])
    splitting = cache.arguments | {"group": group, "capacity": capacity, "splits": shape.splits}
    rule = {
        "tail": min(cache.paged.tail, UNLIMITED) if cache.paged else UNLIMITED,
        "recent": min(getattr(work.resources.program.cache, "tokens", UNLIMITED), UNLIMITED),
        "span": min(op.window or UNLIMITED, UNLIMITED),
        "causal": op.causal,
        "scale": float(op.scale),
    }
    work.launch(
        cache.library("attention.metal", reads_pages=True, TILES=tiles),
        "attend",
        (groups(shape.longest * group, 8 * tiles), op.kv_heads, shape.segments * shape.splits),
        128,
        splitting | rule,
        queries=queries,
        window=cache.window(op.layer),
        pages=cache.pages[op.layer],
        segments=tables.segments,
        rows=tables.rows,
        lists=tables.lists,
        sums=sums,
        totals=totals,
    )
    size, signs = _basis(work, VALUES)
    work.launch(
        *(cache.library("heads.metal"), "merge_splits", (shape.rows, op.heads), 32),
        splitting | {"causal": op.causal, "gated": op.gated, "value_basis": size},
        sums=sums,
        totals=totals,
        q=work.values[op.q],
        value_signs=signs,
        segments=tables.segments,
        rows=tables.rows,
        out=work.define(op.out, shape.rows),
    )


def seal(cache: KeyValueCache, tables: Tables, layer: int, entries: range) -> Launch:
    return Launch(
        cache.library("seal.metal", reads_pages=True),
        "seal_pages",
        (cache.kv_heads, 2, len(entries)),
        PAGE_TOKENS,
        cache.arguments | {"first_seal": entries.start},
        {"seals": tables.seals, "window": cache.window(layer), "pages": cache.pages[layer]},
    )


def _store(work: Pass, op: ops.StoreKeys, queries: Matrix | None) -> None:
    cache, rows = _cache(work), work.shape.rows
    attention = op if isinstance(op, ops.Attention) else None
    heads, query_norm = (attention.heads, attention.query_norm) if attention else (0, None)
    pairs = len(op.rope.frequencies) if op.rope else 0
    if op.rope:
        work.rotations[op.rope] = work.scratch(op.rope, rows, 2 * pairs).buffer
    scales = None
    if cache.paged and cache.paged.key_scales is not None:
        scales = work.resources.scratch.constant(
            ("key scales", op.layer), cache.paged.key_scales[op.layer]
        )
    (key_basis, key_signs), (value_basis, value_signs) = _basis(work, KEYS), _basis(work, VALUES)
    arguments = {
        "heads": heads,
        "query_pitch": attention.q.width // heads if attention else 0,
        "norms_queries": query_norm is not None,
        "norms_keys": op.key_norm is not None,
        "epsilon": float(op.epsilon),
        "pairs": pairs,
        "adjacent": bool(op.rope and op.rope.adjacent),
        "has_scales": scales is not None,
        "key_basis": key_basis,
        "value_basis": value_basis,
    }
    work.launch(
        *(cache.library("heads.metal"), "store_heads", (rows, 2 * op.kv_heads + heads), 32),
        cache.arguments | arguments,
        q=work.values[attention.q] if attention else None,
        k=work.values[op.k],
        v=work.values[op.v],
        query_gains=work.weights.vector(query_norm),
        key_gains=work.weights.vector(op.key_norm),
        rotations=work.rotations[op.rope] if op.rope else None,
        key_scales=scales,
        key_signs=key_signs,
        value_signs=value_signs,
        segments=work.tables.segments,
        rows=work.tables.rows,
        window=cache.window(op.layer),
        queries=queries or work.scratch("queries", 0, 0),
    )
    work.steps.append(Seal(op.layer))


def _cache(work: Pass) -> KeyValueCache:
    assert work.resources.cache
    return work.resources.cache


def _basis(work: Pass, side: int) -> tuple[int, Buffer | None]:
    basis = _cache(work).bases[side]
    if basis is None:
        return 0, None
    signs = np.concatenate([basis.signs_before, basis.signs_after])
    return basis.size, work.resources.scratch.constant(("signs", side), signs)
