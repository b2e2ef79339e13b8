"""Models that turn texts into vectors, or score them against a query, instead of replying.

Each text runs in one pass and sees only itself, so such a model has no cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import attrs

from .arrays import Floats
from .backend import Runner
from .options import Settings
from .program import Limits
from .weights import ModelFile

if TYPE_CHECKING:
    from .model import Model, Vocabulary

Text = str | Sequence[int]  # Token ids are taken as they are.


class Embedder(Protocol):
    """`Engine.embed` and `Engine.rerank` call it. Its tokenizing is safe on any thread."""

    @property
    def pooling(self) -> str:
        """none, mean, cls or last for an embedder; rank for a reranker."""

    def tokens(self, text: Text, truncate: bool) -> list[int]: ...

    def pair(self, query: str, document: str, truncate: bool) -> list[int]: ...

    def embed(self, texts: Sequence[Text], truncate: bool, normalize: bool) -> Floats: ...

    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> Floats: ...


@attrs.frozen(eq=False)
class EmbedderPlan:
    limits: Callable[[Settings], Limits]
    open: Callable[[Runner, Limits, Vocabulary], Embedder]


@attrs.frozen
class EmbedderType:
    name: str
    # A Model with an `embedder`, or None if the file and the settings ask for replies. The last
    # argument describes a file as a language model.
    describe: Callable[[ModelFile, Settings, Callable[[ModelFile], Model]], Model | None]
