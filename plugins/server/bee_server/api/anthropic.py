"""Anthropic's messages."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator

import attrs

from ..conversation import (
    call_record,
    chat_prompt,
    image_part,
    note_part,
    reference_part,
    text_part,
    whole_arguments,
)
from ..fields import Fields, Json, new_id
from ..reply import Block, Choice, Reply
from ..service import Service
from ..task import Chat, Task, Tool
from ..task_reader import report_idle
from ..web.events import Event
from . import inputs, shapes

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def read(service: Service, body: Fields) -> Task:
    body = inputs.with_extra_params(body)
    task = attrs.evolve(service.read_task(body), choices=1)
    messages = [{"role": "system", "content": _parts(service, body, "system")}]
    for message in body.children("messages", required=True):
        messages += _read_message(service, message)
    task.chat = Chat(messages, list(_read_tools(body)))
    choice = body.child("tool_choice")
    kind = choice.word("type", ("auto", "any", "tool", "none"), "auto")
    task.chat.tool_choice = "auto" if kind == "auto" else "none" if kind == "none" else "required"
    task.chat.named_tool = choice.need("name", str) if kind == "tool" else None
    if (single := choice.flag("disable_parallel_tool_use")) is not None:
        task.chat.parallel_calls = not single
    if "thinking" in body:
        thinking = body.child("thinking")
        task.think(thinking.need("type", str) != "disabled")
        if (budget := thinking.count("budget_tokens", 0)) is not None:
            task.reasoning_budget = budget
    if effort := body.child("output_config").get("effort", ""):
        task.set_effort(effort)
    inputs.read_format(task, body.child("output_format"))
    inputs.read_format(task, body.child("output_config").child("format"))
    return task


def _read_tools(body: Fields) -> Iterator[Tool]:
    for tool in body.children("tools"):
        if tool.get("type", "custom") == "custom" or "input_schema" in tool:
            yield Tool.read(tool, "input_schema")
        else:  # One that Anthropic's servers would run or describe, such as web search.
            report_idle(f"A tool of the type {tool.raw('type')!r:.60}")


def _read_message(service: Service, fields: Fields) -> Iterator[Json]:
    """Each tool result becomes a message of its own, ahead of what the user adds."""
    role = fields.word("role", ("user", "assistant", "system"))
    message: Json = {"role": role, "content": []}
    results = 0
    for block in _blocks(fields, "content"):
        match block.need("type", str):
            case "tool_result":
                results += 1
                content = _parts(service, block, "content")
                call = block.get("tool_use_id", "")
                yield {"role": "tool", "tool_call_id": call, "content": content}
            case "tool_use":
                arguments = block.raw("input")
                record = call_record(block.get("id", ""), block.need("name", str), arguments)
                message.setdefault("tool_calls", []).append(record)
            case "thinking":
                earlier = message.get("reasoning_content", "")
                message["reasoning_content"] = earlier + block.need("thinking", str)
            case "redacted_thinking":
                pass  # Only the service that wrote it can read it.
            case _:
                message["content"].append(_part(service, block))
    if message["content"] or not results:
        yield message


def _blocks(holder: Fields, name: str) -> list[Fields]:
    text = holder.raw(name)
    return [Fields(text_part(text))] if isinstance(text, str) else holder.children(name)


def _parts(service: Service, holder: Fields, name: str) -> list[Json]:
    return [_part(service, block) for block in _blocks(holder, name)]


def _part(service: Service, block: Fields) -> Json:
    match block.need("type", str):
        case "text":
            return text_part(block.need("text", str))
        case "image":
            source = block.child("source")
            if source.word("type", ("base64", "url", "file")) == "file":
                return note_part("An uploaded image")
            if source.raw("type") == "url":
                return image_part(service.images.part, source.need("url", str))
            return image_part(service.images.inline, source.need("data", str))
        case "document":
            source = block.child("source")
            if source.raw("type") == "text":
                return text_part(source.need("data", str))
            if source.raw("type") == "content":
                return _texts(source)
            return note_part(f"A document of the type {source.get('media_type', 'PDF'):.60}")
        case "search_result":
            return _texts(block)
        case "tool_reference":
            return reference_part(block.get("tool_name", ""))
        case kind:  # What Anthropic's servers ran themselves, and whatever they add next.
            return note_part(f"A block of the type {kind:.60}")


def _texts(holder: Fields) -> Json:
    return text_part("\n".join(block.get("text", "") for block in _blocks(holder, "content")))


def count_tokens(service: Service, body: Fields) -> Json:
    return {"input_tokens": len(chat_prompt(service.engine, read(service, body)))}


def whole(reply: Reply) -> Json:
    choice = reply.choices[0]
    content = [_content(block, block.text) for block in choice.all_blocks]
    message = _message(reply) | {"content": content, "usage": _usage(reply)}
    return message | _ending(choice) | shapes.closing_fields(choice)


async def stream(reply: Reply) -> AsyncIterator[Event]:
    choice = reply.choices[0]
    async for step in reply.steps():
        if step.first:  # Not sooner: only now is it known how much of the prompt was reused.
            usage = _usage(reply) | {"output_tokens": 0}
            yield Event.typed("message_start", message=_message(reply) | {"usage": usage})
        for delta in step.deltas:
            index = delta.block.index
            if delta.opens:
                if index:
                    yield Event.typed("content_block_stop", index=index - 1)
                empty = _content(delta.block, "")
                yield Event.typed("content_block_start", index=index, content_block=empty)
            kind, field = _DELTAS[delta.block.kind]
            change = {"type": kind, field: delta.text}
            yield Event.typed("content_block_delta", index=index, delta=change)
    if choice.all_blocks:
        yield Event.typed("content_block_stop", index=len(choice.all_blocks) - 1)
    extra = shapes.closing_fields(choice)
    yield Event.typed("message_delta", delta=_ending(choice), usage=_usage(reply), **extra)
    yield Event.typed("message_stop")


def _message(reply: Reply) -> Json:
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return text_part(text)
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    arguments = whole_arguments(text)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _ending(choice: Choice) -> Json:
    if choice.result.stop_type == "word":
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.result.stopping_word}
    return {"stop_reason": _STOP_REASONS[shapes.finish_reason(choice)], "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    cached = reply.total("cached")
    return {
        "input_tokens": reply.total("prompt_tokens") - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": reply.total("predicted"),
    }
