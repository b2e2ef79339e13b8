"""Storing keys, sealing pages, and attention."""

from __future__ import annotations

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Encoding, PagedCache

from ..gpu import Buffer, Launch, groups
from ..resources import Resources
from .context import Matrix, Pass, Seal

QUERY_GAP = 32
UNLIMITED = 1 << 30  # Tokens. Kernels subtract it from a cache index without overflow.
SHORT_WINDOW = 4096  # Up to this, a sliding window is split at every page.


def store_keys(work: Pass, op: ops.StoreKeys) -> None:
    _store(work, op, work.scratch("queries", 0, 0))


def attend(work: Pass, op: ops.Attention) -> None:
    (cache, layer), shape, tables = work.resources.locate(op.layer), work.shape, work.tables
    queries = work.scratch("queries", shape.rows, op.heads * op.head_dim // 2)  # Of halves.
    _store(work, op, queries)

    group, span = op.heads // op.kv_heads, min(op.window or UNLIMITED, UNLIMITED)
    by_page = span <= SHORT_WINDOW and not shape.prefill
    splits = groups(span + shape.longest - 2, PAGE_TOKENS) + 1 if by_page else shape.splits
    capacity = shape.rows * group + shape.segments * QUERY_GAP
    sums = work.scratch("sums", splits * op.kv_heads * capacity, op.head_dim)
    totals = work.scratch("totals", sums.rows, 2)
    sizes = (1, 2, 4) if op.head_dim <= 128 else (1, 2)  # What threadgroup memory has room for.
    tiles = next((size for size in sizes if 8 * size >= shape.longest * group), sizes[-1])
    splitting = cache.arguments | {"group": group, "capacity": capacity, "splits": splits}
    splitting |= {"by_page": by_page, "span": span, "causal": op.causal}
    kind = work.resources.program.cache
    tail, recent = (
        (kind.tail, UNLIMITED) if isinstance(kind, PagedCache) else (UNLIMITED, kind.tokens)
    )
    rule = {
        "tail": min(tail, UNLIMITED),
        "recent": min(recent, UNLIMITED),
        "most_pages": tables.most_pages,
        "scale": float(op.scale),
    }
    work.launch(
        cache.library("attention.metal", reads_pages=True, TILES=tiles),
        "attend",
        (groups(shape.longest * group, 8 * tiles), op.kv_heads, shape.segments * splits),
        128,
        splitting | rule,
        queries=queries,
        window=cache.window(layer),
        pages=cache.pages[layer],
        segments=tables.segments,
        rows=tables.rows,
        lists=tables.lists,
        page_ids=tables.page_ids[cache.layout],
        sums=sums,
        totals=totals,
    )
    size, signs = _basis(work, cache.layout.values)
    output = {"has_sinks": op.sink_logits is not None, "gated": op.gated, "value_basis": size}
    work.launch(
        *(cache.library("heads.metal"), "merge_splits", (shape.rows, op.heads), 32),
        splitting | output,
        sums=sums,
        totals=totals,
        q=work.values[op.q],
        sink_logits=work.weights.vector(op.sink_logits),
        value_signs=signs,
        segments=tables.segments,
        rows=tables.rows,
        out=work.define(op.out, shape.rows),
    )


def seal(resources: Resources, program_layer: int, entries: range) -> Launch:
    (cache, layer), seals = resources.locate(program_layer), resources.tables.seals
    return Launch(
        cache.library("seal.metal", reads_pages=True),
        "seal_pages",
        (cache.layout.kv_heads, 2, len(entries)),
        PAGE_TOKENS,
        cache.arguments | {"first_seal": entries.start},
        {"seals": seals, "window": cache.window(layer), "pages": cache.pages[layer]},
    )


def _store(work: Pass, op: ops.StoreKeys, queries: Matrix) -> None:
    (cache, layer), rows = work.resources.locate(op.layer), work.shape.rows
    attention, layout = op if isinstance(op, ops.Attention) else None, cache.layout
    heads, query_norm = (attention.heads, attention.query_norm) if attention else (0, None)
    stores = not attention or attention.store
    pairs = len(op.rope.frequencies) if op.rope else 0
    rotations = key_scales = query_scales = None
    if op.rope:
        rotations = work.rotations[op.rope] = work.scratch(op.rope, rows, 2 * pairs).buffer
    if attention and (scale := attention.position_scale):
        query_scales = work.query_scales[scale] = work.scratch(scale, rows, 1).buffer
    if layout.key_scales is not None:
        name = "key scales", op.layer
        key_scales = work.resources.scratch.constant(name, layout.key_scales[layer])
    key_basis, key_signs = _basis(work, layout.keys)
    value_basis, value_signs = _basis(work, layout.values)
    first_head = 0 if stores else 2 * op.kv_heads
    arguments = {
        "first_head": first_head,
        "heads": heads,
        "query_pitch": attention.q.width // heads if attention else 0,
        "norms_queries": query_norm is not None,
        "norms_keys": op.key_norm is not None,
        "norms_values": op.value_norm,
        "epsilon": float(op.epsilon),
        "pairs": pairs,
        "adjacent": bool(op.rope and op.rope.adjacent),
        "has_scales": key_scales is not None,
        "scales_queries": query_scales is not None,
        "key_basis": key_basis,
        "value_basis": value_basis,
    }
    grid = rows, 2 * op.kv_heads + heads - first_head
    work.launch(
        *(cache.library("heads.metal"), "store_heads", grid, 32, cache.arguments | arguments),
        q=work.values[attention.q] if attention else None,
        k=work.values[op.k] if stores else None,
        v=work.values[op.v] if stores else None,
        query_gains=work.weights.vector(query_norm),
        key_gains=work.weights.vector(op.key_norm),
        rotations=rotations,
        key_scales=key_scales,
        query_scales=query_scales,
        key_signs=key_signs,
        value_signs=value_signs,
        segments=work.tables.segments,
        rows=work.tables.rows,
        window=cache.window(layer),
        queries=queries,
    )
    if stores:
        work.steps.append(Seal(op.layer))


def _basis(work: Pass, encoding: Encoding | None) -> tuple[int, Buffer | None]:
    basis = encoding.format.basis if encoding else None
    if basis is None:
        return 0, None
    signs = np.concatenate([basis.signs_before, basis.signs_after], dtype=np.float32)
    return basis.size, work.resources.scratch.constant(encoding, signs)
