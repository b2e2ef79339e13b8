"""Holding a reply to a grammar, from the moment that the grammar applies."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from bee_core import RequestError
from bee_core.contracts.arrays import Floats
from bee_core.contracts.replies import ReplyState
from bee_core.contracts.steering import Intervention, Thinking

from ..calls import Calls
from .matchers import Matchers, one_line
from .replies import Grammars

_BLANKS_AFTER_THOUGHT = 2  # Tokens.
# Processor time, for which other replies wait. A token has its share, and a reserve covers the
# first masks of a state. Most grammars take a hundredth of the share.
_SECONDS_FOR_TOKEN, _SECONDS_IN_RESERVE = 0.04, 1.0
_TOO_SLOW = "it takes too long for each token. Rewrite it so that a text has only one parse"


class GrammarConstraint:
    """A grammar covers the answer, never the thinking before it.

    A call that the model begins of its own accord is held only once the parser has seen it name a
    tool, and only to the end of its arguments. So the grammar cannot turn talk into a call.
    """

    def __init__(
        self,
        matchers: Matchers,
        grammars: Grammars,
        reply: ReplyState | None,
        calls: Calls | None,
        opener: str,
        warn: Callable[[str], None],
    ) -> None:
        """Without `reply` there is no thinking. `opener` may begin a thought before the answer."""
        self._matchers = matchers
        self._answer = matchers.compiled(grammars.answer) if grammars.answer else None
        self._arguments = matchers.compiled(grammars.arguments) if grammars.arguments else None
        self._ends_after_call = grammars.one_call or self._answer is not None
        self._reply = reply
        self._calls = calls
        self._warn = warn
        self._matcher: llguidance.LLMatcher | None = None
        self._in_answer = False  # The matcher is the answer's, and so must be obeyed.
        self._thinking = bool(reply and reply.inside)
        self._opener: list[int] = []  # What is left of it.
        self._blanks = 0
        self._seconds_left = _SECONDS_IN_RESERVE
        if self._answer and not self._thinking:
            self._opener = matchers.vocabulary.encode(opener, add_special=False)
            self._begin(self._answer, "")

    @property
    def active(self) -> bool:
        return self._matcher is not None or bool(self._beside())

    def mask(self) -> NDArray[np.uint32] | None:
        beside = self._beside()
        if self._matcher is not None:
            began = time.thread_time()
            bits = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint32)
            self._seconds_left -= time.thread_time() - began
            if self._matcher.is_error() or self._seconds_left < 0:
                self._fail()
                return None
        elif beside:
            bits = np.zeros(max(beside) // 32 + 1, np.uint32)
        else:
            return None
        for token in beside:
            bits[token // 32] |= 1 << token % 32
        return bits

    def restrict(self, logits: Floats) -> None:
        if (bits := self.mask()) is not None:
            allowed = np.unpackbits(bits.view(np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, allowed == 0, -np.inf)

    def allows(self, tokens: Sequence[int]) -> int:
        known = all(token < len(self._matchers.vocabulary) for token in tokens)
        if self._matcher is None or self._beside() or not known:
            return len(tokens)
        return self._matcher.validate_tokens(list(tokens))

    def advance(self, token: int) -> None:
        if token in self._matchers.vocabulary.end_tokens:
            return
        reply, calls = self._reply, self._calls
        was_thinking, self._thinking = self._thinking, bool(reply and reply.inside)
        if self._thinking:
            self._matcher, self._in_answer, self._opener = None, False, []
        elif self._matcher is not None or self._opener:
            self._follow(token)
        elif was_thinking and reply and self._answer and not (calls and calls.count):
            self._blanks = _BLANKS_AFTER_THOUGHT
            self._begin(self._answer, reply.text() + reply.scanner.rest)
        if calls and self._arguments and not self._in_answer:
            if calls.begun:
                (name, written), calls.begun = calls.begun, None
                self._begin(self._arguments, f"{name}\n{written}")
            if self._matcher is not None and (not calls.reading or self._matcher.is_accepting()):
                self._matcher = None

    def _beside(self) -> Collection[int]:
        """The tokens that may come next, beside those that the matcher allows."""
        if self._opener:
            return self._opener[:1]
        if self._blanks:
            return self._matchers.single_tokens("\n", "\n\n")
        called = self._calls and self._calls.count and not self._calls.reading
        if called and self._ends_after_call and not self._in_answer:
            return self._matchers.vocabulary.end_tokens
        return ()

    def _follow(self, token: int) -> None:
        beside = token in self._beside()
        unfit = beside and not (self._matcher and self._matcher.validate_tokens([token]))
        if self._blanks and unfit:
            self._blanks -= 1
            return
        self._opener, self._blanks = self._opener[1:] if beside else [], 0
        if unfit:
            self._matcher = None  # Only a thought is left.
        else:
            self._consume([token])

    def _begin(self, start: llguidance.LLMatcher, written: str) -> None:
        self._matcher, self._in_answer = start.deep_copy(), start is self._answer
        if written:
            self._blanks = 0
            self._consume(self._matchers.spell(written.encode()))

    def _consume(self, tokens: list[int]) -> None:
        self._seconds_left = min(self._seconds_left + _SECONDS_FOR_TOKEN, _SECONDS_IN_RESERVE)
        began = time.thread_time()
        if self._matcher is not None and not self._matcher.consume_tokens(tokens):
            self._fail()
        self._seconds_left -= time.thread_time() - began

    def _fail(self) -> None:
        assert self._matcher is not None
        reason = one_line(self._matcher.get_error() or _TOO_SLOW)
        self._matchers.forget()
        if self._in_answer:
            raise RequestError(f"The reply could not be held to its grammar: {reason}")
        self._warn(f"A tool call went on without its grammar: {reason}")
        self._matcher = None


class AnswerGuard:
    """A reply that owes an answer may not end in its thought."""

    def __init__(self, thinking: Thinking, end_tokens: Collection[int]) -> None:
        self._thinking = thinking
        self._end_tokens = end_tokens

    def review(self, token: int) -> Intervention | None:
        if self._thinking.inside and token in self._end_tokens:
            return Intervention(force=self._thinking.closing())
        return None

    def advance(self, token: int, forced: bool) -> None:
        pass

    def report(self) -> dict[str, object]:
        return {}
