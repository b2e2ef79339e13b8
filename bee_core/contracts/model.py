"""Model architectures, and the vocabulary that comes with a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs

from .embedding import EmbedderPlan
from .ops import Graph, Value
from .options import Settings
from .vocabulary import Markers
from .weights import ModelFile, Weight


@attrs.frozen(eq=False)
class Model:
    """A language model, described but not loaded."""

    file: ModelFile
    graph: Graph  # From Embed through Select to the logits, without taps.
    layer_outputs: tuple[Value, ...]  # The residual stream leaving each layer: what a tap keeps.
    embedding: Weight
    head: Weight
    trained_context: int
    # With it, the graph's result is every token's last hidden state, and there are no replies.
    embedder: EmbedderPlan | None = attrs.field(default=None, kw_only=True)

    @property
    def vocabulary_size(self) -> int:
        return self.head.rows

    @property
    def width(self) -> int:
        return self.embedding.columns


@attrs.frozen
class Architecture:
    name: str  # The file's general.architecture.
    describe: Callable[[ModelFile, Settings], Model]
    markers: Markers = attrs.field(factory=Markers, kw_only=True)


@attrs.frozen
class Rewrite:
    """Changes the graph of any architecture, for files that store their weights in some way."""

    name: str  # It applies to a file that has keys under this name, as in NAME.version.
    apply: Callable[[Model], Model]


class Vocabulary(Protocol):
    """Text to token ids and back. Safe to use from several threads."""

    @property
    def bos(self) -> int | None: ...

    @property
    def eos(self) -> int | None: ...

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a reply."""

    def __len__(self) -> int: ...

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """`add_special` adds BOS or EOS where the model wants them, and never doubles a BOS."""

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes. Control tokens are empty unless `special`."""

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str: ...
