"""What differs between families of projector: image sizes, prompt layout and layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.media import MediaContext
from bee_core.contracts.ops import Graph, Op, Rope, Value
from bee_core.models.builder import GraphBuilder

from . import vit
from .projector import Projector

if TYPE_CHECKING:
    from PIL.Image import Image

EMBEDDED = -1  # In place of a token, where the projector supplies the row.
EXACT_PIXELS = 16 << 20  # A larger JPEG is decoded at a half, a quarter or an eighth of its size.


class Size(NamedTuple):
    width: int
    height: int


class Layout(NamedTuple):
    tokens: Ints
    coordinates: Ints | None = None


class Family(ABC):
    title: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]  # Tokens that its language models have.
    filter: ClassVar[Literal["BICUBIC", "LANCZOS"]]

    merge: int  # A square of patches with this side becomes one token.
    most_tokens: int  # Embedded rows of one image.
    most_view_tokens: int  # Of one pass through the tower.
    rope: Rope | None = None
    tapped: tuple[int, ...] = ()  # Layers of the tower whose outputs reach `project` too.
    whole = False  # Whether the language model must have all of an image's rows in one pass.

    def __init__(self, projector: Projector, context: MediaContext) -> None:
        self.projector = projector
        self.mean, self.deviation = projector.mean, projector.deviation
        self._vocabulary = context.vocabulary

    @classmethod
    def suits(cls, context: MediaContext) -> bool:
        """Whether the language model could have been trained with such a projector."""
        text = "".join(cls.markers)
        return len(context.vocabulary.encode(text, add_special=False)) == len(cls.markers)

    @abstractmethod
    def sizes(self, size: Size) -> list[Size]:
        """The sizes to which an image is resized, one after the other."""

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """The prompt rows of a resized image."""

    @abstractmethod
    def views(self, image: Image) -> Iterator[Image]:
        """The parts of a resized image that the tower sees apart, in the layout's order."""

    @abstractmethod
    def project(self, graph: GraphBuilder, merged: Value) -> Value:
        """From a square of the tower's rows, side by side, to a row for the language model.

        With `tapped` layers, their squares follow the last layer's, and each adds to the row.
        """

    def tower(self) -> Graph:
        """From the inputs "pixels" and "positions" to a row for each patch."""
        return vit.tower(self.projector, self.rope, self.tapped)

    def positions(self, rows: int, columns: int) -> Floats:
        """What is added to each patch, as [row, column, width]."""
        return vit.positions(self.projector, rows, columns)

    def for_pictures(self, op: Op) -> Op:
        """An op of the language model, as it runs for an image's rows."""
        return op

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special=False)
