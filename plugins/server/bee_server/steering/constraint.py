"""Holding a reply to a grammar, from the moment that the grammar applies."""

from __future__ import annotations

import re

import numpy as np

from bee_core import RequestError
from bee_core.contracts.arrays import Floats
from bee_core.logs import get_logger
from bee_core.text.thinking import OPEN, Thinking

from .matchers import Matchers, one_line

log = get_logger("server")

_LONGEST_TRIGGER = 256  # Bytes.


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
