"""The routes: a JSON body goes in, and one object or a line for each piece comes out."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from bee_core.contracts.options import Settings
from bee_core.contracts.serving import AsgiApp

from . import models, replies
from .upstream import Upstream
from .wire import Json, OllamaError, field

API_VERSION = "0.13.0"  # Clients refuse a server older than the features that they use.
OLLAMA_PORT = 11434

Handler = Callable[[Upstream, Json], Awaitable[Json] | AsyncIterator[Json]]


def routes(settings: Settings, server: AsgiApp) -> dict[str, AsgiApp]:
    handlers: dict[str, Handler] = {
        "GET /api/version": _version,
        "GET /api/tags": models.tags,
        "GET /api/ps": models.running,
        "POST /api/show": models.show,
        "POST /api/pull": models.pull,
        "DELETE /api/delete": models.delete,
        "POST /api/chat": replies.chat,
        "POST /api/generate": replies.generate,
        "POST /api/embed": replies.embed,
        "POST /api/embeddings": replies.embed_one,
        **dict.fromkeys(("POST /api/create", "POST /api/copy", "POST /api/push"), _not_offered),
    }
    apps = {route: _app(handler, server) for route, handler in handlers.items()}
    # The chat page must open without a key, which an extension's route would ask for.
    if settings["port"] == OLLAMA_PORT and not (settings["api_key"] or settings["api_key_file"]):
        apps["GET /"] = _greeting(server)
    return apps


async def _version(upstream: Upstream, body: Json) -> Json:
    return {"version": API_VERSION}


async def _not_offered(upstream: Upstream, body: Json) -> Json:
    raise OllamaError(501, "Bee does not make or upload models. Define one in --models-preset.")


def _greeting(server: AsgiApp) -> AsgiApp:
    """Clients know Ollama by these words. A browser gets the chat page."""

    async def app(scope: Any, receive: Any, send: Any) -> None:
        is_browser = "text/html" in Request(scope).headers.get("accept", "")
        await (server if is_browser else PlainTextResponse("Ollama is running"))(
            scope, receive, send
        )

    return app


def _app(handler: Handler, server: AsgiApp) -> AsgiApp:
    async def app(scope: Any, receive: Any, send: Any) -> None:
        try:
            body = _parsed(await Request(scope, receive).body())
            streams = field(body, "stream", bool) is not False
            answer = handler(Upstream(server, scope), body)
            if not isinstance(answer, AsyncIterator):
                response = _json(await answer)
            elif streams:
                lines = _ndjson(await anext(answer), answer)  # Until then, a fault has a status.
                response = StreamingResponse(lines, media_type="application/x-ndjson")
            else:
                response = _json(_joined([line async for line in answer]))
        except OllamaError as fault:
            response = _json({"error": str(fault)}, fault.status)
        await response(scope, receive, send)

    return app


def _parsed(body: bytes) -> Json:
    try:
        parsed: Json = json.loads(body or b"{}")
    except (ValueError, RecursionError) as fault:
        raise OllamaError(400, f"The body is not valid JSON: {fault!s:.200}.") from None
    return parsed


def _json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


async def _ndjson(first: Json, rest: AsyncIterator[Json]) -> AsyncIterator[str]:
    yield json.dumps(first) + "\n"
    try:
        async for line in rest:
            yield json.dumps(line) + "\n"
    except OllamaError as fault:
        yield json.dumps({"error": str(fault)}) + "\n"


def _joined(lines: list[Json]) -> Json:
    """The last line, with the pieces of them all."""
    whole: Json = {}
    for name in dict.fromkeys(name for line in lines for name in line):
        values = [line[name] for line in lines if name in line]
        if name == "message":
            whole[name] = _joined(values)
        elif name in ("content", "response", "thinking"):
            whole[name] = "".join(values)
        elif name == "logprobs":
            whole[name] = [score for scores in values for score in scores]
        else:
            whole[name] = values[-1]
    return whole
