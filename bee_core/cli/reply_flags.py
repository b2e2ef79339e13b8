"""The flags of `bee run` that offer tools, limit thinking, or hold the answer to a grammar."""

from __future__ import annotations

import json
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, integer, text
from ..contracts.steering import GuardContext, GuardType, Intervention
from ..engine.keywords import GenerateOptions
from ..files import read_text

OPTIONS = (
    Option(("--tools",), text, None, "tools as OpenAI's API takes them: a JSON list, or its file"),
    Option(("--tool-choice",), text, None, "auto, required, none, or a tool's name"),
    Option(("--json-schema", "-j"), text, None, "a JSON schema that the answer must follow"),
    Option(("--json-schema-file", "-jf"), text, None, "the same, from a file"),
    Option(("--grammar",), text, None, "a GBNF grammar that the answer must follow"),
    Option(("--grammar-file",), text, None, "the same, from a file"),
    Option(("--reasoning-budget",), integer(-1), -1, "most tokens of thought; -1 is no limit"),
    Option(("--reasoning-budget-message",), text, "", "the last words of a thought that is cut"),
)


class _ThoughtLimit:
    def __init__(self, context: GuardContext) -> None:
        self._thinking = context.thinking
        self._left: int = context.settings["reasoning_budget"]
        self._message: str = context.settings["reasoning_budget_message"]

    def review(self, token: int) -> Intervention | None:
        spent = self._thinking.inside and self._left <= 0
        return Intervention(force=self._thinking.closing(self._message)) if spent else None

    def advance(self, token: int, forced: bool) -> None:
        self._left -= self._thinking.inside

    def report(self) -> dict[str, Any]:
        return {}


def read(settings: Settings) -> GenerateOptions:
    """Files are read and parsed now, so that a mistake shows before the model loads."""
    tools: str | None = settings["tools"]
    if tools is not None and not tools.lstrip().startswith("["):
        tools = read_text(tools)
    limit = {"reasoning_budget": GuardType("reasoning_budget", "", _ThoughtLimit)}
    return {
        "guards": limit if settings["reasoning_budget"] >= 0 else None,
        "tools": _json("--tools", tools, list),
        "tool_choice": settings["tool_choice"] or ("auto" if tools else None),
        "json_schema": _json("--json-schema", _given(settings, "json_schema"), dict),
        "grammar": _given(settings, "grammar"),
    }


def _given(settings: Settings, name: str) -> str | None:
    inline: str | None = settings[name]
    if (file := settings[f"{name}_file"]) is None:
        return inline
    if inline is not None:
        flag = f"--{name.replace('_', '-')}"
        raise ConfigError(f"{flag} and {flag}-file give the same thing. Use one of them.")
    return read_text(file)


def _json(flag: str, source: str | None, kind: type) -> Any:
    if source is None:
        return None
    try:
        value = json.loads(source)
    except (ValueError, RecursionError) as fault:
        raise ConfigError(f"{flag} is not JSON: {fault}.") from None
    if not isinstance(value, kind):
        raise ConfigError(f"{flag} must be a JSON {'list' if kind is list else 'object'}.")
    return value
