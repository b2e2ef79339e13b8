"""Typed access to a request's JSON, with errors that name the field."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

from bee_core import RequestError

T = TypeVar("T")
Json = dict[str, Any]

_KINDS: Mapping[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "an array",
    dict: "an object",
}


class Fields:
    """One JSON object. A field that is null counts as absent."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise RequestError(f"{repr(path) if path else 'The body'} must be a JSON object.")
        self.values: Json = {name: value for name, value in values.items() if value is not None}
        self._path = path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def raw(self, name: str) -> Any:
        return self.values.get(name)

    def need(self, name: str, kind: type[T]) -> T:
        if name not in self:
            raise RequestError(f"'{self._name(name)}' is required")
        value = self.values[name]
        if type(value) is not kind:
            raise self.fault(name, _KINDS[kind])
        return value

    def get(self, name: str, default: T) -> T:
        """A field of the same type as its default."""
        return self.need(name, type(default)) if name in self else default

    def flag(self, name: str) -> bool | None:
        return self.need(name, bool) if name in self else None

    def count(self, name: str, low: int, high: int = 2**31) -> int | None:
        if name not in self:
            return None
        if not low <= (number := self.need(name, int)) <= high:
            raise self.fault(name, f"from {low} to {high}")
        return number

    def word(self, name: str, words: tuple[str, ...], default: str | None = None) -> str:
        word = self.need(name, str) if default is None else self.get(name, default)
        if word not in words:
            raise self.fault(name, f"one of {', '.join(words)}")
        return word

    def child(self, name: str) -> Fields:
        return Fields(self.values.get(name, {}), self._name(name))

    def children(self, name: str, *, required: bool = False) -> list[Fields]:
        items: list[object] = self.need(name, list) if required else self.get(name, [])
        if required and not items:
            raise self.fault(name, "an array with at least one item")
        return [Fields(item, f"{self._name(name)}[{index}]") for index, item in enumerate(items)]

    def fault(self, name: str, expected: str) -> RequestError:
        return RequestError(f"'{self._name(name)}' must be {expected}, not {self.raw(name)!r:.60}.")

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
