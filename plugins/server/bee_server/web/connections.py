"""A bound on open connections, under which an idle or slow one gives way to a new one."""

from __future__ import annotations

import contextlib
import resource
import socket
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_DESCRIPTORS = 8192

Peer = tuple[str, int]
Accepted = tuple[socket.socket, Any]


def raise_descriptor_limit() -> None:
    """A Mac starts a process with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, MOST_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Connections:
    """Those that are open, on half of the process's descriptors at most. For the event loop."""

    def __init__(self) -> None:
        self.most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MOST_DESCRIPTORS) // 2
        self._open: dict[Peer, socket.socket] = {}  # The longest silent comes first.
        self._answering: set[Peer] = set()

    def accept(self, accept: Callable[[], Accepted]) -> Accepted:
        if len(self._open) >= self.most:
            self._open = {peer: each for peer, each in self._open.items() if each.fileno() >= 0}
        if len(self._open) >= self.most:
            if not self._drop_idlest():
                accept()[0].close()  # All are at work, so the newcomer is turned away.
            raise BlockingIOError  # The loop closes what was dropped, and then asks again.
        connection, address = accept()
        self._open.pop(address[:2], None)
        self._open[address[:2]] = connection
        return connection, address

    def watching(self, app: ASGIApp) -> ASGIApp:
        """`app`, with a note of which connections wait for an answer to a whole request."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            peer = tuple(scope.get("client") or ())

            async def noting() -> Message:
                message = await receive()
                self._note_activity(peer)
                if message["type"] == "http.request" and not message.get("more_body"):
                    self._answering.add(peer)
                return message

            self._note_activity(peer)
            try:
                await app(scope, noting, send)
            finally:
                self._answering.discard(peer)

        return watched

    def _note_activity(self, peer: Peer) -> None:
        if peer in self._open:
            self._open[peer] = self._open.pop(peer)

    def _drop_idlest(self) -> bool:
        idle = next((peer for peer in self._open if peer not in self._answering), None)
        if idle is None:
            return False
        with contextlib.suppress(OSError):  # Its client has just left.
            self._open.pop(idle).shutdown(socket.SHUT_RDWR)
        return True


class Listener(socket.socket):
    """A listening TCP socket that accepts within the bound."""

    def __init__(self, listening: socket.socket, connections: Connections) -> None:
        super().__init__(fileno=listening.detach())
        self._connections = connections

    def accept(self) -> Accepted:
        return self._connections.accept(super().accept)
