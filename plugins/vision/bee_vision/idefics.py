"""SmolVLM (idefics3): a grid of square tiles, then the whole image as one more."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bee_core import ConfigError
from bee_core.contracts.media import MediaContext
from bee_core.contracts.ops import Value
from bee_core.models.builder import GraphBuilder

from .family import EMBEDDED, Family, Layout, Size
from .projector import Projector

if TYPE_CHECKING:
    from PIL.Image import Image

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"
USUAL_SPAN = 4  # Tiles along an image's longer side, where the file does not say.
WIDEST_SPAN = 6  # The vocabulary names no further row or column.


class Idefics(Family):
    title = "SmolVLM"
    markers = (AROUND,)
    filter = "LANCZOS"

    def __init__(self, projector: Projector, context: MediaContext) -> None:
        super().__init__(projector, context)
        file, self._tile = projector.file, projector.side
        self.merge = file.count("vision.projector.scale_factor")
        across, left_over = divmod(self._tile // projector.patch, self.merge)
        if left_over:
            raise file.damaged(f"has tiles that do not divide into squares of {self.merge} patches")
        self.most_view_tokens = across**2
        edge = file.count("vision.preproc_image_size", USUAL_SPAN * self._tile)
        self._span = min(math.ceil(edge / self._tile), WIDEST_SPAN)
        self._least, most = (context.settings[f"image_{end}_tokens"] for end in ("min", "max"))
        if 0 < most < self.most_view_tokens:
            raise ConfigError(
                f"One tile of this projector is {self.most_view_tokens} tokens, so "
                f"--image-max-tokens {most} leaves no room for an image. Raise it."
            )
        widest = WIDEST_SPAN if self._least > 0 else self._span
        natural = self._tokens(Size(widest * self._tile, widest * self._tile))
        self.most_tokens = min(most, natural) if most > 0 else natural

    def sizes(self, size: Size) -> list[Size]:
        span = self._span
        while span < WIDEST_SPAN and self._tokens(self._sizes(size, span)[-1]) < self._least:
            span += 1
        while self._tokens(self._sizes(size, span)[-1]) > self.most_tokens:
            span -= 1
        return self._sizes(size, span)

    def layout(self, size: Size) -> Layout:
        columns, rows = self._grid(size)
        view = [EMBEDDED] * self.most_view_tokens
        tokens = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += self.tokenize(f"{AROUND}<row_{row}_col_{column}>") + view
            tokens += self.tokenize("\n\n" if row == rows else "\n")
        tokens += self.tokenize(AROUND + WHOLE) + view + self.tokenize(AROUND)
        return Layout(np.array(tokens, np.int32))

    def views(self, image: Image) -> Iterator[Image]:
        from .images import resized

        tile = self._tile
        columns, rows = self._grid(Size(*image.size))
        for row, column in np.ndindex(rows, columns):
            yield image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
        yield resized(image, [Size(tile, tile)], self.filter)

    def project(self, graph: GraphBuilder, merged: Value) -> Value:
        return graph.linear(merged, self.projector.linear("mm.model.fc"))

    def _sizes(self, size: Size, span: int) -> list[Size]:
        """In proportion and then out to whole tiles, in two steps as the model was trained."""
        long, ratio = span * self._tile, size.width / size.height
        wide = size.width >= size.height
        short = int(long / ratio if wide else long * ratio)
        short = min(max(short + short % 2, 1), long)
        sides = (short, math.ceil(short / self._tile) * self._tile)
        return [Size(long, side) if wide else Size(side, long) for side in sides]

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows of tiles. An image that is a single tile is only seen whole."""
        columns, rows = (side // self._tile for side in size)
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def _tokens(self, size: Size) -> int:
        return (math.prod(self._grid(size)) + 1) * self.most_view_tokens
