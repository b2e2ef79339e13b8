"""POST /page/render. It needs no model, so stored chats can be read while one loads."""

from __future__ import annotations

import asyncio

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from bee_core import RequestError

from ..fields import Json
from ..web.body import JsonResponse, parse_body
from ..web.errors import HttpError
from .source import Source
from .streaming import render_growing
from .tree import render

MOST_MIB = 2  # The page shows a larger reply as plain text.


async def handle(scope: Scope, receive: Receive, send: Send) -> None:
    body = await Request(scope, receive).body()
    if len(body) > MOST_MIB << 20:
        raise HttpError(413, f"The text is over {MOST_MIB} MiB. Render it in parts.")
    await JsonResponse(await asyncio.to_thread(_answer, body))(scope, receive, send)


def _answer(body: bytes) -> Json:
    fields, runs = parse_body(body), []
    for run in fields.need("runs", list):
        match run:
            case [str(text), str() | None as strategy]:
                runs.append((text, strategy))
            case _:
                raise RequestError("Each of 'runs' must be [text, strategy or null].")
    source = Source(runs)
    return render_growing(source) if fields.get("growing", False) else {"whole": render(source)}
