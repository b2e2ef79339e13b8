"""OpenAI's chat completions."""

from __future__ import annotations

from collections.abc import AsyncIterator

from ..conversation import (
    call_record,
    chat_prompt,
    chat_text,
    image_part,
    note_part,
    reference_part,
    text_part,
)
from ..fields import Fields, Json
from ..reply import Block, BlockDelta, Choice, Reply
from ..service import Service
from ..task import Chat, Task
from ..task_reader import MOST_LOGPROBS
from ..web.events import Event
from . import inputs, native, shapes

_OPEN, _CLOSE = "<think>", "</think>"  # Around a thought in the legacy format.
_ROLES = {"developer": "system", "function": "tool"}


def read(service: Service, body: Fields) -> Task:
    task = service.read_task(body)
    task.chat = Chat(
        [_read_message(service, each) for each in body.children("messages", required=True)],
        [inputs.read_function(each) for each in body.children("tools")],
        add_generation_prompt=body.get("add_generation_prompt", True),
        continue_final_message=bool(body.raw("continue_final_message")),
    )
    inputs.read_tool_choice(task.chat, body)
    inputs.read_format(task, body.child("response_format"))
    if body.get("logprobs", False):
        task.top_logprobs = body.count("top_logprobs", 0, MOST_LOGPROBS) or 0
    body.child("stream_options").get("include_usage", False)  # Checked before a stream begins.
    return task


def _read_message(service: Service, fields: Fields) -> Json:
    role = fields.word("role", ("system", "user", "assistant", "tool", *_ROLES))
    message: Json = {"role": _ROLES.get(role, role), "content": _read_content(service, fields)}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if name in fields:
            message[name] = fields.need(name, str)
    if isinstance(thought := fields.raw("reasoning"), str):  # The name that vLLM's clients use.
        message.setdefault("reasoning_content", thought)
    for call in fields.children("tool_calls"):
        function = call.child("function")
        arguments = function.raw("arguments")
        record = call_record(call.get("id", ""), function.need("name", str), arguments)
        message.setdefault("tool_calls", []).append(record)
    return message


def _read_content(service: Service, message: Fields) -> list[Json]:
    if isinstance(text := message.raw("content"), str):
        return [text_part(text)] if text else []
    parts = []
    for part in message.children("content"):
        kind = part.word("type", ("text", "refusal", "image_url", "file", "tool_reference"))
        if kind == "file":
            parts.append(note_part("A file"))
        elif kind == "tool_reference":
            parts.append(reference_part(part.need("name", str)))
        elif kind == "image_url":
            url = given if isinstance(given := part.raw(kind), str) else None
            parts.append(image_part(service.images.part, url or part.child(kind).need("url", str)))
        else:
            parts.append(text_part(part.need(kind, str)))
    return parts


def apply_template(service: Service, body: Fields) -> Json:
    return {"prompt": chat_text(service.engine, read(service, body))}


def count_tokens(service: Service, body: Fields) -> Json:
    count = len(chat_prompt(service.engine, read(service, body)))
    return {"object": "response.input_tokens", "input_tokens": count}


def whole(reply: Reply) -> Json:
    return {
        **shapes.envelope(reply, "chat.completion"),
        "choices": [_whole_choice(reply, choice) for choice in reply.choices],
        "usage": shapes.usage(reply),
        **shapes.closing_fields(reply.choices[0]),
        **_verbose(reply),
    }


def _verbose(reply: Reply) -> Json:
    """What /completion would have said, with the prompt as the model read it."""
    asked = reply.task.body.raw("verbose")
    if not (reply.engine.settings.get("verbose") if asked is None else asked):
        return {}
    choice = reply.choices[0]
    return {"__verbose": native.result_fields(reply, choice, {"content": choice.result.text})}


def _whole_choice(reply: Reply, choice: Choice) -> Json:
    writer = _MessageWriter(reply.task)
    deltas = [writer.delta(BlockDelta(block, block.text, True)) for block in choice.all_blocks]
    deltas.append(writer.end())
    message: Json = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas)}
    if thought := choice.text("reasoning"):
        message["reasoning_content"] = thought
    if calls := choice.blocks("call"):
        message["tool_calls"] = [_call(block, block.text) for block in calls]
    fields = {"index": choice.index, "message": message}
    if reply.task.top_logprobs is not None:
        fields["logprobs"] = {"content": shapes.logprobs(reply.engine, choice.pieces)}
    return fields | {"finish_reason": shapes.finish_reason(choice)}


async def stream(reply: Reply) -> AsyncIterator[Event]:
    envelope = shapes.envelope(reply, "chat.completion.chunk")
    writers = [_MessageWriter(reply.task) for _ in reply.choices]

    def chunk(choice: Choice, delta: Json, outer: Json, **inner: object) -> Event:
        fields = {"index": choice.index, "delta": delta, "finish_reason": None, **inner}
        return Event({**envelope, "choices": [fields], **outer})

    for choice in reply.choices:
        yield chunk(choice, {"role": "assistant", "content": None}, {})
    async for step in reply.steps():
        choice, writer = step.choice, writers[step.choice.index]
        live = shapes.live_fields(reply, step)
        scores = list(shapes.logprobs(reply.engine, [step.piece]))
        deltas = [writer.delta(delta) for delta in step.deltas]
        # A token that adds no text yet may still have figures to show.
        for delta in deltas or [{}] * bool(live or scores):
            yield chunk(
                choice, delta, live, **({"logprobs": {"content": scores}} if scores else {})
            )
            scores = []
        if step.last:
            reason = shapes.finish_reason(choice)
            yield chunk(choice, writer.end(), shapes.closing_fields(choice), finish_reason=reason)
    if reply.task.body.child("stream_options").raw("include_usage"):
        last = shapes.closing_fields(reply.choices[0])
        yield Event({**envelope, "choices": [], "usage": shapes.usage(reply), **last})
    yield Event("[DONE]")


class _MessageWriter:
    """One choice's deltas. The legacy format repeats the thinking in the content, in its tags."""

    def __init__(self, task: Task) -> None:
        self._legacy = task.reasoning_format == "deepseek-legacy"
        self._in_tags = False
        self._calls = 0

    def delta(self, delta: BlockDelta) -> Json:
        if delta.block.kind == "reasoning":
            fields = {"reasoning_content": delta.text}
            if self._legacy:
                fields["content"] = delta.text if self._in_tags else _OPEN + delta.text
                self._in_tags = True
            return fields
        if delta.block.kind == "text":
            return {"content": self.end().get("content", "") + delta.text}
        self._calls += delta.opens
        call = _call(delta.block, delta.text) if delta.opens else _more_arguments(delta.text)
        return self.end() | {"tool_calls": [{"index": self._calls - 1, **call}]}

    def end(self) -> Json:
        in_tags, self._in_tags = self._in_tags, False
        return {"content": _CLOSE} if in_tags else {}


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


def _more_arguments(text: str) -> Json:
    return {"function": {"arguments": text}}
