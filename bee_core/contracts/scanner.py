"""Text that arrives in pieces, read by code that is written as if it were all there.

A reader is a generator that yields whenever it needs more text. No step decides anything until
the text settles it, so a reader's result cannot depend on where the pieces were cut.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

GAP = r"\s{0,16}"  # Bounded, so that a run of spaces is neither held back nor rescanned for long.

_compile = functools.lru_cache(256)(regex.compile)


def spaced(pattern: str) -> str:
    """A pattern in which each space stands for a short run of white space, or none."""
    return pattern.replace(" ", GAP)


class Scanner:
    """Every pattern must end in something definite: more text may not lengthen or undo a match."""

    def __init__(self) -> None:
        self.rest = ""  # What has arrived and is still unread.
        self._read: list[str] = []
        self._ended = False

    def feed(self, text: str, *, last: bool = False) -> None:
        self.rest += text
        self._ended = last

    def match(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """Pass over `pattern` if it comes next."""
        while found := _compile(pattern).match(self.rest, partial=not self._ended):
            if not found.partial:
                self._take(found.end())
                return found
            yield
        return None

    def copy_until(
        self, pattern: str, write: Callable[[str], object] = lambda text: None
    ) -> Reading[regex.Match[str] | None]:
        """Write out the text before `pattern` and pass over it. None if the text ends first."""
        search = _compile(pattern).search
        while True:
            found = search(self.rest, partial=not self._ended)
            if before := self._take(found.start() if found else len(self.rest)):
                write(before)
            if found and not found.partial:
                self._take(len(found[0]))
                return found
            if self._ended:
                return None
            yield

    def tell(self) -> int:
        """The present place, for `rewind`."""
        return len(self._read)

    def rewind(self, place: int) -> None:
        self.rest = "".join(self._read[place:]) + self.rest
        del self._read[place:]

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        self._read.append(taken)
        return taken
