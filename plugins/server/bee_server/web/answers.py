"""JSON answers of any length, which are never whole in memory and never hold the interpreter."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from ..workers import Workers
from .body import encode

CHUNK_BYTES = 1 << 18
_SHORT_LIST, _NUMBERS_AT_ONCE = 64, 4096
_JSON = "application/json"


class JsonAnswer:
    """Making one encodes its first chunk, which for most is all. It is for a worker's thread."""

    def __init__(self, value: object) -> None:
        self._parts = _parts(value)
        self._first = self._next_chunk()

    async def send(self, request: Request, send: Send, workers: Workers, seconds: float) -> None:
        """A client that takes no chunk for so many `seconds` is dropped."""
        chunk = self._first
        if len(chunk) < CHUNK_BYTES:
            await Response(chunk, media_type=_JSON)(request.scope, request.receive, send)
            return
        headers = [(b"content-type", _JSON.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with contextlib.suppress(TimeoutError):
            while chunk:
                async with asyncio.timeout(seconds):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await workers.run(self._next_chunk)
            await send({"type": "http.response.body"})

    def _next_chunk(self) -> bytes:
        chunk = bytearray()
        for part in self._parts:
            chunk += part
            if len(chunk) >= CHUNK_BYTES:
                break
        return bytes(chunk)


def _parts(value: object) -> Iterator[bytes]:
    """Objects and short lists are opened, to find the long lists and the iterators in them."""
    if isinstance(value, dict):
        yield b"{"
        for place, (name, item) in enumerate(value.items()):
            yield (b"," if place else b"") + encode(str(name)) + b":"
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for place, item in enumerate(_items(value)):
            yield b"," if place else b""
            yield from item
        yield b"]"
    else:
        yield encode(value)


def _items(items: list[object] | Iterator[object]) -> Iterator[Iterable[bytes]]:
    if isinstance(items, list) and len(items) <= _SHORT_LIST:
        return map(_parts, items)
    if isinstance(items, list) and isinstance(items[0], int | float):
        starts = range(0, len(items), _NUMBERS_AT_ONCE)
        return ([encode(items[at : at + _NUMBERS_AT_ONCE])[1:-1]] for at in starts)
    return ([encode(item)] for item in items)
