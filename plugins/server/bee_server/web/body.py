"""JSON in and out, within limits."""

from __future__ import annotations

import asyncio
import json
import math
import re

from starlette.requests import Request
from starlette.responses import JSONResponse

from bee_core import RequestError

from ..fields import Fields
from .errors import HttpError

DEEPEST = 64
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


async def receive_body(request: Request, most_mib: int, seconds: float) -> bytes:
    most = most_mib << 20
    too_large = HttpError(413, f"The body is over {most_mib} MiB. Raise --max-body-mib.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"The body took over {seconds:g} s. Raise --timeout.") from None
    return bytes(body)


def parse_body(body: bytes) -> Fields:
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
