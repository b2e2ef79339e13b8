"""The plain vision transformer of Qwen and SmolVLM, with its table of learned positions."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.ops import Graph, Linear, Mlp, Rope, Value
from bee_core.contracts.weights import Weight
from bee_core.models.builder import AttentionBlock, GraphBuilder

from .projector import Projector


def tower(projector: Projector, rope: Rope | None, tapped: Sequence[int]) -> Graph:
    _position_table(projector)  # A misshapen one is refused now, not at the first image.
    file, graph = projector.file, GraphBuilder(projector.epsilon)
    kernel = projector.patch_kernel("v.patch_embd.weight")
    pixels = graph.input("pixels", kernel.columns)
    x = graph.input("positions", projector.width)
    x = graph.linear(pixels, Linear(kernel, file.optional("v.patch_embd.bias")), x)
    if "v.patch_embd.weight.1" in file.weights:  # For a second frame: a still image repeats.
        x = graph.linear(pixels, Linear(projector.patch_kernel("v.patch_embd.weight.1")), x)

    def norm(x: Value, name: str) -> Value:
        return graph.norm(x, *projector.norm(name), centred=True)

    for number in range(projector.layers):
        block = f"v.blk.{number}"
        normed, weights = norm(x, f"{block}.ln1"), _attention(projector, block)
        # No key outlives its own layer, so all of them share one layer of cache.
        x = graph.attention(normed, weights, layer=0, rope=rope, residual=x, causal=False)
        x = graph.feed_forward(norm(x, f"{block}.ln2"), _mlp(projector, block), residual=x)
        if number in tapped:
            graph.tap(x)
    return graph.finish(norm(x, "v.post_ln"))


def positions(projector: Projector, rows: int, columns: int) -> Floats:
    """The table, stretched bilinearly with its corners on the corner patches."""
    side = projector.side // projector.patch
    table = _position_table(projector).floats().reshape(side, side, -1)
    across = _stretched(table.swapaxes(0, 1), columns).swapaxes(0, 1)
    return _stretched(across, rows)


def _position_table(projector: Projector) -> Weight:
    places = (projector.side // projector.patch) ** 2
    return projector.file.weight("v.position_embd.weight", places, projector.width)


def _stretched(table: Floats, count: int) -> Floats:
    places = np.linspace(0, len(table) - 1, count)
    below = places.astype(np.intp)
    share = (places - below).astype(np.float32)[:, None, None]
    blend: Floats = table[below] * (1 - share)
    blend += table[np.minimum(below + 1, len(table) - 1)] * share
    return blend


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
