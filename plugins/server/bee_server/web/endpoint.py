"""A route's handler, with whatever goes wrong in it told to the client."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable

import attrs
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from .body import encode, error_response
from .errors import HttpError
from .events import Event


@attrs.frozen
class Endpoint:
    handle: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = _Answer(scope, receive, send)
        try:
            await self.handle(Request(scope, receive), answer.send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # Only a shutdown that has waited long enough does this.
            await answer.fail(HttpError(503, "The server is shutting down."))
        except Exception as fault:
            await answer.fail(HttpError.of(fault))
            # Its frames hold the body and the prompt, in a cycle that would linger.
            traceback.clear_frames(fault.__traceback__)


@attrs.define
class _Answer:
    """Notes how much of an answer has gone, since that decides the form of an error."""

    _scope: Scope
    _receive: Receive
    _send: Send
    _content_type: str | None = None
    _ended: bool = False

    async def send(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            self._content_type = Headers(raw=message.get("headers", [])).get("content-type", "")
        else:
            self._ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: HttpError) -> None:
        path = self._scope["path"]
        if self._content_type is None:
            await error_response(error, path)(self._scope, self._receive, self.send)
        elif "event-stream" in self._content_type:
            await self.send(
                {"type": "http.response.body", "body": Event.error(error, path).encode()}
            )
        elif "ndjson" in self._content_type:
            line = encode({"error": str(error)}) + b"\n"
            await self.send({"type": "http.response.body", "body": line})
