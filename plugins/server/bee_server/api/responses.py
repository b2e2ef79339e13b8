"""Replies in the form of OpenAI's responses."""

from __future__ import annotations

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from ..conversation import chat_prompt, whole_arguments
from ..fields import Fields, Json, new_id
from ..reply import Block, Reply
from ..service import Service
from ..task import Tool
from ..web.errors import HttpError
from ..web.events import Event
from . import shapes
from .responses_input import CUSTOM_INPUT, read

__all__ = ["count_tokens", "read", "stream", "whole"]

_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def count_tokens(service: Service, body: Fields) -> Json:
    count = len(chat_prompt(service.engine, read(service, body)))
    return {"object": "response.input_tokens", "input_tokens": count}


def whole(reply: Reply) -> Json:
    return _finished(reply, _begun(reply))


async def stream(reply: Reply) -> AsyncIterator[Event]:
    numbers, response = itertools.count(), _begun(reply)

    def event(kind: str, fields: Json) -> Event:
        return Event.typed(f"response.{kind}", sequence_number=next(numbers), **fields)

    for kind in ("created", "in_progress"):
        yield event(kind, {"response": response})
    try:
        async for step in reply.steps():
            live = shapes.live_fields(reply, step)
            if step.piece is None and not step.last:
                yield event("in_progress", {"response": response} | live)
            for delta in step.deltas:
                item = _Item(reply, delta.block)
                if delta.opens and delta.block.index:
                    before = step.choice.all_blocks[delta.block.index - 1]
                    for kind, fields in _Item(reply, before).closing("completed"):
                        yield event(kind, fields)
                for kind, fields in item.growing(delta.text, delta.opens):
                    yield event(kind, fields | live if kind.endswith(".delta") else fields)
    except Exception as fault:  # These clients look for a failure in the response itself.
        yield event("failed", {"response": response | _failure(fault)})
        return
    response = _finished(reply, response)
    for block in reply.choices[0].all_blocks[-1:]:
        for kind, fields in _Item(reply, block).closing(response["status"]):
            yield event(kind, fields)
    yield event(response["status"], {"response": response, "timings": response["timings"]})


def _failure(fault: Exception) -> Json:
    error = HttpError.of(fault)
    overflow = "context_length_exceeded" if "n_ctx" in error.fields else ""
    code = overflow or ("invalid_prompt" if error.status == 400 else "server_error")
    return {"status": "failed", "error": {"code": code, "message": str(error)}}


class _Item:
    """A block as an output item, and the events that build it."""

    def __init__(self, reply: Reply, block: Block) -> None:
        tools = reply.task.chat.tools if reply.task.chat else []
        unknown = Tool(block.name, "", {}, False, own_name=block.name)
        self._block = block
        self._tool = next((tool for tool in tools if tool.name == block.name), unknown)
        call = "ctc_" if self._tool.custom else "fc_"
        self._id = {"text": "msg_", "reasoning": "rs_", "call": call}[block.kind] + block.id
        self._place: Json = {"item_id": self._id, "output_index": block.index}
        if block.kind != "call":
            self._place["content_index"] = 0
        if block.kind == "text":
            self._place["logprobs"] = []

    def growing(self, text: str, opens: bool) -> Iterator[tuple[str, Json]]:
        block = self._block
        if opens:
            item = self.fields("in_progress")
            yield "output_item.added", {"output_index": block.index, "item": item}
        if opens and block.kind != "call":
            yield "content_part.added", self._place | {"part": self._part("")}
        if not self._tool.custom:
            yield f"{_EVENTS[block.kind]}.delta", self._place | {"delta": text}

    def closing(self, status: str) -> Iterator[tuple[str, Json]]:
        block, item = self._block, self.fields(status)
        done = f"{_EVENTS[block.kind]}.done"
        if self._tool.custom:  # Its text is known only once the JSON around it is whole.
            yield "custom_tool_call_input.delta", self._place | {"delta": item["input"]}
            yield "custom_tool_call_input.done", self._place | {"input": item["input"]}
        elif block.kind == "call":
            yield done, self._place | {"name": item["name"], "arguments": block.text}
        else:
            yield done, self._place | {"text": block.text}
            yield "content_part.done", self._place | {"part": self._part(block.text)}
        yield "output_item.done", {"output_index": block.index, "item": item}

    def fields(self, status: str) -> Json:
        block, tool, done = self._block, self._tool, status != "in_progress"
        item: Json = {"id": self._id, "status": status}
        text = block.text if done else ""
        if block.kind == "call":
            item |= {"call_id": f"call_{block.id}", "name": tool.own_name}
            if tool.namespace:
                item["namespace"] = tool.namespace
            if tool.custom:
                given = whole_arguments(text).get(CUSTOM_INPUT, "")
                return item | {"type": "custom_tool_call", "input": str(given)}
            return item | {"type": "function_call", "arguments": text}
        item["content"] = [self._part(text)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, text: str) -> Json:
        part = {"type": _EVENTS[self._block.kind], "text": text}
        return part | {"annotations": [], "logprobs": []} if self._block.kind == "text" else part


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
    status, blocks = "incomplete" if cut else "completed", choice.all_blocks
    output = [_Item(reply, b).fields(status if b is blocks[-1] else "completed") for b in blocks]
    return response | {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "completed_at": int(time.time()),
        "output": output,
        "usage": {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": reply.total("cached")},
            "output_tokens_details": {"reasoning_tokens": choice.token_counts["reasoning_tokens"]},
        },
        **shapes.closing_fields(choice),
    }
