"""Requests to OpenAI's responses. Nothing is stored, so each carries its whole conversation."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from bee_core import RequestError

from ..conversation import call_record, image_part, note_part, text_part
from ..fields import Fields, Json
from ..service import Service
from ..task import Chat, Task, Tool
from ..task_reader import report_idle
from . import inputs

CUSTOM_INPUT = "input"  # A custom tool takes bare text, which the model passes as this argument.


def read(service: Service, body: Fields) -> Task:
    for name in ("previous_response_id", "conversation", "background"):
        if body.raw(name):
            raise RequestError(f"Bee stores no responses. Leave out '{name}'; send all of 'input'.")
    body = inputs.with_extra_params(body)
    task = attrs.evolve(service.read_task(body), choices=1)
    task.streams_overflow = task.stream  # Codex compacts its history on no other signal.
    if isinstance(text := body.raw("input"), str):
        items = [Fields({"role": "user", "content": text})]
    else:
        items = body.children("input", required=True)
    holders = [body, *(item for item in items if item.raw("type") == "additional_tools")]
    tools = [tool for holder in holders for tool in _read_tools(holder, task.warnings)]
    opening = {"role": "system", "content": [text_part(body.get("instructions", ""))]}
    task.chat = Chat([opening], _with_distinct_names(tools))
    for item in items:
        _read_item(service, item, task.chat)
    inputs.read_tool_choice(task.chat, body)
    if task.chat.named_tool:
        task.chat.named_tool = _shown_name(
            task.chat, body.child("tool_choice"), task.chat.named_tool
        )
    inputs.read_format(task, body.child("text").child("format"))
    return task


def _read_tools(holder: Fields, warnings: list[str], namespace: str = "") -> Iterator[Tool]:
    for fields in holder.children("tools"):
        match fields.get("type", "function"):
            case "namespace":
                yield from _read_tools(fields, warnings, fields.need("name", str))
            case "function":
                tool = inputs.read_function(fields)
                yield attrs.evolve(tool, namespace=namespace, own_name=tool.name)
            case "custom":
                yield attrs.evolve(_read_custom(fields, warnings), namespace=namespace)
            case kind:  # Coding clients offer web search and the like whoever serves them.
                report_idle(f"A tool of the type {kind!r:.60}")


def _read_custom(fields: Fields, warnings: list[str]) -> Tool:
    tool, about = Tool.read(fields), "The tool's whole input, as plain text."
    if grammar := fields.child("format").get("definition", ""):
        about += f" It must match this grammar:\n{grammar}"
        warnings.append(f"The grammar of the tool {tool.name!r} is shown, but not enforced.")
    parameter = {CUSTOM_INPUT: {"type": "string", "description": about}}
    schema = {"type": "object", "properties": parameter, "required": [CUSTOM_INPUT]}
    return attrs.evolve(tool, schema=schema, own_name=tool.name, custom=True)


def _with_distinct_names(tools: list[Tool]) -> list[Tool]:
    """The model sees a function's own name, unless another has taken it."""
    shown: dict[str, Tool] = {}
    latest = {(tool.namespace, tool.name): tool for tool in tools}
    for tool in sorted(latest.values(), key=lambda tool: bool(tool.namespace)):
        name = f"{tool.namespace}__{tool.name}" if tool.name in shown else tool.name
        shown[name] = attrs.evolve(tool, name=name)
    return list(shown.values())


def _shown_name(chat: Chat, holder: Fields, name: str) -> str:
    known = holder.get("namespace", ""), name
    return next(
        (tool.name for tool in chat.tools if (tool.namespace, tool.own_name) == known), name
    )


def _read_item(service: Service, item: Fields, chat: Chat) -> None:
    """The assistant's thought, text and calls are items apart, but one message to a template."""
    messages = chat.messages

    def turn() -> Json:
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    match kind := item.get("type", "message"):
        case "message":
            role = item.word("role", ("system", "developer", "user", "assistant"))
            content = _read_parts(service, item, "content")
            if role == "assistant":
                turn()["content"] += content
            else:
                messages.append(
                    {"role": "user" if role == "user" else "system", "content": content}
                )
        case "reasoning":
            parts = item.children("content") or item.children("summary")
            turn()["reasoning_content"] = "".join(part.need("text", str) for part in parts)
        case "function_call" | "custom_tool_call":
            custom = kind == "custom_tool_call"
            arguments = {CUSTOM_INPUT: item.get("input", "")} if custom else item.raw("arguments")
            name = _shown_name(chat, item, item.need("name", str))
            record = call_record(item.get("call_id", ""), name, arguments)
            turn().setdefault("tool_calls", []).append(record)
        case "function_call_output" | "custom_tool_call_output":
            output, call = _read_parts(service, item, "output"), item.get("call_id", "")
            messages.append({"role": "tool", "tool_call_id": call, "content": output})
        case "additional_tools":
            pass  # Its tools are on offer already.
        case "item_reference":
            raise RequestError("Bee stores no items. Send the item itself, not an item_reference.")
        case _:  # What OpenAI's servers ran themselves, and whatever they add next.
            note = note_part(f"An item of the type {kind:.60}")
            if kind.endswith("_call"):
                turn()["content"].append(note)
            else:
                messages.append({"role": "user", "content": [note]})


def _read_parts(service: Service, item: Fields, name: str) -> list[Json]:
    if isinstance(text := item.raw(name), str):
        return [text_part(text)]
    return [_read_part(service, part) for part in item.children(name)]


def _read_part(service: Service, part: Fields) -> Json:
    match kind := part.need("type", str):
        case "input_text" | "output_text" | "text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image" if "image_url" in part:
            return image_part(service.images.part, part.need("image_url", str))
    return note_part(f"A part of the type {kind:.60}")
