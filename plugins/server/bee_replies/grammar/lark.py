"""Writing a Lark grammar, a rule at a time."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

import llguidance

MOST_TRACKED = 64  # The bits of a rule's parameter.


class Lark:
    """A body that is added twice gets one name, which keeps the lexer small."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        """A name for a rule that the caller will add to `lines`."""
        return f"r{next(self._numbers)}"

    def rule(self, body: str) -> str:
        return self._add("r{}", "", body)

    def terminal(self, body: str) -> str:
        return self._add("T{}", "", body)

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._add("r{}", "[lazy]", body)

    def any_order(
        self, members: Sequence[tuple[str, str]], required: int, others: tuple[str, str] | None
    ) -> str:
        """One member or more, each once at most, and each of the first `required` for certain.

        A member is a pair: its form when another follows, and when it is the last. `others` may
        come any number of times, and so may the members beyond `MOST_TRACKED`.
        """
        name = self.new_name()
        every = [*members, others] if others else members
        bounded = not others and len(members) <= MOST_TRACKED
        room = f"bit_count_lt(_, {len(members) - 1})" if bounded else "true"
        complete = f"is_ones([0:{required}])" if required else "true"
        options = []
        for bit, (more, last) in enumerate(every):
            tracked = bit < min(len(members), MOST_TRACKED)
            unused, marked = (f"bit_clear({bit})", f"set_bit({bit})") if tracked else ("true", "_")
            done = f"bit_count_ge([0:{required}], {required - 1})" if bit < required else complete
            options.append(f"{self.rule(more)} {name}::{marked} %if and({unused}, {room})")
            options.append(f"{self.rule(last)} %if and({unused}, {done})")
        self.lines.append(f"{name}::_: " + "\n  | ".join(options))
        return f"{name}::0x0"

    def _add(self, spelling: str, options: str, body: str) -> str:
        if (key := (spelling + options, body)) not in self._names:
            self._names[key] = spelling.format(next(self._numbers))
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern(regex: str) -> str:
    return f"/{llguidance.regex_to_lark(regex, 'dws')}/"


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"
