"""Text that arrives in pieces, read by code that is written as if it were all there.

A reader is a generator that yields whenever it needs more text. No step decides anything until
the text settles it, so a reader's result cannot depend on where the pieces were cut.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

GAP = r"\s{0,16}"  # Bounded, so that a run of spaces is neither held back nor rescanned for long.
_NOT_SPACE = regex.compile(r"\S")


class Scanner:
    """Every pattern must end in something definite: more text may not lengthen a match."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Pass over `pattern` if it comes next."""
        while found := pattern.match(self.text, self.position, partial=not self.ended):
            if not found.partial:
                self.position = found.end()
                return found
            yield
        return None

    def copy_until(
        self, pattern: regex.Pattern[str], write: Write
    ) -> Reading[regex.Match[str] | None]:
        """Write out the text before `pattern` and pass over it. None if the text ends first."""
        while True:
            found = pattern.search(self.text, self.position, partial=not self.ended)
            stop = found.start() if found else len(self.text)
            write(self.text[self.position : stop])
            self.position = stop
            if found and not found.partial:
                self.position = found.end()
                return found
            if self.ended:
                return None
            yield

    def skip_until(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        return self.copy_until(pattern, lambda text: None)

    def skip_space(self) -> Reading[None]:
        if found := (yield from self.skip_until(_NOT_SPACE)):
            self.position = found.start()
