"""OpenAI's chat completions."""

from __future__ import annotations

from collections.abc import AsyncIterator

from bee_core.text.thinking import CLOSE, OPEN

from ..conversation import call_record, text_part
from ..fields import Fields, Json
from ..reading.blocks import Block, Delta
from ..reading.calls import arguments_object
from ..reply import Choice, Reply
from ..service import Service
from ..task import Chat, Task
from ..task_reader import MOST_LOGPROBS
from ..web.events import Event
from . import inputs, shapes

_ROLES = {"developer": "system", "function": "tool"}


def read(service: Service, body: Fields) -> Task:
    task = service.read_task(body)
    task.chat = Chat(
        [_read_message(service, each) for each in body.children("messages", required=True)],
        [inputs.read_function(each) for each in body.children("tools")],
        add_generation_prompt=body.get("add_generation_prompt", True),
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
    for call in fields.children("tool_calls"):
        function = call.child("function")
        arguments = arguments_object(function.raw("arguments"))
        record = call_record(call.get("id", ""), function.need("name", str), arguments)
        message.setdefault("tool_calls", []).append(record)
    return message


def _read_content(service: Service, message: Fields) -> list[Json]:
    if isinstance(text := message.raw("content"), str):
        return [text_part(text)] if text else []
    parts = []
    for part in message.children("content"):
        kind = part.word("type", ("text", "refusal", "image_url"))
        if kind != "image_url":
            parts.append(text_part(part.need(kind, str)))
        elif isinstance(url := part.raw(kind), str):
            parts.append(service.images.part(url))
        else:
            parts.append(service.images.part(part.child(kind).need("url", str)))
    return parts


def apply_template(service: Service, body: Fields) -> Json:
    task = read(service, body)
    assert task.chat is not None
    return {"prompt": service.conversations.text(task.chat, task.options)}


def whole(reply: Reply) -> Json:
    return {
        **shapes.envelope(reply, "chat.completion"),
        "choices": [_whole_choice(reply, choice) for choice in reply.choices],
        "usage": shapes.usage(reply),
        **shapes.closing_fields(reply.choices[0]),
    }


def _whole_choice(reply: Reply, choice: Choice) -> Json:
    writer = _MessageWriter(reply.task)
    deltas = [writer.delta(Delta(block, block.text, True)) for block in choice.parser.blocks]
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
        live, scores = shapes.live_fields(reply, step), shapes.logprobs(reply.engine, [step.piece])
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

    def delta(self, delta: Delta) -> Json:
        if delta.block.kind == "reasoning":
            fields = {"reasoning_content": delta.text}
            if self._legacy:
                fields["content"] = delta.text if self._in_tags else OPEN + delta.text
                self._in_tags = True
            return fields
        if delta.block.kind == "text":
            return {"content": self.end().get("content", "") + delta.text}
        self._calls += delta.opens
        call = _call(delta.block, delta.text) if delta.opens else _more_arguments(delta.text)
        return self.end() | {"tool_calls": [{"index": self._calls - 1, **call}]}

    def end(self) -> Json:
        in_tags, self._in_tags = self._in_tags, False
        return {"content": CLOSE} if in_tags else {}


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


def _more_arguments(text: str) -> Json:
    return {"function": {"arguments": text}}
