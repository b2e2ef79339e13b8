"""Server-sent events that never fall silent, and work that ends when its client leaves."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NamedTuple, TypeVar

import attrs
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from ..fields import Json
from .body import encode
from .errors import HttpError, is_anthropic

T = TypeVar("T")

MOST_UNSENT_BYTES = 1 << 15
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the stream back.
]


class Event(NamedTuple):
    data: Json | str
    name: str = ""

    @classmethod
    def typed(cls, kind: str, **fields: Any) -> Event:
        """An event that names its type both outside its data and in it."""
        return cls({"type": kind, **fields}, kind)

    @classmethod
    def error(cls, error: HttpError, path: str) -> Event:
        return cls(error.body(path), "error" if is_anthropic(path) else "")

    def encode(self) -> bytes:
        data = self.data.encode() if isinstance(self.data, str) else encode(self.data)
        return (f"event: {self.name}\n".encode() if self.name else b"") + b"data: %b\n\n" % data


@attrs.define
class EventStream:
    send: Send
    path: str
    ping_seconds: float
    write_seconds: float
    _unsent: list[bytes] = attrs.field(factory=list)
    _unsent_bytes: int = 0
    _ready: asyncio.Event = attrs.field(factory=asyncio.Event)
    _taken: asyncio.Event = attrs.field(factory=asyncio.Event)

    async def run(self, events: AsyncIterator[Event]) -> None:
        ping = Event.typed("ping").encode() if is_anthropic(self.path) else b": keep-alive\n\n"
        await self.send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        producer = asyncio.create_task(self._produce(events))
        try:
            more = True
            while more:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.ping_seconds):
                        await self._ready.wait()
                self._ready.clear()
                more, body = not producer.done(), b"".join(self._unsent)
                self._unsent, self._unsent_bytes = [], 0
                self._taken.set()
                message = {"type": "http.response.body", "body": body or ping * more}
                async with asyncio.timeout(self.write_seconds):
                    await self.send(message | {"more_body": more})
        except TimeoutError:
            pass  # The client has stopped reading, which is as good as leaving.
        finally:
            producer.cancel()

    async def _produce(self, events: AsyncIterator[Event]) -> None:
        try:
            async for event in events:
                self._unsent.append(encoded := event.encode())
                self._unsent_bytes += len(encoded)
                self._ready.set()
                # Events may come faster than they are made into bytes, or than the client reads.
                if self._unsent_bytes > MOST_UNSENT_BYTES:
                    self._taken.clear()
                    await self._taken.wait()
        except Exception as fault:  # The status has been sent, so the error is an event.
            self._unsent.append(Event.error(HttpError.of(fault), self.path).encode())
        self._ready.set()


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do the work, or raise if the client hangs up first. The body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
