"""Gemma 4: one view at the image's own shape, through layers like those of its language model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
import numpy as np

from bee_core.contracts.arrays import Bytes, Floats, Ints
from bee_core.contracts.media import MediaContext
from bee_core.contracts.ops import Attention, Graph, Linear, Op, Rope, Value
from bee_core.contracts.weights import Weight
from bee_core.models.builder import GraphBuilder
from bee_core.models.rope import make_rope

from .family import EMBEDDED, Family, Layout, Size
from .projector import CHANNELS, Projector

if TYPE_CHECKING:
    from PIL.Image import Image

USUAL_TOKENS = 280
ROPE_BASE = 100.0


class Gemma4(Family):
    title = "Gemma 4"
    markers = ("<|image>", "<image|>")
    filter = "BICUBIC"
    merge = 3

    def __init__(self, projector: Projector, context: MediaContext) -> None:
        super().__init__(projector, context)
        file, settings = projector.file, context.settings
        if projector.head_dim % 4:
            raise file.damaged(f"has heads of {projector.head_dim}, which RoPE cannot quarter")
        # The file's keys say 0 and 1, because the model itself doubles and centres its pixels.
        self.mean = self.deviation = np.full(CHANNELS, 0.5, np.float32)
        places = file.weight("v.position_embd.weight").rows // 2
        self._table = file.weight("v.position_embd.weight", 2, places, projector.width)
        self._longest_side = places // self.merge  # In tokens.
        if not self._longest_side:
            raise file.damaged(f"has only {places} positions for each axis")
        self._cell = self.merge * projector.patch  # The side of one token, in pixels.
        least, most = settings["image_min_tokens"], settings["image_max_tokens"]
        self.most_tokens = self.most_view_tokens = most if most > 0 else max(USUAL_TOKENS, least)
        # E2B and E4B, which have per-layer inputs, read an image in order, as they do text.
        self.whole = not context.target.file.count("embedding_length_per_layer_input", 0, minimum=0)

    def sizes(self, size: Size) -> list[Size]:
        """Up or down to the area of the token budget."""
        scale = math.sqrt(self.most_tokens * self._cell**2 / (size.width * size.height))
        cells = (math.floor(scale * side / self._cell) for side in size)
        longest = min(self.most_tokens, self._longest_side)
        return [Size(*(min(max(count, 1), longest) * self._cell for count in cells))]

    def layout(self, size: Size) -> Layout:
        start, end = self.tokenize("".join(self.markers))
        count = size.width * size.height // self._cell**2
        return Layout(np.array([start, *[EMBEDDED] * count, end], np.int32))

    def views(self, image: Image) -> Iterator[Image]:
        yield image

    def positions(self, rows: int, columns: int) -> Floats:
        places = self._table.shape[1]
        across = self._table.slice_rows(0, columns).floats()
        down = self._table.slice_rows(places, places + rows).floats()
        return across[None] + down[:, None]

    def tower(self) -> Graph:
        projector = self.projector
        graph = GraphBuilder(projector.epsilon)
        kernel = projector.patch_kernel("v.patch_embd.weight")
        pixels = graph.input("pixels", kernel.columns)
        x = graph.linear(pixels, Linear(kernel), graph.input("positions", projector.width))

        def norm(x: Value, name: str, residual: Value | None = None) -> Value:
            weight = projector.file.weight(f"{name}.weight", projector.width)
            return graph.norm(x, weight, residual=residual)

        for block in (f"v.blk.{number}" for number in range(projector.layers)):
            branch = self._attention(graph, norm(x, f"{block}.ln1"), block)
            x = norm(branch, f"{block}.attn_post_norm", residual=x)
            normed = norm(x, f"{block}.ln2")
            gate, up = (self._linear(graph, normed, f"{block}.ffn_{n}") for n in ("gate", "up"))
            branch = self._linear(
                graph, graph.elementwise("gelu_tanh", gate, up), f"{block}.ffn_down"
            )
            x = norm(branch, f"{block}.ffn_post_norm", residual=x)
        return graph.finish(x)

    def _attention(self, graph: GraphBuilder, x: Value, block: str) -> Value:
        projector, size = self.projector, self.projector.head_dim
        # A head's halves rotate with x and with y, each pairing its own two quarters. Swapping the
        # middle quarters of queries and keys alike gives RoPE's usual pairs, and the same scores.
        quarters = np.arange(projector.width, dtype=np.int32).reshape(-1, 2, 2, size // 4)
        order = quarters.swapaxes(1, 2).ravel()
        speeds = make_rope(size // 2, ROPE_BASE).frequencies
        axes = np.repeat(np.array([2, 1], np.uint8), len(speeds))

        def head_norm(name: str) -> Weight:
            return _reordered(projector.file.weight(f"{block}.{name}.weight", size), order[:size])

        attended = graph.emit(
            Attention,
            projector.width,
            q=self._linear(graph, x, f"{block}.attn_q", order),
            k=self._linear(graph, x, f"{block}.attn_k", order),
            v=self._linear(graph, x, f"{block}.attn_v"),
            layer=0,  # No key outlives its own layer, so all of them share one layer of cache.
            heads=projector.heads,
            kv_heads=projector.heads,
            head_dim=size,
            query_norm=head_norm("attn_q_norm"),
            key_norm=head_norm("attn_k_norm"),
            value_norm=True,
            epsilon=projector.epsilon,
            rope=Rope(np.tile(speeds, 2), axes),
            scale=1.0,
            causal=False,
        )
        return self._linear(graph, attended, f"{block}.attn_out")

    def _linear(self, graph: GraphBuilder, x: Value, name: str, order: Ints | None = None) -> Value:
        """A matrix, between the clamps that the file may have for it."""
        file = self.projector.file

        def clamped(value: Value, side: str) -> Value:
            if least := file.optional(f"{name}.{side}_min", 1):
                value = graph.elementwise("maximum", value, least)
            if most := file.optional(f"{name}.{side}_max", 1):
                value = graph.elementwise("minimum", value, most)
            return value

        weight = file.weight(f"{name}.weight")
        if order is not None:
            weight = _reordered(file.weight(weight.name, len(order), x.width), order)
        return clamped(graph.linear(clamped(x, "input"), Linear(weight)), "output")

    def project(self, graph: GraphBuilder, merged: Value) -> Value:
        file, width = self.projector.file, self.projector.width
        patches = [graph.slice(merged, at, at + width) for at in range(0, merged.width, width)]
        total = functools.reduce(functools.partial(graph.elementwise, "add"), patches)
        x = graph.elementwise("multiply", total, width**0.5 / len(patches))
        if bias := file.optional("v.std_bias", width):
            x = graph.elementwise("add", x, Weight.from_array(bias.name, -bias.floats()))
            x = graph.elementwise("multiply", x, file.weight("v.std_scale", width))
        x = graph.norm(x, Weight.from_array("mm.norm", np.ones(width)))
        return self._linear(graph, x, "mm.input_projection")

    def for_pictures(self, op: Op) -> Op:
        """In a sliding layer, an image's rows see one another in both directions."""
        if self.whole and isinstance(op, Attention) and op.window:
            return attrs.evolve(op, causal=False)
        return op


class _ReorderedRows:
    """Storage that copies a weight's rows into another order, once a backend asks for them."""

    mapped = False

    def __init__(self, source: Weight, order: Ints) -> None:
        self._source, self._order = source, order
        self._copy: Bytes | None = None

    def view(self, offset: int, nbytes: int) -> Bytes:
        if self._copy is None:
            self._copy = self._source.bytes().reshape(len(self._order), -1)[self._order].ravel()
            self._source.evict()
        return self._copy[offset : offset + nbytes]

    def evict(self, offset: int, nbytes: int) -> None:
        if offset + nbytes == self._source.nbytes:
            self._copy = None


def _reordered(weight: Weight, order: Ints) -> Weight:
    return attrs.evolve(weight, storage=_ReorderedRows(weight, order), offset=0)
