"""Taking turns at the engine: whichever thread is waiting for a token runs the next step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    """A lock whose waiters may give up as soon as another thread has done their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._queued = 0  # Threads that need a turn of their own.

    @contextlib.contextmanager
    def take(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Yield True with the turn, or False without it once `unless` holds.

        Without `unless`, the caller goes ahead of threads that only wait for tokens.
        """
        me = threading.get_ident()
        if self._holder == me:
            raise RuntimeError("A listener or a plugin may not step or close its own engine.")
        try:
            with self._changed:
                if unless is None:
                    self._queued += 1
                    try:
                        self._changed.wait_for(lambda: self._holder is None)
                    finally:
                        self._queued -= 1
                else:
                    self._changed.wait_for(lambda: unless() or not (self._holder or self._queued))
                if unless is None or not unless():
                    self._holder = me
            yield self._holder == me
        finally:
            with self._changed:
                if self._holder == me:
                    self._holder = None
                self._changed.notify_all()
