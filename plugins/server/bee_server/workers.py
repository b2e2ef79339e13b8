"""The threads that read requests and build long answers, away from the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE_BYTES = 512 << 10
_THREADS = 16

_abandoned = contextvars.ContextVar[threading.Event]("abandoned")


class Workers:
    """Large bodies take turns on one thread. Together they would crowd the engine's thread out
    of the interpreter, and each takes many times its size in memory.
    """

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(_THREADS, "bee-request")
        self._large = ThreadPoolExecutor(1, "bee-large-request")

    async def run(self, work: Callable[[], T], nbytes: int = 0) -> T:
        """If this is cancelled, work that waits never starts, and other work is told to stop."""
        context, abandoned = contextvars.Context(), threading.Event()
        context.run(_abandoned.set, abandoned)
        threads = self._large if nbytes > LARGE_BYTES else self._small
        try:
            return await asyncio.wrap_future(threads.submit(context.run, work))
        finally:
            abandoned.set()


def stop_if_abandoned() -> None:
    """For work to call between its slow parts."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError
