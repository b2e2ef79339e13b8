"""Calling the server's own routes, in this process and with the client's key."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import urlencode

from bee_core.contracts.serving import AsgiApp, AsgiMessage

from .wire import Json, OllamaError


class Upstream:
    def __init__(self, server: AsgiApp, scope: AsgiMessage) -> None:
        self._server = server
        self._scope = scope

    async def call(self, route: str, body: Json | None = None, **query: object) -> Any:
        """`route` is as in "POST /tokenize"."""
        async with self._reply(route, body, query) as chunks:
            return json.loads(b"".join([chunk async for chunk in chunks]))

    async def events(self, route: str, body: Json, **query: object) -> AsyncGenerator[Json]:
        """The objects of a stream of server-sent events."""
        async with self._reply(route, body, query) as chunks:
            rest = b""
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in (line for line in lines if line.startswith(b"data: {")):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise OllamaError(event["error"]["code"], event["error"]["message"])
                    yield event

    @contextlib.asynccontextmanager
    async def _reply(
        self, route: str, body: Json | None, query: dict[str, object]
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Leaving the block is hanging up."""
        method, path = route.split()
        keys = [h for h in self._scope["headers"] if h[0] in (b"authorization", b"x-api-key")]
        stated = urlencode({name: value for name, value in query.items() if value is not None})
        request = {"method": method, "path": path, "query_string": stated.encode(), "headers": keys}
        inward: asyncio.Queue[AsgiMessage] = asyncio.Queue()
        outward: asyncio.Queue[AsgiMessage | None] = asyncio.Queue()
        inward.put_nowait({"type": "http.request", "body": json.dumps(body or {}).encode()})
        serving = self._server({**self._scope, **request}, inward.get, outward.put)
        task = asyncio.ensure_future(serving)
        task.add_done_callback(lambda task: outward.put_nowait(None))

        async def chunks() -> AsyncIterator[bytes]:
            while message := await outward.get():
                yield message.get("body", b"")

        try:
            start = await outward.get()
            if start is None:
                raise OllamaError(500, "The request failed. See the server's log.")
            if start["status"] >= 400:
                error = json.loads(b"".join([chunk async for chunk in chunks()]))["error"]
                raise OllamaError(start["status"], error["message"])
            yield chunks()
        finally:
            task.cancel()
