"""llama-server's own routes: completion, and text to tokens and back."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from typing import Any

from ..fields import Fields, Json
from ..reply import Choice, Reply
from ..service import Service
from ..task import Task
from ..web.events import Event
from . import inputs, shapes
from .settings import generation_settings


def read(service: Service, body: Fields) -> Task:
    task = service.read_task(body)
    task.prompts = inputs.read_prompts(service.engine, body)
    wanted: list[object] = body.get("response_fields", [])
    if not all(isinstance(path, str) for path in wanted):
        raise body.fault("response_fields", "an array of strings")
    return task


def whole(reply: Reply) -> Json | list[Json]:
    results = []
    for choice in reply.choices:
        fields: Json = {"content": choice.result.text}
        if reply.task.body.raw("return_tokens"):
            fields["tokens"] = choice.result.tokens
        if reply.task.top_logprobs is not None:
            fields["completion_probabilities"] = shapes.logprobs(reply.engine, choice.pieces)
        results.append(_wanted(reply, result_fields(reply, choice, fields)))
    return results[0] if len(results) == 1 else results


async def stream(reply: Reply) -> AsyncIterator[Event]:
    async for step in reply.steps():
        choice, piece = step.choice, step.piece
        if step.last:
            yield Event(_wanted(reply, result_fields(reply, choice, {"content": ""})))
            continue
        fields = {
            "index": choice.index,
            "content": piece.text if piece else "",
            "tokens": [piece.token] if piece and piece.token >= 0 else [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": len(choice.pieces),
            "tokens_evaluated": choice.generation.counters.prompt_tokens,
        }
        if scores := list(shapes.logprobs(reply.engine, [piece])):
            fields["completion_probabilities"] = scores
        yield Event(fields | shapes.live_fields(reply, step))


def result_fields(reply: Reply, choice: Choice, output: Json) -> Json:
    engine, task, result = reply.engine, reply.task, choice.result
    generation, counters = choice.generation, choice.generation.counters
    biases = list(generation.settings["logit_bias"])
    if generation.settings["ignore_eos"]:
        biases += [(token, -math.inf) for token in sorted(engine.vocabulary.end_tokens)]
    settings = generation_settings(engine, task, generation.settings) | {
        "stop": generation.settings["stop"],
        "grammar": task.gbnf,
        "logit_bias": [
            {"token": token, "bias": bias if math.isfinite(bias) else None}
            for token, bias in biases
        ],
    }
    known = [token for token in generation.prompt.tokens.tolist() if token < len(engine.vocabulary)]
    return {
        "index": choice.index,
        "tokens": [],
        **output,
        "id_slot": choice.generation.slot,
        "stop": True,
        "model": reply.model,
        "tokens_predicted": counters.predicted,
        "tokens_evaluated": counters.prompt_tokens,
        "tokens_cached": counters.prompt_tokens + max(0, counters.predicted - 1),
        "generation_settings": settings,
        "prompt": engine.detokenize(known),
        "has_new_line": "\n" in result.text,
        "truncated": result.stop_detail == "context_full",
        "stop_type": result.stop_type,
        "stop_detail": result.stop_detail,
        "stopping_word": result.stopping_word,
        "reasoning_tokens": choice.token_counts["reasoning_tokens"],
        "visible_completion_tokens": choice.token_counts["visible_tokens"],
        **shapes.closing_fields(choice),
    }


def _wanted(reply: Reply, fields: Json) -> Json:
    paths = reply.task.body.raw("response_fields")
    if not paths:
        return fields
    return {path: value for path in paths if (value := _at(fields, path)) is not None}


def _at(value: Any, path: str) -> Any:
    for name in path.split("/"):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def tokenize(service: Service, body: Fields) -> Json:
    tokens = service.engine.tokenize(
        body.get("content", ""),
        add_special=body.get("add_special", False),
        parse_special=body.get("parse_special", True),
    )
    if not body.get("with_pieces", False):
        return {"tokens": tokens}
    pieces = (service.engine.vocabulary.piece(token, special=True) for token in tokens)
    return {"tokens": ({"id": t, "piece": _shown(p)} for t, p in zip(tokens, pieces, strict=True))}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(service: Service, body: Fields) -> Json:
    tokens: list[int] = body.get("tokens", [])
    size = len(service.engine.vocabulary)
    if not all(type(token) is int and 0 <= token < size for token in tokens):
        raise body.fault("tokens", f"an array of ids from 0 to {size - 1}")
    return {"content": service.engine.detokenize(tokens)}
