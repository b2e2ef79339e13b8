"""JSON in and out, within limits."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import re
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import JSONResponse

from bee_core import RequestError

from ..fields import Fields
from .errors import HttpError

DEEPEST = 64
FULL_BODIES = 8  # So many of the largest size may be in memory.
ALWAYS_RECEIVED = 1 << 18  # Bytes. A smaller body does not suffer for the large ones.
_ENCODER = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=list
)
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Bodies:
    """Receives bodies within a time and a size, and within a bound on all that are in memory."""

    def __init__(self, most_mib: int, seconds: float) -> None:
        self._most_mib = most_mib
        self._seconds = seconds
        self._held = 0

    @contextlib.asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the bound until the block ends."""
        body, received = bytearray(), 0
        try:
            self._check(int(request.headers.get("content-length", 0)))
            try:
                async with asyncio.timeout(self._seconds):
                    async for chunk in request.stream():
                        self._check(received + len(chunk))
                        body += chunk
                        received += len(chunk)
                        self._held += len(chunk)
            except TimeoutError:
                message = f"The body took over {self._seconds:g} s. Raise --timeout."
                raise HttpError(408, message) from None
            yield body
        finally:
            self._held -= received

    def _check(self, nbytes: int) -> None:
        most = self._most_mib << 20
        if nbytes > most:
            raise HttpError(413, f"The body is over {self._most_mib} MiB. Raise --max-body-mib.")
        if nbytes > ALWAYS_RECEIVED and self._held > FULL_BODIES * most:
            raise HttpError(503, "Too many large requests are arriving at once. Try again.")


def parse_body(body: bytes | bytearray) -> Fields:
    too_deep = RequestError(f"The body nests more than {DEEPEST} levels deep. Flatten it.")
    try:
        text = body.decode(json.detect_encoding(body))  # PowerShell saves a file as UTF-16.
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as fault:
        raise RequestError(f"The body is not valid JSON in UTF-8: {str(fault)[:200]}.") from None
    if _depth(value) > DEEPEST:
        raise too_deep
    if _ESCAPED_SURROGATE.search(text):  # JavaScript can cut a string inside a character.
        whole = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(whole.decode("utf-16", "replace"))
    return Fields(value)


def encode(value: object) -> bytes:
    """An iterator becomes an array."""
    return _ENCODER.encode(value).encode(errors="replace")


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return encode(content)


def error_response(error: HttpError, path: str) -> JsonResponse:
    headers = {"Retry-After": "1"} if error.status == 503 else None
    return JsonResponse(error.body(path), error.status, headers)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nests := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
    return depth
