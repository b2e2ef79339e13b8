"""Passing a request to a model's server, and its reply back as it comes."""

from __future__ import annotations

import json

import httpx
from starlette.requests import Request
from starlette.types import Send

from bee_core import BeeError

from .processes import ModelServer

# The rest concern the connection, or checks that have been made.
_NOT_PASSED = {b"host", b"origin", b"authorization", b"x-api-key", b"expect", b"content-length"}
_PER_CONNECTION = {b"connection", b"transfer-encoding", b"date"}
_STOPPED = "The model stopped during the reply. See the server's log; the next request reloads it."


async def forward(server: ModelServer, request: Request, send: Send) -> None:
    headers = [each for each in request.headers.raw if each[0] not in _NOT_PASSED | _PER_CONNECTION]
    url = httpx.URL(path=request.scope["path"]).copy_merge_params(dict(request.query_params))
    asked = server.client.stream(request.method, url, headers=headers, content=await request.body())
    started, events, last = False, False, b""
    try:
        async with asked as reply:
            lowered = [(name.lower(), value) for name, value in reply.headers.raw]
            kept = [each for each in lowered if each[0] not in _PER_CONNECTION]
            started, events = True, "event-stream" in reply.headers.get("content-type", "")
            await send(
                {"type": "http.response.start", "status": reply.status_code, "headers": kept}
            )
            async for chunk in reply.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except httpx.TransportError:
        if not started:
            raise BeeError(_STOPPED) from None
        if not events:
            return  # The connection closes short of the stated length.
        error = {"code": 500, "message": _STOPPED, "type": "server_error"}
        name = "event: error\n" if "/v1/messages" in url.path else ""
        last = f"\n\n{name}data: {json.dumps({'type': 'error', 'error': error})}\n\n".encode()
    await send({"type": "http.response.body", "body": last})
