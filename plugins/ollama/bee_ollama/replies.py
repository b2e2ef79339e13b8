"""Chatting, generating and embedding: from OpenAI's replies to Ollama's."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Callable

from . import models, translation
from .upstream import Upstream
from .wire import Json, OllamaError, field, keep_alive, timestamp

# Puts the content, and any thinking or calls, into a line.
Shape = Callable[[Json], Json]


def chat(upstream: Upstream, body: Json) -> AsyncIterator[Json]:
    def shape(parts: Json) -> Json:
        return {"message": {"role": "assistant", "content": "", **parts}}

    request = translation.chat(body) if field(body, "messages", list) else None
    return _lines(upstream, body, request, shape)


def generate(upstream: Upstream, body: Json) -> AsyncIterator[Json]:
    def shape(parts: Json) -> Json:
        return {"response": parts.pop("content", ""), **parts}

    asks = any(body.get(name) for name in ("prompt", "suffix", "images"))
    return _lines(upstream, body, translation.generate(body) if asks else None, shape)


async def embed(upstream: Upstream, body: Json) -> Json:
    started, dimensions = time.monotonic_ns(), field(body, "dimensions", int)
    request = {"truncate": field(body, "truncate", bool) is not False, "embd_normalize": 2}
    reply = await _embedded(
        upstream, body, body.get("input"), request | {"dimensions": dimensions or None}
    )
    return {
        "model": body.get("model"),
        "embeddings": [each["embedding"] for each in reply["data"]],
        "total_duration": time.monotonic_ns() - started,
        "prompt_eval_count": reply["usage"]["prompt_tokens"],
    }


async def embed_one(upstream: Upstream, body: Json) -> Json:
    """The older route, whose vector is not normalised."""
    request = {"truncate": True, "embd_normalize": -1}
    reply = await _embedded(upstream, body, field(body, "prompt", str), request)
    return {"embedding": reply["data"][0]["embedding"] if reply["data"] else []}


async def _embedded(upstream: Upstream, body: Json, texts: object, request: Json) -> Json:
    model = await models.find(upstream, body)
    if not texts:
        await _load_or_unload(upstream, model, keep_alive(body))
        return {"data": [], "usage": {"prompt_tokens": 0}}
    request |= {"model": model["id"], "input": texts}
    reply: Json = await upstream.call("POST /v1/embeddings", request, keep_alive=keep_alive(body))
    return reply


async def _load_or_unload(upstream: Upstream, model: Json, seconds: float | None) -> str:
    if seconds != 0:
        await upstream.call("POST /tokenize", {"model": model["id"]}, keep_alive=seconds)
        return "load"
    if model.get("status", {}).get("value") != "unloaded":
        await upstream.call("POST /models/unload", {"model": model["id"]})
    return "unload"


async def _lines(
    upstream: Upstream, body: Json, request: Json | None, shape: Shape
) -> AsyncIterator[Json]:
    """Without a request, the model is only loaded or unloaded."""
    started, seconds = time.monotonic_ns(), keep_alive(body)
    model = await models.find(upstream, body)

    def line(parts: Json, **outer: object) -> Json:
        head = {"model": body.get("model"), "created_at": timestamp(time.time())}
        return head | shape(parts) | {"done": "done_reason" in outer, **outer}

    if request is None:
        yield line({}, done_reason=await _load_or_unload(upstream, model, seconds))
        return
    route = "POST /v1/chat/completions" if "messages" in request else "POST /v1/completions"
    events = upstream.events(route, request | {"model": model["id"]}, keep_alive=seconds)
    calls: list[Json] = []
    last: Json = {}
    loaded = 0
    async with contextlib.aclosing(events):
        async for event in events:
            loaded = loaded or time.monotonic_ns()
            last |= {name: event[name] for name in ("timings", "usage") if event.get(name)}
            for choice in event["choices"]:
                last["reason"] = choice["finish_reason"]
                delta = choice.get("delta", {"content": choice.get("text")})
                _collect(calls, delta.get("tool_calls", ()))
                parts = {
                    "content": delta.get("content"),
                    "thinking": delta.get("reasoning_content"),
                }
                parts = {name: text for name, text in parts.items() if text}
                scores = (
                    {"logprobs": choice["logprobs"]["content"]} if choice.get("logprobs") else {}
                )
                if parts or scores:
                    yield line(parts, **scores)
    if "usage" not in last:
        raise OllamaError(500, "The reply broke off. See the server's log.")
    if whole := _whole_calls(calls):
        yield line({"tool_calls": whole})
    yield line(
        {},
        done_reason="length" if last["reason"] == "length" else "stop",
        total_duration=time.monotonic_ns() - started,
        load_duration=loaded - started,
        prompt_eval_count=last["usage"]["prompt_tokens"],
        prompt_eval_duration=math.ceil(last["timings"]["prompt_ms"] * 1e6),
        eval_count=last["usage"]["completion_tokens"],
        eval_duration=math.ceil(last["timings"]["predicted_ms"] * 1e6),
    )


def _collect(calls: list[Json], deltas: list[Json]) -> None:
    for delta in deltas:
        if delta["index"] == len(calls):
            calls.append({"id": delta["id"], "name": delta["function"]["name"], "arguments": ""})
        calls[delta["index"]]["arguments"] += delta["function"].get("arguments", "")


def _whole_calls(calls: list[Json]) -> list[Json]:
    """A call that the token limit cut short has no object to give. `done_reason` then says so."""
    whole = []
    for index, call in enumerate(calls):
        with contextlib.suppress(ValueError):
            arguments = json.loads(call["arguments"])
            function = {"index": index, "name": call["name"], "arguments": arguments}
            whole.append({"id": call["id"], "function": function})
    return whole
