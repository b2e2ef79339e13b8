"""Turn keyword arguments into checked settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..contracts.errors import BeeError, ConfigError
from ..contracts.options import Option, Settings, switch
from . import hints


class OptionTable:
    """Options under every keyword that sets them."""

    def __init__(
        self,
        options: Iterable[Option],
        error: type[BeeError] = ConfigError,
        way_out: Callable[[str, Iterable[str]], str] = hints.way_out,
    ) -> None:
        self.options = tuple(options)
        self._error = error
        self._way_out = way_out
        self._by_name = {name: option for option in self.options for name in option.names}
        self._by_negation = {
            flag.lstrip("-").replace("-", "_"): option
            for option in self.options
            for flag in option.negations
        }

    def resolve(self, given: Mapping[str, Any], base: Settings | None = None) -> Settings:
        """`given` laid over `base`, or over the defaults. None leaves an option unstated."""
        if base is None:
            base = Settings({option.name: option.default for option in self.options})
        stated = dict(self._parse(name, value) for name, value in given.items())
        stated = {name: value for name, value in stated.items() if value is not None}
        return Settings({**base, **stated}, base.stated.union(stated))

    def _parse(self, name: str, value: Any) -> tuple[str, Any]:
        option = self._by_name.get(name) or self._by_negation.get(name)
        if option is None:
            advice = self._way_out(name, self._by_name) or "See `bee run --help` for the options."
            raise self._error(f"Unknown option {name!r}. {advice}")
        if value is None:
            return option.name, None
        try:
            if name in self._by_negation:
                return option.name, not switch(value)
            if option.repeatable:
                return option.name, tuple(option.parse(item) for item in _items(value))
            return option.name, option.parse(value)
        except ValueError as fault:
            label = option.flags[0] if self._error is ConfigError else name
            raise self._error(f"{label} got {value!r:.60}: {fault}.") from None


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.items()
    return value if isinstance(value, list | tuple) else [value]
