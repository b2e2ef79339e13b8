"""Compiling grammars with llguidance, for a model's vocabulary."""

from __future__ import annotations

import functools
import re
import threading

import llguidance

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary

GRAMMARS_KEPT = 8
# A row of the parser has an item for each way to go on, of which a large grammar has more, and one
# for each rule that is still open. The constraint bounds the time that they take.
_ITEMS_IN_ROW, _ITEMS_FOR_MASK = 20_000, 400_000


class Matchers:
    """Compiles grammars for one vocabulary. Coding clients send the same tools in every turn."""

    def __init__(self, vocabulary: Vocabulary, shown: frozenset[int]) -> None:
        """`shown` are the control tokens that count as their text."""
        self.vocabulary = vocabulary
        self._shown = shown
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(GRAMMARS_KEPT)(self._compile)

    def compiled(self, grammar: str) -> llguidance.LLMatcher:
        """A matcher at the grammar's start. It is shared, so advance only a `deep_copy`."""
        with self._lock:
            _ = self._tokenizer
        return self._compiled(grammar)

    def forget(self) -> None:
        """Copies of a matcher share its lexer, which one that fails can spoil for good."""
        self._compiled.cache_clear()

    def spell(self, data: bytes) -> list[int]:
        """Tokens for exactly these bytes, longest first."""
        tokens = []
        while data:
            size = next((n for n in range(min(len(data), 32), 0, -1) if data[:n] in self._ids), 0)
            tokens += [self._ids[data[:size]]] if size else []
            data = data[max(size, 1) :]
        return tokens

    def single_tokens(self, *texts: str) -> set[int]:
        return {self._ids[text.encode()] for text in texts if text.encode() in self._ids}

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW + len(grammar) // 2,
            step_max_items=_ITEMS_FOR_MASK,
            verbose_errors=False,
        )
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A grammar that is too much for the limits is refused now.
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {one_line(matcher.get_error())}")
        return matcher

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        return [
            self.vocabulary.piece(token, special=token in self._shown)
            for token in range(len(self.vocabulary))
        ]

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self._pieces) if piece}

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        ends = sorted(self.vocabulary.end_tokens)
        if not ends:
            raise RequestError("This model has no end token, so it cannot follow a grammar.")

        def encode(data: bytes) -> list[int]:
            text = data.decode(errors="replace")
            tokens = self.vocabulary.encode(
                text, add_special=False, parse_special=bool(self._shown)
            )
            exact = b"".join(self._pieces[token] for token in tokens) == data
            return tokens if exact else self.spell(data)  # SentencePiece adds a space.

        # llguidance takes a callable with these attributes. Tokens without text match nothing.
        vars(encode).update(
            eos_token_id=ends[0],
            bos_token_id=None,
            tokens=[piece or b"<[%d]>" % token for token, piece in enumerate(self._pieces)],
            special_token_ids=[token for token, piece in enumerate(self._pieces) if not piece],
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(encode), eos_token=ends)


def one_line(message: str) -> str:
    """llguidance's message, without its quotation of the grammar."""
    lines = [line for line in message.splitlines() if line and not line[0].isspace()]
    return re.sub(r"^at \d+\(\d+\): | <non-verbose/>", "", " ".join(lines))[:300].rstrip(".") + "."
