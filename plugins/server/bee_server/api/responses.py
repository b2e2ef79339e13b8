"""OpenAI's responses. Nothing is stored, so each request carries its whole conversation."""

from __future__ import annotations

import itertools
import time
from collections.abc import AsyncIterator, Iterator

import attrs

from bee_core import RequestError

from ..conversation import call_record, text_part
from ..fields import Fields, Json, new_id
from ..reading.blocks import Block
from ..reading.calls import arguments_object
from ..reply import Reply
from ..service import Service
from ..task import Chat, Task
from ..task_reader import report_idle
from ..web.events import Event
from . import inputs, shapes

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def read(service: Service, body: Fields) -> Task:
    for name in ("previous_response_id", "conversation", "background"):
        if body.raw(name):
            raise RequestError(f"Bee stores no responses. Leave out '{name}'; send all of 'input'.")
    task = attrs.evolve(service.read_task(body), choices=1)
    messages = [{"role": "system", "content": [text_part(body.get("instructions", ""))]}]
    if isinstance(text := body.raw("input"), str):
        messages.append({"role": "user", "content": [text_part(text)]})
    else:
        for item in body.children("input", required=True):
            _read_item(service, item, messages)
    task.chat = Chat(messages)
    for tool in body.children("tools"):
        if tool.get("type", "function") == "function":
            task.chat.tools.append(inputs.read_function(tool))
        else:  # Coding clients offer web search and the like whoever serves them.
            report_idle(f"A tool of the type {tool.raw('type')!r:.60}")
    inputs.read_tool_choice(task.chat, body)
    inputs.read_format(task, body.child("text").child("format"))
    return task


def _read_item(service: Service, item: Fields, messages: list[Json]) -> None:
    """The assistant's thought, text and calls are items apart, but one message to a template."""

    def turn() -> Json:
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    kind = item.word("type", _ITEMS, "message")
    if kind == "reasoning":
        parts = item.children("content") or item.children("summary")
        turn()["reasoning_content"] = "".join(part.need("text", str) for part in parts)
    elif kind == "function_call":
        arguments = arguments_object(item.raw("arguments"))
        record = call_record(item.get("call_id", ""), item.need("name", str), arguments)
        turn().setdefault("tool_calls", []).append(record)
    elif kind == "function_call_output":
        output = _read_parts(service, item, "output")
        messages.append(
            {"role": "tool", "tool_call_id": item.get("call_id", ""), "content": output}
        )
    elif (role := item.word("role", ("system", "developer", "user", "assistant"))) == "assistant":
        turn()["content"] += _read_parts(service, item, "content")
    else:
        content = _read_parts(service, item, "content")
        messages.append({"role": "user" if role == "user" else "system", "content": content})


def _read_parts(service: Service, item: Fields, name: str) -> list[Json]:
    if isinstance(text := item.raw(name), str):
        return [text_part(text)]
    return [
        service.images.part(part.need("image_url", str))
        if part.word("type", ("input_text", "output_text", "input_image")) == "input_image"
        else text_part(part.need("text", str))
        for part in item.children(name)
    ]


def whole(reply: Reply) -> Json:
    return _finished(reply, _begun(reply))


async def stream(reply: Reply) -> AsyncIterator[Event]:
    numbers, blocks = itertools.count(), reply.choices[0].parser.blocks

    def event(kind: str, fields: Json) -> Event:
        return Event.typed(f"response.{kind}", sequence_number=next(numbers), **fields)

    response = _begun(reply)
    for kind in ("created", "in_progress"):
        yield event(kind, {"response": response})
    async for step in reply.steps():
        for delta in step.deltas:
            block = delta.block
            if delta.opens:
                ending = _closing(blocks[block.index - 1]) if block.index else ()
                for kind, fields in (*ending, *_opening(block)):
                    yield event(kind, fields)
            yield event(f"{_EVENTS[block.kind]}.delta", _place(block) | {"delta": delta.text})
    for kind, fields in _closing(blocks[-1]) if blocks else ():
        yield event(kind, fields)
    yield event("completed", {"response": _finished(reply, response)})


def _opening(block: Block) -> Iterator[tuple[str, Json]]:
    yield "output_item.added", {"output_index": block.index, "item": _item(block, done=False)}
    if block.kind != "call":
        yield "content_part.added", _place(block) | {"part": _part(block, "")}


def _closing(block: Block) -> Iterator[tuple[str, Json]]:
    done = f"{_EVENTS[block.kind]}.done"
    if block.kind == "call":
        yield done, _place(block) | {"name": block.name, "arguments": block.text}
    else:
        yield done, _place(block) | {"text": block.text}
        yield "content_part.done", _place(block) | {"part": _part(block, block.text)}
    yield "output_item.done", {"output_index": block.index, "item": _item(block)}


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _place(block: Block) -> Json:
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    return place | {"logprobs": []} if block.kind == "text" else place


def _part(block: Block, text: str) -> Json:
    part = {"type": _EVENTS[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block, done: bool = True) -> Json:
    item: Json = {"id": _item_id(block), "status": "completed" if done else "in_progress"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text * done}
        return item | {"type": "function_call", **call}
    item["content"] = [_part(block, block.text)] if done else []
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _begun(reply: Reply) -> Json:
    body = reply.task.body
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": reply.created,
        "model": reply.model,
        "status": "in_progress",
        "output": [],
        "tools": body.raw("tools") or [],
        "tool_choice": body.raw("tool_choice") or "auto",
        "parallel_tool_calls": body.raw("parallel_tool_calls") is not False,
    }


def _finished(reply: Reply, response: Json) -> Json:
    choice = reply.choices[0]
    read, written = reply.total("prompt_tokens"), reply.total("predicted")
    cut = shapes.finish_reason(choice) == "length"
    return response | {
        "status": "completed",  # As llama-server has it, even of a reply that was cut.
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "completed_at": int(time.time()),
        "output": [_item(block) for block in choice.parser.blocks],
        "usage": {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": reply.total("cached")},
            "output_tokens_details": {"reasoning_tokens": choice.token_counts["reasoning_tokens"]},
        },
        **shapes.closing_fields(choice),
    }
