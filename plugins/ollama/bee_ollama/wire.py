"""Ollama's errors and JSON fields."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from typing import Any

Json = dict[str, Any]

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "an array"}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"(\d{{1,18}}(?:\.\d+)?)({'|'.join(_SECONDS)})"


class OllamaError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def field(holder: object, name: str, kind: type) -> Any:
    """None if it is absent or null."""
    if not isinstance(holder, dict):
        raise OllamaError(400, f"Expected an object with '{name}', not {holder!r:.60}.")
    value = holder.get(name)
    if value is not None and type(value) is not kind:
        expected = _KINDS.get(kind, "an object")
        raise OllamaError(400, f"'{name}' must be {expected}, not {value!r:.60}.")
    return value


def keep_alive(body: Json) -> float | None:
    """Seconds, from a number or a duration such as 1h30m."""
    value = body.get("keep_alive")
    if value is None or value == "":
        return None
    if re.fullmatch(r"-?\d{1,18}(\.\d+)?", str(value)):
        return float(value)
    if not re.fullmatch(f"-?({_SPAN})+", str(value)):
        raise OllamaError(400, f"'keep_alive' must be seconds or as in 5m, not {value!r:.60}.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, value))
    return -seconds if value.startswith("-") else seconds


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
