"""Storing keys, sealing pages, attending, and keeping an accepted path."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Encoding

from ..attention_kernels import Variant
from ..formats import blocks, round_up
from ..launches import Launch, Module, Pointer, Work
from ..state import GroupCache
from ..varying import SHAPE, Size, Varying, varying
from .context import Pass
from .lookahead import NO_LOOKAHEAD

PROMPT_TEAMS, SEAL_WARPS = 4, 8
NO_WINDOW = 2**30


class Layer:
    """Where an op's cache layer is."""

    def __init__(self, step: Pass, op: ops.StoreKeys) -> None:
        resources = step.resources
        self.layout, self.index = resources.layout.locate(op.layer)
        self.group = resources.layout.groups.index(self.layout)
        self.cache, self.splitting = resources.caches[self.group], resources.splittings[self.group]
        self.shape = SHAPE.part("groups").item(self.group)

    def queries(self, prompts: bool) -> Varying:
        return self.shape.part("prompts" if prompts else "replies")

    def on_heads(
        self, kernel: str, prompts: bool, heads: int, arguments: tuple[Any, ...]
    ) -> Launch:
        """A launch of kernels/heads.cu, for the rows of prompts or for those of replies."""
        teams, team = (PROMPT_TEAMS, 32) if prompts else (1, round_up(self.layout.head_dim, 32))
        module = self.cache.module("heads.cu", PROMPTS=int(prompts))
        grid = self.queries(prompts).part("rows"), blocks(heads, teams)
        arguments = (*arguments, NO_LOOKAHEAD)
        return Launch(module, kernel, grid, teams * team, arguments, idle=not prompts)


def store_keys(step: Pass, op: ops.StoreKeys, queries: Pointer | None = None) -> Iterator[Work]:
    layer, floats = Layer(step, op), step.weights.floats
    q, query_norm, heads, pitch, stores, position = None, None, 0, 0, True, (0.0, 0)
    if isinstance(op, ops.Attention):
        q, query_norm, stores = step.floats(op.q), floats(op.query_norm), op.store
        heads, pitch = op.heads, op.head_dim * (1 + op.gated)
        if op.position_scale:
            position = float(op.position_scale.strength), op.position_scale.interval
    k, v = (step.floats(op.k), step.floats(op.v)) if stores else (None, None)
    scales = layer.layout.key_scales
    projections = (
        *(q, k, v, query_norm, floats(op.key_norm) if stores else None),
        None if scales is None else step.constant(scales[layer.index]),
        *(heads, pitch, op.value_norm, float(op.epsilon), *position),
    )
    bases = _basis(step, layer.layout.keys), _basis(step, layer.layout.values)
    target = layer.cache.window, queries, layer.index
    turns, count = (_rope(step, op.rope), bases), heads + 2 * op.kv_heads if stores else heads
    for prompts in (True,) if step.prefill else (False, True):
        first_row = layer.queries(prompts).part("first_row")
        arguments = (step.resources.tables, projections, *turns, *target, first_row)
        yield layer.on_heads("prepare_heads", prompts, count, arguments)
    if stores and layer.layout.keys:
        seals, layers = layer.shape.part("seals"), range(layer.index, layer.index + 1)
        yield seal(layer.cache, step.table(seals), seals.part("entries"), layers)


def attention(step: Pass, op: ops.Attention) -> Iterator[Work]:
    layer = Layer(step, op)
    splitting = layer.splitting
    queries = step.temporary(2 * step.most_rows * op.out.width)
    yield from store_keys(step, op, queries)

    cache, sink = layer.cache, step.sink(op.out)
    room = [step.temporary(n * splitting.capacity) for n in (8 * op.heads, 4 * op.out.width)]
    sees = cache.tail, layer.layout.reach, min(op.window or NO_WINDOW, NO_WINDOW), op.causal
    gates = step.floats(op.q) if op.gated else None
    finish = _basis(step, layer.layout.values, inverse=True), step.weights.floats(op.sink_logits)

    def attend(prompts: bool, near_splits: int, far_modulus: Size) -> Iterator[Work]:
        shape = layer.queries(prompts)
        near, far, far_splits, most = map(shape.part, ("near", "far", "far_splits", "most"))
        partials = (*room, near_splits + far_splits, shape.part("first_row"))
        job = (
            *(step.table(SHAPE.part("lists")), step.resources.tables, queries),
            *(cache.window, cache.pages, partials),
            (step.table(near), near.part("entries"), near_splits, near_splits),
            (step.table(far), far.part("entries"), far_modulus, far_splits),
            *(
                *sees,
                layer.group,
                layer.index,
                op.heads // op.kv_heads,
                op.scale * math.log2(math.e),
            ),
        )
        per_head = near.part("entries") * near_splits + far.part("entries") * far_splits
        kernel = splitting.kernel(prompts)
        variant = varying(kernel.variant, most)
        yield Launch(
            varying(_attention_module, cache, kernel.file, variant),
            "attend",
            (per_head * op.kv_heads,),
            variant.part("threads"),
            (job,),
            varying(splitting.shared_bytes, prompts, most, per_head * op.kv_heads),
        )
        joining = (partials, *finish, gates, sink, op.heads)
        yield layer.on_heads("join_splits", prompts, op.heads, (joining,))

    if step.prefill:
        yield from attend(True, 1, layer.queries(True).part("far_splits"))
    else:
        yield from attend(False, splitting.near, splitting.far)
        yield from attend(True, 1, splitting.prompt_far)


def _attention_module(cache: GroupCache, file: str, variant: Variant) -> Module:
    return cache.spliced_module(file, **dict(variant.defines))


def seal(cache: GroupCache, seals: Pointer, count: Size, layers: range) -> Launch:
    grid = (2 * cache.layout.kv_heads * PAGE_TOKENS // SEAL_WARPS, count, len(layers))
    arguments = (seals, cache.window, cache.pages, layers.start)
    return Launch(cache.spliced_module("seal.cu"), "seal", grid, 32 * SEAL_WARPS, arguments)


def keep_path(cache: GroupCache, lists: Pointer, walks: Pointer, count: int) -> Launch:
    threads, arguments = round_up(cache.layout.head_dim, 32), (lists, walks, cache.window)
    module = cache.module("heads.cu", PROMPTS=0)
    return Launch(module, "keep_path", (cache.heads, count), threads, arguments)


def _rope(step: Pass, rope: ops.Rope | None) -> tuple[Any, ...]:
    if rope is None:
        return None, None, 0, False, 1.0
    arrays = step.constant(rope.frequencies), step.constant(rope.axes, np.int32)
    return *arrays, len(rope.frequencies), rope.adjacent, float(rope.magnitude)


def _basis(step: Pass, side: Encoding | None, *, inverse: bool = False) -> tuple[Any, ...]:
    basis = side.format.basis if side else None
    if basis is None:
        return None, None, 0
    before, after = step.constant(basis.signs_before), step.constant(basis.signs_after)
    return (after, before, basis.size) if inverse else (before, after, basis.size)
