"""Compiling grammars with llguidance, for a model's vocabulary."""

from __future__ import annotations

import functools
import re
import threading

import llguidance

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary

GRAMMARS_KEPT = 8
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matchers:
    """Compiles grammars for one vocabulary. Coding clients send the same tools in every turn."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(GRAMMARS_KEPT)(self._compile)

    def start(self, grammar: str) -> llguidance.LLMatcher:
        with self._lock:
            return self._compiled(grammar).deep_copy()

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
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {one_line(matcher.get_error())}")
        return matcher

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        return [self.vocabulary.piece(token) for token in range(len(self.vocabulary))]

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
            tokens = self.vocabulary.encode(text, add_special=False, parse_special=False)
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
