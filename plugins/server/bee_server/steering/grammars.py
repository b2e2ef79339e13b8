"""Grammars for JSON schemas and tool calls, in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from bee_core import RequestError

from .. import schemas
from ..fields import Json
from ..reading.calls import CallForm
from ..task import Tool
from . import strings
from .json_rules import json_rule, usable
from .matchers import one_line

# llguidance's time and stack grow with a grammar's size.
MOST_RULES, LONGEST_GBNF = 256, 32768


_CALL_RULES = {
    CallForm.JSON: r"""
        call: "<tool_call>" GAP? /\{\s{0,8}"name": ?/ tool GAP? "</tool_call>"
        ARGUMENTS: /,\s{0,8}"arguments": ?/
        END: /\s{0,4}\}/
        BETWEEN: /\n{1,2}/
    """,
    CallForm.XML: r"""
        call: "<tool_call>" GAP? "<function=" tool "</function>" GAP? "</tool_call>"
        text[lazy]: /(?s:.*)/ "</parameter>"
        BETWEEN: /\n{1,2}/
    """,
    CallForm.BARE: r"""
        call: /\{\s{0,8}("type": ?"function", ?)?"name": ?/ tool
        ARGUMENTS: /,\s{0,8}"parameters": ?/
        END: /\s{0,4}\}/
        BETWEEN: /; ?|\n/
    """,
}


def from_gbnf(text: str) -> str:
    if len(text) > LONGEST_GBNF or text.count("::=") > MOST_RULES:
        raise RequestError(f"'grammar' takes {MOST_RULES} rules in {LONGEST_GBNF} characters.")
    try:
        return gbnf_to_lark(text.removeprefix("\ufeff"))  # Clients send a file as they read it.
    except Exception as fault:  # The converter raises plain Exceptions.
        raise RequestError(f"'grammar' is not GBNF: {one_line(str(fault))}") from None


def from_schema(schema: Json, strict: bool) -> str:
    return f"start: {json_rule(usable(schema, strict, 'The JSON schema'), strict)}"


def from_tools(tools: Sequence[Tool], form: CallForm, several: bool, otherwise: str = "") -> str:
    """One call or `several`; or an answer by `otherwise`, a grammar from `from_schema`."""
    calls = "call (BETWEEN call)*" if several else "call"
    lines = [
        f"start: {calls} BETWEEN?" + otherwise.replace("start:", " |", 1),
        *map(str.strip, _CALL_RULES[form].strip().splitlines()),
        r"GAP: /[ \n]{1,2}/",
        "tool: " + " | ".join(f"tool{number}" for number in range(len(tools))),
    ]
    for number, tool in enumerate(tools):
        schema = usable({"type": "object"} | tool.schema, tool.strict, f"The tool {tool.name!r}")
        if form is CallForm.XML:
            lines += _xml_rules(f"tool{number}", tool, schema)
        else:
            name = _literal(f'"{tool.name}"')
            lines.append(f"tool{number}: {name} ARGUMENTS {json_rule(schema, tool.strict)} END")
    return "\n".join(lines)


def call_trigger(tools: Sequence[Tool], form: CallForm) -> re.Pattern[bytes]:
    """Finds where the model, left to itself, has begun a call."""
    if form is not CallForm.BARE:
        return re.compile(b"<tool_call>")
    names = b"|".join(re.escape(tool.name.encode()) for tool in tools)
    return re.compile(rb'\A\{\s{0,8}("type": ?"function", ?)?"name": ?"(' + names + b')"')


def _xml_rules(rule: str, tool: Tool, schema: Json) -> list[str]:
    """Required parameters come in the schema's order; the others may come anywhere."""
    lines: list[str] = []
    needed: list[str] = []
    optional: list[str] = []
    required = schemas.required(schema)
    for number, name in enumerate(dict.fromkeys([*schemas.properties(schema), *required])):
        tag = _literal(f"<parameter={name}>\n")
        parameter = schemas.parameter(schema, name)
        value = _xml_value(parameter, tool.strict)
        if value == "text" and (limited := _limited_text(tool, name, parameter)):
            value = f"{rule}_{number}_text"
            lines.append(f"{value}[lazy]: {limited}")
        lines.append(f'{rule}_{number}: {tag} {value} "\\n"')
        (needed if name in required else optional).append(f"{rule}_{number}")
    if not lines and schema.get("additionalProperties") is not False:
        lines.append(rf'{rule}_any: /<parameter=[^<>\n]{{1,128}}>\n/ text "\n"')
        optional.append(f"{rule}_any")
    extras = f" ({' | '.join(optional)})* " if optional else " "
    head = _literal(f"{tool.name}>\n")
    return [f"{rule}: {extras.join([head, *needed])}{extras}", *lines]


def _xml_value(schema: Json, strict: bool) -> str:
    if not schemas.takes_text(schema):
        # The template writes earlier calls' booleans as Python does, and models copy it.
        python = ' | "True" | "False"' if schema.get("type") == "boolean" else ""
        return f'({json_rule(schema, strict)}{python}) "\\n</parameter>"'
    if words := schemas.words(schema):
        return "(" + " | ".join(_literal(f"{word}\n</parameter>") for word in words) + ")"
    return "text"


def _limited_text(tool: Tool, name: str, schema: Json) -> str:
    """A terminal for a string parameter, if it has limits and they can be enforced."""
    kinds = (each for each in schemas.alternatives(schema) if each.get("type") != "null")
    limited = [strings.parameter_text(each, tool.strict) for each in kinds]
    if not all(limited):
        return ""
    terminal = " | ".join(f"({each})" for each in limited)
    fault = llguidance.LLMatcher.validate_grammar(f"start: TEXT\nTEXT: {terminal}")
    if fault and tool.strict:
        raise RequestError(f"The tool {tool.name!r} cannot be used, at {name!r}: {one_line(fault)}")
    return "" if fault else terminal


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
