"""The vision transformer that all families share, in the ordinary op set.

Patches run in merge order: each square that becomes a token is consecutive. Merging is then a
mere reshape of the first graph's result, which the second graph projects.
"""

from __future__ import annotations

import attrs

from bee_core.contracts.ops import Graph, Linear, Mlp, Value
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.models.builder import AttentionBlock, GraphBuilder

from .family import Family
from .projector import Projector


def describe(family: Family) -> Program:
    tokens = family.most_view_tokens
    patches = tokens * family.merge**2
    limits = Limits(1, context=patches, prefill_rows=patches, draft_rows=1, wanted_rows=tokens)
    return Program({"tower": _tower(family), "merger": _merger(family)}, RecentCache(0), limits)


def _tower(family: Family) -> Graph:
    projector = family.projector
    file, graph = projector.file, GraphBuilder(projector.epsilon)
    kernel = projector.patch_kernel("v.patch_embd.weight")
    pixels = graph.input("pixels", kernel.columns)
    x = graph.input("positions", projector.width)
    x = graph.linear(pixels, Linear(kernel, file.optional("v.patch_embd.bias")), x)
    if "v.patch_embd.weight.1" in file.weights:  # For a second frame: a still image repeats.
        x = graph.linear(pixels, Linear(projector.patch_kernel("v.patch_embd.weight.1")), x)

    def norm(x: Value, name: str) -> Value:
        return graph.norm(x, *projector.norm(name), centred=True)

    for block in (f"v.blk.{number}" for number in range(projector.layers)):
        normed, weights = norm(x, f"{block}.ln1"), _attention(projector, block)
        # No key outlives its own layer, so all of them share one layer of cache.
        x = graph.attention(normed, weights, layer=0, rope=family.rope, residual=x, causal=False)
        x = graph.feed_forward(norm(x, f"{block}.ln2"), _mlp(projector, block), residual=x)
    return graph.finish(norm(x, "v.post_ln"))


def _merger(family: Family) -> Graph:
    graph = GraphBuilder()
    merged = graph.input("merged", family.projector.width * family.merge**2)
    # Selecting every row lets the backend size what follows by tokens rather than by patches.
    return graph.finish(family.project(graph, graph.select(merged)))


def _attention(projector: Projector, block: str) -> AttentionBlock:
    width = projector.width
    if f"{block}.attn_qkv.weight" in projector.file.weights:
        stacked = projector.linear(f"{block}.attn_qkv", 3 * width, width)
        q, k, v = (_rows(stacked, third * width, width) for third in range(3))
    else:
        q, k, v = (projector.linear(f"{block}.attn_{x}", width, width) for x in "qkv")
    output = projector.linear(f"{block}.attn_out", width, width)
    return AttentionBlock(query=q, key=k, value=v, output=output, head_dim=projector.head_dim)


def _rows(linear: Linear, start: int, count: int) -> Linear:
    bias = linear.bias
    if bias:
        each = bias.nbytes // bias.columns
        bias = attrs.evolve(
            bias, shape=(count,), nbytes=count * each, offset=bias.offset + start * each
        )
    return Linear(linear.weight.slice_rows(start, start + count), bias)


def _mlp(projector: Projector, block: str) -> Mlp:
    up, down = projector.linear(f"{block}.ffn_up"), projector.linear(f"{block}.ffn_down")
    if up.weight.columns != projector.width:  # Early SmolVLM files have the two names swapped.
        up, down = down, up
    return Mlp(None, up, down, "gelu_tanh")
