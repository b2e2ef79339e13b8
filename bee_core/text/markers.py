"""Finding the texts of special tokens, and keeping those that users write from becoming tokens."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_DEEPEST_BRANCH = 16
_ESCAPE = str(10**15 + secrets.randbelow(9 * 10**15))  # Random, so that no text holds it.
_ESCAPED = re.compile(_ESCAPE + r"\d{7}")


def longest_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose `split` puts matches at the odd places."""
    ordered = sorted(texts)
    return re.compile(f"({_branches(ordered, 0)})" if ordered else r"\A(?!)")


def _branches(texts: list[str], depth: int) -> str:
    """Alternatives share their first characters, or each "<" would be tried on thousands."""
    if len(texts) < 8 or depth == _DEEPEST_BRANCH:
        return "|".join(re.escape(text[depth:]) for text in reversed(texts))
    groups = itertools.groupby(reversed(texts), lambda text: text[depth : depth + 1])
    return "|".join(
        f"{re.escape(letter)}(?:{_branches(sorted(group), depth + 1)})" for letter, group in groups
    )


class ControlText:
    """Tells the control tokens that a chat template writes from the same text in its input.

    In the input each is replaced by a long number, which passes through any of a template's
    filters. Once the template's own tokens have been found, the numbers become text again.
    """

    def __init__(self, texts: Collection[str]) -> None:
        self._controls = longest_of(texts)
        self._numbers = {text: f"{_ESCAPE}{n:07}" for n, text in enumerate(texts)}
        self._texts = {number: text for text, number in self._numbers.items()}

    def escape(self, value: Any) -> Any:
        """A copy of a string, or of nested lists and mappings, without control text."""
        if isinstance(value, str):
            return self._controls.sub(lambda found: self._numbers[found[0]], value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.escape, value))
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def unescape(self, text: str) -> str:
        return _ESCAPED.sub(lambda found: self._texts.get(found[0], found[0]), text)
