"""Server-sent events that never fall silent, and work that ends when its client leaves."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NamedTuple

import attrs
from starlette.types import Receive, Send

from ..fields import Json
from .body import encode
from .errors import HttpError, is_anthropic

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
    _ready: asyncio.Event = attrs.field(factory=asyncio.Event)

    async def run(self, events: AsyncIterator[Event]) -> None:
        anthropic = is_anthropic(self.path)
        ping = Event.typed("ping").encode() if anthropic else b": keep-alive\n\n"
        await self.send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        producer = asyncio.create_task(self._produce(events, "error" if anthropic else ""))
        try:
            more = True
            while more:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.ping_seconds):
                        await self._ready.wait()
                self._ready.clear()
                more, body = not producer.done(), b"".join(self._unsent)
                self._unsent.clear()
                message = {"type": "http.response.body", "body": body or ping * more}
                async with asyncio.timeout(self.write_seconds):
                    await self.send(message | {"more_body": more})
        except TimeoutError:
            pass  # The client has stopped reading, which is as good as leaving.
        finally:
            producer.cancel()

    async def _produce(self, events: AsyncIterator[Event], error_name: str) -> None:
        try:
            async for event in events:
                self._unsent.append(event.encode())
                self._ready.set()
        except Exception as fault:  # The status has been sent, so the error is an event.
            self._unsent.append(Event(HttpError.of(fault).body(self.path), error_name).encode())
        self._ready.set()


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Do the work, unless the client hangs up first. The body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(hang_up())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
