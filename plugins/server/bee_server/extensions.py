"""How a request that has passed the server's checks is handed to an extension, and back."""

from __future__ import annotations

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .web.events import while_connected


async def hand_over(app: ASGIApp, request: Request, body: bytes, prefix: str, send: Send) -> None:
    """`app` reads the body again, and is cancelled if the client leaves."""
    unread = [body]

    async def receive() -> Message:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        return await request.receive()

    async def answer() -> None:
        path = request.scope["path"].removeprefix(prefix)
        await app({**request.scope, "path": path}, receive, send)

    await while_connected(request.receive, answer())


def with_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": prefix + scope["path"]}, receive, send)

    return prefixed
