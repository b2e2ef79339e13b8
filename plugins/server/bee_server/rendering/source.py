"""A reply's text, and the strategy that drafted each of its characters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

# Text, and the strategy that drafted it, if one did.
Run = tuple[str, str | None]
# Text, or an element as [tag, attributes, children].
Node = str | list[Any]


def element(tag: str, children: Iterable[Node] = (), **attributes: str) -> Node:
    return [tag, attributes, list(children)]


class Source:
    def __init__(self, runs: Iterable[Run]) -> None:
        runs = list(runs)
        self.text = "".join(text for text, _ in runs)
        self._strategies = [strategy for text, strategy in runs for _ in text]
        self._starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", self.text))]

    def line_start(self, number: int) -> int:
        return self._starts[number] if number < len(self._starts) else len(self.text)

    def line(self, number: int) -> str:
        return self.text[self.line_start(number) : self.line_start(number + 1)]

    def runs(self, start: int, end: int) -> list[Run]:
        runs = []
        for strategy, characters in itertools.groupby(self._strategies[start:end]):
            length = len(list(characters))
            runs.append((self.text[start : start + length], strategy))
            start += length
        return runs


class Painter:
    """Marks drafted text. The parser keeps no columns, so each piece is sought in its lines."""

    def __init__(self, source: Source, first_line: int, end_line: int) -> None:
        self._source = source
        self._at, self._end = source.line_start(first_line), source.line_start(end_line)

    def paint(self, text: str) -> list[Node]:
        runs = self.advance(text)
        return [element("mark", [run], strategy=by) if by else run for run, by in runs]

    def advance(self, text: str) -> list[Run]:
        start = self._source.text.find(text, self._at, self._end)
        if start < 0:  # The parser wrote it, as it does "<" for "&lt;".
            return [(text, None)]
        self._at = start + len(text)
        return self._source.runs(start, self._at)
