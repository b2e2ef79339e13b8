"""The vision transformer that all families share, in the ordinary op set.

Patches run in merge order: each square that becomes a token is consecutive. Merging is then a
mere reshape of the first graph's result, which the second graph projects.
"""

from __future__ import annotations

import functools

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Runner
from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.ops import Graph, Linear, Mlp, Value
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.host_rows import HostRows
from bee_core.models.builder import AttentionBlock, GraphBuilder

from .family import Family
from .projector import CHANNELS, Projector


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


class Tower:
    """Runs the program of `describe`, one view at a time."""

    def __init__(self, family: Family, runner: Runner) -> None:
        self._projector, self._merge, self._runner = family.projector, family.merge, runner
        self._positions = functools.lru_cache(1)(self._learned_positions)

    def encode(self, view: np.ndarray) -> Floats:
        """From bytes [height, width, channel] to a row for each token."""
        rows, columns = (side // self._projector.patch for side in view.shape[:2])
        grid = self._in_merge_order(
            np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0)
        )
        positions = self._positions(rows, columns)
        patches = self._run("tower", grid, pixels=self.patches(view), positions=positions)
        merged = patches.reshape(len(patches) // self._merge**2, -1)
        return self._run("merger", grid[: len(merged)], merged=merged).copy()

    def patches(self, view: np.ndarray) -> Floats:
        """Normalised pixels: a row for each whole patch, as (channel, y, x)."""
        projector, patch = self._projector, self._projector.patch
        rows, columns = (side // patch for side in view.shape[:2])
        cut = view[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, CHANNELS)
        values = self._in_merge_order(cut.transpose(0, 2, 4, 1, 3)).astype(np.float32)
        values *= np.repeat(1 / (255 * projector.deviation), patch**2)
        values -= np.repeat(projector.mean / projector.deviation, patch**2)
        return values

    def _learned_positions(self, rows: int, columns: int) -> Floats:
        """The table, stretched bilinearly with its corners on the corner patches."""
        side = self._projector.side // self._projector.patch
        table = self._projector.positions.floats().reshape(side, side, -1)
        across = _stretched(table.swapaxes(0, 1), columns).swapaxes(0, 1)
        return self._in_merge_order(_stretched(across, rows))

    def _in_merge_order(self, grid: np.ndarray) -> np.ndarray:
        """From [row, column, ...] to a matrix with a row for each patch."""
        (rows, columns, *rest), merge = grid.shape, self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, *rest).swapaxes(1, 2)
        return np.ascontiguousarray(squares.reshape(rows * columns, -1))

    def _run(self, graph: str, coordinates: np.ndarray, **inputs: Floats) -> Floats:
        count = len(coordinates)
        batch = Batch(
            "prefill",
            [Segment(slot=0, start=0, count=count)],
            tokens=np.zeros(count, np.int32),
            coordinates=coordinates,
            wanted=np.arange(count if graph == "merger" else 0, dtype=np.int32),
            graph=graph,
            inputs={name: HostRows(values) for name, values in inputs.items()},
        )
        result = self._runner.forward(batch).result
        assert result is not None
        return result.numpy()


def _stretched(table: Floats, count: int) -> Floats:
    places = np.linspace(0, len(table) - 1, count)
    below = places.astype(np.intp)
    share = (places - below).astype(np.float32)[:, None, None]
    blend: Floats = table[below] * (1 - share)
    blend += table[np.minimum(below + 1, len(table) - 1)] * share
    return blend
