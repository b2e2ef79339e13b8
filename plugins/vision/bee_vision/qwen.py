"""Qwen 3.5 and 3.6: one view at the image's own shape, whose rows have M-RoPE coordinates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bee_core.contracts.media import MediaContext
from bee_core.contracts.ops import Mlp, Rope, StoreKeys, Value
from bee_core.models.builder import GraphBuilder
from bee_core.models.rope import make_rope

from .family import EMBEDDED, Family, Layout, Size
from .projector import Projector

if TYPE_CHECKING:
    from PIL.Image import Image

LEAST_TOKENS = 8
MOST_TOKENS = 1024  # A megapixel. The tower's scratch grows with it, and its time faster.
ROPE_BASE = 10000.0


class Qwen(Family):
    title = "Qwen 3.5 or 3.6"
    markers = ("<|vision_start|>", "<|vision_end|>")
    filter = "BICUBIC"

    def __init__(self, projector: Projector, context: MediaContext) -> None:
        super().__init__(projector, context)
        file, settings = projector.file, context.settings
        self.merge = file.count("vision.spatial_merge_size", 2)
        self._cell = self.merge * projector.patch  # The side of one token, in pixels.
        least, most = settings["image_min_tokens"], settings["image_max_tokens"]
        self.most_tokens = self.most_view_tokens = most if most > 0 else max(MOST_TOKENS, 2 * least)
        self._least_tokens = least if least > 0 else min(LEAST_TOKENS, self.most_tokens)
        # Half of the pairs turn with the patch's row, and half with its column.
        speeds = make_rope(projector.head_dim // 2, ROPE_BASE).frequencies
        self.rope = Rope(np.tile(speeds, 2), np.repeat(np.array([1, 2], np.uint8), len(speeds)))

    @classmethod
    def suits(cls, context: MediaContext) -> bool:
        """Text-only Qwens have the markers too, but their RoPE has no height or width."""
        ropes = (op.rope for op in context.target.graph.ops if isinstance(op, StoreKeys))
        return any(rope and rope.axes.any() for rope in ropes) and super().suits(context)

    def sizes(self, size: Size) -> list[Size]:
        cells = [round(side / self._cell) for side in size]
        area = size.width * size.height
        if math.prod(cells) < self._least_tokens:
            scale = math.sqrt(self._least_tokens * self._cell**2 / area)
            cells = [math.ceil(side * scale / self._cell) for side in size]
        if math.prod(cells) > self.most_tokens:
            divisor = math.sqrt(area / (self.most_tokens * self._cell**2))
            cells = [math.floor(side / divisor / self._cell) for side in size]
        # A sliver keeps one cell across, and is squeezed along its length to stay in the limit.
        columns, rows = (min(max(count, 1), self.most_tokens) for count in cells)
        return [Size(columns * self._cell, rows * self._cell)]

    def layout(self, size: Size) -> Layout:
        columns, rows = (side // self._cell for side in size)
        start, end = self.tokenize("".join(self.markers))
        tokens = np.array([start, *[EMBEDDED] * (rows * columns), end], np.int32)
        grid = 1 + np.indices((1, rows, columns)).reshape(3, -1).T
        coordinates = np.vstack([np.zeros(3), grid, np.full(3, grid.max() + 1)])
        return Layout(tokens, coordinates.astype(np.int32))

    def views(self, image: Image) -> Iterator[Image]:
        yield image

    def project(self, graph: GraphBuilder, merged: Value) -> Value:
        up, down = self.projector.linear("mm.0"), self.projector.linear("mm.2")
        return graph.feed_forward(merged, Mlp(None, up, down, "gelu"))
