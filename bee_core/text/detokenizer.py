"""Turn a reply's tokens into text as they come."""

from __future__ import annotations

import codecs
from collections.abc import Container, Iterable

from ..contracts.model import Vocabulary


class Detokenizer:
    """Gives whole characters only, and no part of a stop string.

    Control tokens have no text, unless `special` is set or they are among `shown`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Iterable[str] = (),
        special: bool = False,
        shown: Container[int] = (),
    ) -> None:
        self._vocabulary = vocabulary
        self._stops = StopStrings([stop] if isinstance(stop, str) else stop)
        self._special = special
        self._shown = shown
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def stopped_on(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        piece = self._vocabulary.piece(token, special=self._special or token in self._shown)
        return self._stops.release(self._decoder.decode(piece))

    def flush(self) -> str:
        """What is still held when the reply ends. An unfinished character becomes U+FFFD."""
        return self._stops.release(self._decoder.decode(b"", final=True), final=True)


class StopStrings:
    """Holds back text that may become a stop string, until it does or cannot.

    After a stop, `found` names the string and nothing more comes out.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self.stops = [text for text in stops if text]
        self.found: str | None = None
        self.held = ""

    def release(self, new: str, *, final: bool = False) -> str:
        if self.found is not None:
            return ""
        if not self.stops:
            return new
        text = self.held + new
        # The stop that ends first wins, so the result does not depend on how text was tokenized.
        found = [(at + len(stop), at, stop) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:
            _, certain, self.found = min(found)
        elif final:
            certain = len(text)
        else:
            certain = min(_overlap_start(text, stop) for stop in self.stops)
        self.held = text[certain:]
        return text[:certain]


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
