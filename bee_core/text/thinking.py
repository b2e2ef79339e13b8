"""Where a reply's thinking begins and ends."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..contracts.model import Vocabulary

OPEN, CLOSE = "<think>", "</think>"

_OPEN, _CLOSE = OPEN.encode(), CLOSE.encode()
_END = re.compile(_CLOSE)
_END_OR_CALL = re.compile(_CLOSE + rb'|(?=<tool_call>\s{0,8}(?:\{\s{0,8}"|<function=))')
_LONGEST_MARKER = 32  # Bytes.
_PROMPT_TAIL = 4096  # Tokens searched for a thought that the prompt left open.


class Thinking:
    """Follows one reply, token by token.

    A thought is opened by the prompt, or by the reply before it has said anything else. With
    `calls`, a tool call ends it too, since models often make one without closing their thought.
    Markers are matched as bytes, so it does not matter how the vocabulary spells them.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], calls: bool = True) -> None:
        self._vocabulary = vocabulary
        self._end = _END_OR_CALL if calls else _END
        self._answering = False
        self._pending = b""  # May be the beginning of a marker.
        turn = self._last_turn(prompt)
        self.inside: bool = turn.rfind(_OPEN) > turn.rfind(_CLOSE)
        self.closed_by_prompt: bool = not self.inside and _CLOSE in turn

    def closing(self, last_words: str = "") -> tuple[int, ...]:
        """The tokens that end a thought."""
        return tuple(self._vocabulary.encode(f"{last_words}\n{CLOSE}", add_special=False))

    def advance(self, token: int) -> bytes:
        """Take in a token of the reply, and return what it adds to the answer."""
        text, self._pending = self._pending + self._piece(token), b""
        while not self._answering:
            if self.inside:
                if not (end := self._end.search(text)):
                    self._pending = text[-_LONGEST_MARKER:]
                    return b""
                self.inside, text = False, text[end.end() :]
            text = text.lstrip()
            if text.startswith(_OPEN):
                self.inside, text = True, text.removeprefix(_OPEN)
            elif _OPEN.startswith(text):
                self._pending = text
                return b""
            else:
                self._answering = True
        return text

    def _last_turn(self, prompt: Sequence[int]) -> bytes:
        pieces = []
        for token in reversed(prompt[-_PROMPT_TAIL:]):
            if token in self._vocabulary.end_tokens:
                break
            pieces.append(self._piece(token))
        return b"".join(reversed(pieces))

    def _piece(self, token: int) -> bytes:
        # A picture's rows are negative, and a model's head may be wider than its vocabulary.
        return self._vocabulary.piece(token) if 0 <= token < len(self._vocabulary) else b""
