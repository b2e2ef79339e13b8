"""Turn a reply's tokens into text as they come."""

from __future__ import annotations

import codecs
from collections.abc import Iterable

from ..contracts.model import Vocabulary


class Detokenizer:
    """Gives whole characters only, and no part of a stop string.

    Text that may become a stop string is held until it does or cannot. After a stop,
    `stopped_on` names the string and nothing more comes out.
    """

    def __init__(
        self, vocabulary: Vocabulary, stop: Iterable[str] = (), special: bool = False
    ) -> None:
        self.stopped_on: str | None = None
        self._vocabulary = vocabulary
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        self._stops = [text for text in self._stops if text]
        self._special = special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        piece = self._vocabulary.piece(token, special=self._special)
        return self._release(self._decoder.decode(piece), final=False)

    def flush(self) -> str:
        """What is still held when the reply ends. An unfinished character becomes U+FFFD."""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped_on is not None:
            return ""
        text = self._held + new
        # The stop that ends first wins, so the result does not depend on how text was tokenized.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, certain, self.stopped_on = min(found)
        elif final:
            certain = len(text)
        else:
            certain = min((_overlap_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
