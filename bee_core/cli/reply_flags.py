"""The flags of `bee run` that offer tools, limit thinking, or hold the answer to a grammar."""

from __future__ import annotations

import json
import os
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
    tools = _tools(settings["tools"])
    limit = {"reasoning_budget": GuardType("reasoning_budget", "", _ThoughtLimit)}
    return {
        "guards": limit if settings["reasoning_budget"] >= 0 else None,
        "tools": tools,
        "tool_choice": settings["tool_choice"] or (None if tools is None else "auto"),
        "json_schema": _schema(settings),
        "grammar": _given(settings, "grammar"),
    }


def _tools(given: str | None) -> Any:
    if given is None:
        return None
    inline = given.lstrip().startswith(("[", "{"))
    place = "--tools" if inline else given
    match _json(place, given if inline else read_text(given)):
        case list(tools) | {"tools": list(tools)}:  # The latter is a request, or an MCP listing.
            return [*map(_as_openai_has_it, tools)]
        case dict(tool):
            return [_as_openai_has_it(tool)]
    raise ConfigError(f"{place} must be a JSON list of tools.")


def _as_openai_has_it(tool: object) -> object:
    """Anthropic and MCP have their own names for the parameters, which would go unread."""
    match tool:
        case {"input_schema": schema, **rest} | {"inputSchema": schema, **rest}:
            return {"type": "function", "function": {**rest, "parameters": schema}}
    return tool


def _schema(settings: Settings) -> Any:
    if (source := _given(settings, "json_schema")) is None:
        return None
    place = settings["json_schema_file"] or "--json-schema"
    match _json(place, source):
        # OpenAI's wrappers. Taken for a schema, they would allow any JSON.
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)} | dict(schema):
            return schema
    raise ConfigError(f"{place} must be a JSON object.")


def _given(settings: Settings, name: str) -> str | None:
    flag = f"--{name.replace('_', '-')}"
    inline: str | None = settings[name]
    if (file := settings[f"{name}_file"]) is None:
        if inline is not None and os.path.isfile(inline):  # noqa: PTH113 - Path raises if it is long.
            raise ConfigError(f"{flag} takes the text itself. Use {flag}-file {inline}.")
        return inline
    if inline is not None:
        raise ConfigError(f"{flag} and {flag}-file give the same thing. Use one of them.")
    if not (source := read_text(file)).strip():
        raise ConfigError(f"{file} is empty. Fill it in, or leave out {flag}-file.")
    return source


def _json(place: str, source: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as fault:
        raise ConfigError(f"{place} is not JSON: {fault}.") from None
