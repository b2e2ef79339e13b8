"""Holding a reply to a grammar, from the moment that the grammar applies."""

from __future__ import annotations

import functools
import re
import threading

import llguidance
import numpy as np

from bee_core import RequestError
from bee_core.contracts.arrays import Floats
from bee_core.contracts.model import Vocabulary
from bee_core.logs import get_logger
from bee_core.text.thinking import OPEN, Thinking

from .grammars import one_line

log = get_logger("server")

GRAMMARS_KEPT = 8
_LONGEST_TRIGGER = 256  # Bytes.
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


class GrammarConstraint:
    """The grammar covers the answer, never the thinking before it.

    With a `trigger` it covers only what follows that, and is a help rather than a promise: if it
    cannot be followed, the reply goes on without it.
    """

    def __init__(
        self,
        matchers: Matchers,
        grammar: str,
        thinking: Thinking | None = None,
        trigger: re.Pattern[bytes] | None = None,
        may_think: bool = False,
    ) -> None:
        self._matchers = matchers
        self._matcher = matchers.start(grammar)
        self._thinking = thinking
        self._trigger = trigger
        self._answer = bytearray()
        self._abandoned = False
        self.active = trigger is None and not (thinking and thinking.inside)
        # Tokens that may come before the grammar's first, and how many of them.
        self._preamble = matchers.single_tokens(OPEN)
        self._preamble_left = int(self.active and may_think)

    def restrict(self, logits: Floats) -> None:
        if not self.active:
            return
        forbidden = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
        if self._matcher.is_error():
            self._fail()
            return
        if self._preamble_left:
            forbidden[list(self._preamble)] = False
        known = min(len(forbidden), len(logits))
        np.putmask(logits[:known], forbidden[:known], -np.inf)
        logits[known:] = -np.inf

    def advance(self, token: int) -> None:
        if not self.active:
            self._watch(token)
        elif self._is_preamble(token):
            self._preamble_left -= 1
            if self._thinking:
                self._thinking.advance(token)
                self.active = not self._thinking.inside
        elif token not in self._matchers.vocabulary.end_tokens:
            self._consume([token])

    def _is_preamble(self, token: int) -> bool:
        allowed = self._preamble_left > 0 and token in self._preamble
        return allowed and not self._matcher.validate_tokens([token])

    def _watch(self, token: int) -> None:
        if self._thinking is None or self._abandoned:
            return
        self._answer += self._thinking.advance(token)
        if self._trigger:
            recent = max(0, len(self._answer) - _LONGEST_TRIGGER)
            if found := self._trigger.search(self._answer, recent):
                self._begin(bytes(self._answer[found.start() :]))
        elif not self._thinking.inside:
            self._preamble, self._preamble_left = self._matchers.single_tokens("\n", "\n\n"), 2
            self._begin(bytes(self._answer))

    def _begin(self, written: bytes) -> None:
        self.active = True
        if written:
            self._consume(self._matchers.spell(written))

    def _consume(self, tokens: list[int]) -> None:
        self._preamble_left = 0
        if not self._matcher.consume_tokens(tokens):
            self._fail()

    def _fail(self) -> None:
        reason = one_line(self._matcher.get_error())
        if self._trigger is None:
            raise RequestError(f"The reply could not be held to its grammar: {reason}")
        log.warning(f"A tool call goes on without its grammar: {reason}")
        self.active, self._abandoned = False, True
