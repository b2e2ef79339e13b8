"""Options: declared once, they serve the command line, the environment and `Engine.load`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

# Takes text from a command line or a value from Python. Raises ValueError("expected ...").
Parser = Callable[[Any], Any]


@attrs.frozen
class Option:
    """One setting. Its name is its first flag with underscores: --ctx-size is `ctx_size`."""

    flags: tuple[str, ...]  # The long flag first, then its aliases.
    parse: Parser
    default: Any
    help: str
    group: str = attrs.field(default="model", kw_only=True)
    # Flags that set a `switch` to False. A switch takes no value on the command line.
    negations: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    # Variables beside LLAMA_ARG_<LONG_FLAG>, which a command that loads an engine reads.
    variables: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    repeatable: bool = attrs.field(default=False, kw_only=True)  # Each use adds to a tuple.
    # `Engine.generate` and its kin take it too.
    per_request: bool = attrs.field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return self.flags[0].lstrip("-").replace("-", "_")

    @property
    def positional(self) -> bool:
        """A command's own option whose first flag has no dashes is given by its place."""
        return not self.flags[0].startswith("-")

    @property
    def names(self) -> tuple[str, ...]:
        """The keywords that set it from Python: every long flag, with underscores."""
        return (self.name, *(f[2:].replace("-", "_") for f in self.flags[1:] if f[:2] == "--"))


@attrs.frozen
class Settings(Mapping[str, Any]):
    """Every option's value, and which of them the user stated."""

    _values: Mapping[str, Any]
    stated: frozenset[str] = frozenset()
    # For settings from a command line: each stated option as words that would state it again.
    words: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, kw_only=True)
    # Those that a variable or the settings file stated, rather than the line itself.
    implied: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def replace(self, **values: Any) -> Settings:
        return attrs.evolve(self, values={**self._values, **values})

    def with_defaults(self, **values: Any) -> Settings:
        """A command's own defaults, for those of these options that the user did not state."""
        return self.replace(**{name: values[name] for name in values.keys() - self.stated})


def switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError("expected on or off")
    return word in ("1", "true", "on", "yes")


def text(value: Any) -> str:
    return str(value)


def integer(low: int = -(2**63), high: int = 2**63 - 1) -> Parser:
    def parse(value: Any) -> int:
        try:
            number = int(value)
            exact = isinstance(value, str) or (number == value and not isinstance(value, bool))
        except (TypeError, ValueError, OverflowError):
            exact = False
        if not exact:
            raise ValueError("expected a whole number")
        _check_range(number, low, high)
        return number

    return parse


def real(low: float = -math.inf, high: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError("expected a number")
        _check_range(number, low, high)
        return number

    return parse


def choice(*words: str) -> Parser:
    def parse(value: Any) -> str:
        if value not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return str(value)

    return parse


def _check_range(number: float, low: float, high: float) -> None:
    if number < low:
        raise ValueError(f"expected at least {low}")
    if number > high:
        raise ValueError(f"expected at most {high}")
