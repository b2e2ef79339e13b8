"""Fitting a conversation to what the model's chat template can show."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from bee_core.contracts.replies import Conversation, Json, ToolCall

from .json_text import arguments_object, dump
from .template import EFFORTS, GENERIC, Template

_TOOL_GUIDE = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_FILLER: Json = {"role": "assistant", "content": "…"}


def fit(template: Template, conversation: Conversation) -> Conversation:
    reply_format, tools = template.format, conversation.tools
    variables = _variables(template, conversation.variables)
    messages = [dict(message) for message in conversation.messages]
    calls = [call for each in messages for call in each.get("tool_calls") or ()]
    if not all(map(_function, calls)) or not all(isinstance(t, Mapping) for t in tools or ()):
        return attrs.evolve(conversation, variables=variables)  # Only its template knows the shape.
    if not template.left_alone(tools, conversation.tool_choice):
        messages = _with_calls_shown(template, messages)
        if tools and (reply_format.name == GENERIC.name or not template.lists_tools):
            listing = "\n".join(dump(tool.get("function", tool)) for tool in tools)
            messages, tools = _with_system(messages, _TOOL_GUIDE.format(tools=listing)), None
    messages = _place_system(template, messages)
    if len(messages) > 1 and template.alternates:
        messages = _alternating(messages)
    if any(each["role"] == "assistant" for each in messages) and template.needs_thoughts:
        messages = [{"reasoning_content": ""} | each for each in messages]
    if not tools and template.needs_tool_list:
        tools = []
    return Conversation([*map(reply_format.adapt, messages)], tools, variables)


def _with_calls_shown(template: Template, messages: list[Json]) -> list[Json]:
    messages = [*map(_with_object_arguments, messages)]
    if template.format.name == GENERIC.name:
        messages = [*map(_result_as_text, messages)]
    if write := template.format.write:
        return [_calls_as_text(message, write) for message in messages]
    several = any(len(each.get("tool_calls", ())) > 1 for each in messages)
    return list(_one_call_each(messages)) if several and not template.parallel_calls else messages


def _variables(template: Template, given: Mapping[str, Any]) -> Json:
    """llama.cpp's defaults, and the nearest effort that the template knows."""
    variables = {"enable_thinking": True, "date_string": time.strftime("%d %b %Y"), **given}
    if template.needs_functions:  # The tools are listed in a message instead.
        variables = {"functions": "", "datetime": time.strftime("%b %d %Y"), **variables}
    effort = variables.get("reasoning_effort")
    if effort in EFFORTS and effort not in template.efforts:
        known = [level for level in reversed(template.efforts) if level != "none"]  # Ties go up.
        variables["reasoning_effort"] = min(
            known,
            key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)),
            default=effort,
        )
    return variables


def _function(call: object) -> Json | None:
    """A call's name and arguments. None if it has neither of the usual shapes."""
    match call:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            return {"name": name, "arguments": arguments_object(rest.get("arguments"))}
    return None


def _with_object_arguments(message: Json) -> Json:
    """OpenAI's clients hold arguments as JSON text, and templates take them as an object."""
    calls = [
        {**call, "function": _function(call)} for call in message.pop("tool_calls", None) or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _result_as_text(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _calls_as_text(message: Json, write: Callable[[ToolCall], str]) -> Json:
    functions = [call["function"] for call in message.pop("tool_calls", ())]
    calls = [write(ToolCall(each["name"], each["arguments"])) for each in functions]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """A message's later calls each get a message of their own, after the result before them."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            calls = message.get("tool_calls", [])
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
            yield message | {"tool_calls": calls[:1]} if calls else message
        else:
            yield message
            if waiting:
                yield waiting.pop(0)
    yield from waiting


def _with_system(messages: list[Json], text: str) -> list[Json]:
    if messages and messages[0]["role"] == "system":
        return [_joined(messages[0], {"content": text}), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _place_system(template: Template, messages: list[Json]) -> list[Json]:
    """A late system message stays in its place, so that the prompt before it can be reused."""
    first, rest = messages[:1], messages[1:]
    rest = [
        each | {"role": "user"} if each["role"] == "system" and not template.late_system else each
        for each in rest
    ]
    if not first or first[0]["role"] != "system" or template.system:
        return first + rest
    opening = first[0] | {"role": "user"}
    if rest and rest[0]["role"] == "user":
        return [_joined(opening, rest[0]), *rest[1:]]
    return [opening, *rest]


def _alternating(messages: list[Json]) -> list[Json]:
    """Neighbours from one side are joined, and a turn that the template demands is filled in."""
    fitted: list[Json] = []
    spoke = "assistant"  # Calls and their results do not count as turns.
    for message in messages:
        role = message["role"]
        last = fitted[-1] if fitted else {}
        if role in ("user", "assistant") and last.get("role") == role and "tool_calls" not in last:
            fitted[-1] = _joined(last, message)
            spoke = "user" if "tool_calls" in message else spoke
            continue
        if role in ("user", "assistant") and "tool_calls" not in message:
            if role == spoke:
                fitted.append(_FILLER | {"role": "user" if role == "assistant" else "assistant"})
            spoke = role
            message = message if message["content"] else _FILLER | {"role": role}
        fitted.append(message)
    return fitted


def _joined(first: Json, second: Json) -> Json:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return first | second | {"content": content}
