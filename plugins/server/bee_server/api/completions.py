"""OpenAI's text completions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import AsyncIterator, Sequence

from bee_core import Engine, Piece

from ..fields import Fields, Json
from ..infill_prompt import InfillPrompt
from ..reply import Choice, Reply
from ..service import Service
from ..task import Task
from ..task_reader import MOST_LOGPROBS
from ..web.events import Event
from . import inputs, shapes


def read(service: Service, body: Fields) -> Task:
    task = service.read_task(body)
    if suffix := body.get("suffix", ""):
        infill = InfillPrompt(service.engine)
        task.prompts = [infill.middle(infill.plain(body.get("prompt", "")), infill.plain(suffix))]
    else:
        task.prompts = inputs.read_prompts(service.engine, body)
    inputs.read_format(task, body.child("response_format"))
    if "logprobs" in body:
        task.top_logprobs = body.count("logprobs", 0, MOST_LOGPROBS)
    return task


def whole(reply: Reply) -> Json:
    return {
        **shapes.envelope(reply, "text_completion"),
        "choices": [_choice(reply, each, each.pieces, 0, ended=True) for each in reply.choices],
        "usage": shapes.usage(reply),
        **shapes.closing_fields(reply.choices[0]),
    }


async def stream(reply: Reply) -> AsyncIterator[Event]:
    envelope = shapes.envelope(reply, "text_completion")
    offsets, running = [0] * len(reply.choices), len(reply.choices)
    async for step in reply.steps():
        choice, pieces = step.choice, [step.piece] if step.piece else []
        fields = _choice(reply, choice, pieces, offsets[choice.index], step.last)
        offsets[choice.index] += len(fields["text"])
        extra = shapes.closing_fields(choice) if step.last else shapes.live_fields(reply, step)
        running -= step.last
        if not running:
            extra["usage"] = shapes.usage(reply)
        if fields["text"] or fields["logprobs"] or extra:
            yield Event({**envelope, "choices": [fields], **extra})
    yield Event("[DONE]")


def _choice(
    reply: Reply, choice: Choice, pieces: Sequence[Piece], offset: int, ended: bool
) -> Json:
    return {
        "index": choice.index,
        "text": "".join(piece.text for piece in pieces),
        "logprobs": _logprobs(reply.engine, pieces, offset),
        "finish_reason": shapes.finish_reason(choice) if ended else None,
    }


def _logprobs(engine: Engine, pieces: Sequence[Piece], offset: int) -> Json | None:
    """llama-server's `content`, and OpenAI's parallel arrays."""
    if not (count := len(shapes.scored(engine, pieces))):
        return None
    entries = functools.partial(shapes.logprobs, engine, pieces)
    starts = itertools.accumulate((len(piece.text) for piece in pieces), initial=offset)
    return {
        "content": entries(),
        "tokens": (entry["token"] for entry in entries()),
        "token_logprobs": (entry["logprob"] for entry in entries()),
        "top_logprobs": ({t["token"]: t["logprob"] for t in e["top_logprobs"]} for e in entries()),
        "text_offset": list(starts)[:count],
    }
