"""Tokenizing texts and pairs, and running many short ones in one pass."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import attrs
import numpy as np

from bee_core import ModelError, RequestError
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import Runner
from bee_core.contracts.batch import Batch, Segment, text_coordinates
from bee_core.contracts.embedding import EmbedderPlan, Text
from bee_core.contracts.model import Vocabulary
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Limits
from bee_core.host_rows import HostRows

from .pooling import Classifier, pool

USUAL_CONTEXT = 8192  # A text is one pass, so its activations grow with the context.
# Texts of up to so many tokens share a pass, as the segments of a decode batch. A text's length
# alone decides, so its vector never depends on the rest of the batch.
SHORT_TEXT, PACKED_TEXTS = 32, 16


@attrs.frozen(eq=False)
class Recipe:
    """What it takes to run a graph whose result is each token's last hidden state."""

    pooling: str
    trained_context: int
    width: int
    classifier: Classifier | None = None
    offsets: Callable[[Ints, Ints], Floats] | None = None  # From positions and segment ids.
    bounded: bool = False  # It has no positions beyond the trained ones.
    causal: bool = False
    template: str = ""  # For a pair, with {query} and {document}.
    packs: bool = True

    def plan(self) -> EmbedderPlan:
        return EmbedderPlan(self._limits, functools.partial(TextEmbedder, self))

    def _limits(self, settings: Settings) -> Limits:
        context = settings["ctx_size"] or min(self.trained_context, USUAL_CONTEXT)
        if self.bounded:
            context = min(context, self.trained_context)
        slots, short = (PACKED_TEXTS, min(SHORT_TEXT, context)) if self.packs else (1, 1)
        return Limits(slots, context, prefill_rows=context, draft_rows=short, wanted_rows=1)


class TextEmbedder:
    def __init__(
        self, recipe: Recipe, runner: Runner, limits: Limits, vocabulary: Vocabulary
    ) -> None:
        self.pooling = recipe.pooling
        self._recipe = recipe
        self._runner = runner
        self._limits = limits
        self._vocabulary = vocabulary
        markers = vocabulary.encode("")
        self._first = markers[:1] if markers[:1] == [vocabulary.bos] else []
        self._last = markers[len(self._first) :]

    def tokens(self, text: Text, truncate: bool) -> list[int]:
        if isinstance(text, str):
            return self._fitted(self._first, self._encode(text), self._last, truncate)
        size = len(self._vocabulary)
        if not isinstance(text, Sequence | np.ndarray) or not all(
            isinstance(token, int | np.integer) and 0 <= token < size for token in text
        ):
            raise RequestError(f"Expected a text, or token ids below {size}, not {text!r:.60}.")
        return self._fitted([], [int(token) for token in text], [], truncate)

    def pair(self, query: str, document: str, truncate: bool) -> list[int]:
        """The text of a control token is plain text here, so that it cannot end the query."""
        if not isinstance(query, str) or not isinstance(document, str):
            raise RequestError("The query and each document must be a string.")
        plain = functools.partial(self._encode, parse_special=False)
        if not (template := self._recipe.template):
            # RoBERTa's kind, which has one segment, doubles the separator instead.
            doubled = self._vocabulary.decode(self._last, special=True) == "</s>"
            between = self._last * 2 if doubled else self._last
            before = [*self._first, *plain(query), *between]
            return self._fitted(before, plain(document), self._last, truncate)
        # The space before a field belongs to the field's first word.
        start, gap, middle, space, end = re.split(r"( ?)\{(?:query|document)\}", template)
        before = [*self._encode(start), *plain(gap + query + middle)]
        return self._fitted(before, plain(space + document), self._encode(end), truncate)

    def embed(self, texts: Sequence[Text], truncate: bool, normalize: bool) -> Floats:
        if self.pooling == "rank":
            raise RequestError("This model is a reranker, and gives no vectors. Use an embedder.")
        vectors = self._pooled([self.tokens(text, truncate) for text in texts], self.pooling)
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> Floats:
        if (classifier := self._recipe.classifier) is None:
            raise RequestError("This model is an embedder, and gives no scores. Use a reranker.")
        pairs = [self.pair(query, document, truncate) for document in documents]
        return classifier.score(self._pooled(pairs, "last" if self._recipe.causal else "cls"))

    def _encode(self, text: str, parse_special: bool = True) -> list[int]:
        return self._vocabulary.encode(text, add_special=False, parse_special=parse_special)

    def _fitted(
        self, before: list[int], text: list[int], after: list[int], truncate: bool
    ) -> list[int]:
        context, count = self._limits.context, len(before) + len(text) + len(after)
        room = context - len(before) - len(after)
        if count > context and not (truncate and room > 0):
            longer = "" if self._recipe.bounded else ", raise --ctx-size"
            raise RequestError(
                f"A text is too large: it has {count} tokens, and this model takes {context}. "
                f"Split it{longer}, or set 'truncate'."
            )
        if not count:
            raise RequestError("A text is empty, and this model has no token for that.")
        return [*before, *text[:room], *after]

    def _pooled(self, texts: list[list[int]], pooling: str) -> Floats:
        rows: dict[int, Floats] = {}
        for role, numbers in self._passes(texts):
            states = self._forward(role, [texts[number] for number in numbers])
            start = 0
            for number in numbers:
                stop = start + len(texts[number])
                rows[number], start = pool(states[start:stop], pooling).copy(), stop
        empty = np.empty((0, self._recipe.width), np.float32)
        vectors = np.concatenate([empty, *(rows[number] for number in range(len(texts)))])
        if not np.isfinite(vectors).all():
            raise ModelError("The model gave NaN or infinity. Download or convert it again.")
        return vectors

    def _passes(
        self, texts: list[list[int]]
    ) -> Iterator[tuple[Literal["prefill", "decode"], list[int]]]:
        slots, most = self._limits.slots, self._limits.draft_rows
        short = [number for number, text in enumerate(texts) if len(text) <= most]
        yield from (("decode", short[at : at + slots]) for at in range(0, len(short), slots))
        yield from (("prefill", [number]) for number, text in enumerate(texts) if len(text) > most)

    def _forward(self, role: Literal["prefill", "decode"], texts: list[list[int]]) -> Floats:
        positions = np.concatenate([np.arange(len(text), dtype=np.int32) for text in texts])
        inputs = {}
        if offsets := self._recipe.offsets:
            segments = np.concatenate([self._segments(text) for text in texts])
            inputs["offsets"] = HostRows(offsets(positions, segments))
        batch = Batch(
            role,
            [Segment(slot, 0, len(text)) for slot, text in enumerate(texts)],
            np.concatenate(texts, dtype=np.int32),
            text_coordinates(positions),
            wanted=np.empty(0, np.int32),
            inputs=inputs,
        )
        result = self._runner.forward(batch).result
        assert result is not None
        return result.numpy()

    def _segments(self, text: list[int]) -> Ints:
        """0 for a query with its separator, and 1 for the document."""
        segments = np.zeros(len(text), np.int32)
        if self._recipe.classifier:
            segments[text.index(self._last[0]) + 1 :] = 1
        return segments
