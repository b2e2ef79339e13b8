"""The tools and the `tool_choice` of a request, as OpenAI's API has them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from bee_core import RequestError
from bee_core.contracts.replies import ReplyOptions, Tool


def callable_tools(options: ReplyOptions) -> tuple[list[Tool], bool]:
    """The tools that the reply may call, and whether it must call one."""
    tools = [_tool(definition) for definition in options.tools or ()]
    match options.tool_choice:
        case None | "auto":
            return tools, False
        case "none":
            return [], False
        case "required":
            wanted = "a tool"
        case {"function": {"name": str(name)}} | {"name": str(name)} | str(name):
            wanted, tools = repr(name), [tool for tool in tools if tool.name == name]
        case other:
            raise RequestError(
                f"'tool_choice' must be auto, required, none or a tool's name, not {other!r:.60}."
            )
    if not tools:
        raise RequestError(f"'tool_choice' asks for {wanted:.80}, which 'tools' lacks.")
    return tools, True


def _tool(definition: object) -> Tool:
    function = definition.get("function", definition) if isinstance(definition, Mapping) else None
    match function:
        case {"name": str(name), **rest} if re.fullmatch(r'[^\s<>"\\]{1,128}', name):
            schema = rest.get("parameters") or {}
            if isinstance(schema, Mapping):
                return Tool(name, dict(schema), bool(rest.get("strict")))
    raise RequestError(
        'A tool must be {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}, '
        f"with no spaces, quotes or <> in its name, not {definition!r:.80}."
    )
