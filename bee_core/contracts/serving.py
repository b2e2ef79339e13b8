"""Additions to `bee serve`, as ASGI applications.

The server keeps the socket, the chat page and every check. An extension sees a request only after
its origin, key and size have passed, and sees its path without `--api-prefix`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs

from .options import Option, Settings

AsgiMessage = MutableMapping[str, Any]
AsgiApp = Callable[
    [AsgiMessage, Callable[[], Awaitable[AsgiMessage]], Callable[[AsgiMessage], Awaitable[None]]],
    Awaitable[None],
]


@attrs.frozen
class ServerExtension:
    name: str
    options: tuple[Option, ...] = attrs.field(default=(), kw_only=True)  # Flags of `bee serve`.
    # More routes, keyed as in "POST /api/chat". It is given the server's own, to call on.
    routes: Callable[[Settings, AsgiApp], Mapping[str, AsgiApp]] = attrs.field(
        default=lambda settings, server: {}, kw_only=True
    )
    # What answers in place of an engine, or None if these settings do not call for it. It is
    # entered on the server's event loop, and left when the last reply has gone.
    stand_in: Callable[[Settings], AbstractAsyncContextManager[AsgiApp] | None] = attrs.field(
        default=lambda settings: None, kw_only=True
    )
