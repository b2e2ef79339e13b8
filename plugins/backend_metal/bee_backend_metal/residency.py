"""Keeping buffers wired between requests, from macOS 15 on.

macOS unwires a model about a second after the GPU falls idle, even if it is in a residency set,
and the next request waits for it to come back. So a thread repeats the request for a while.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterable

from .objc import Runtime

HEARTBEAT_SECONDS = 0.5
KEPT_SECONDS = 180.0  # After that, an idle Bee leaves its memory to other programs.


class Residency:
    """A queue's residency set. Metal does not guard it against threads, so a lock does."""

    def __init__(self, runtime: Runtime, queue: int, members: int) -> None:
        self._objc, self._queue, self._members = runtime, queue, members
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._changed, self._kept_until = False, 0.0
        runtime.send(queue, "addResidencySet:", members)
        self._heart = threading.Thread(target=self._beat, name="metal residency", daemon=True)
        self._heart.start()

    @classmethod
    def of(cls, runtime: Runtime, device: int, queue: int) -> Residency | None:
        """None where macOS, or a virtual GPU, has no residency sets."""
        selector, send = "newResidencySetWithDescriptor:error:", runtime.send
        kind = runtime.find_class("MTLResidencySetDescriptor")
        if not kind or not send(device, "respondsToSelector:", runtime.selector(selector)):
            return None
        with runtime.owning(send(kind, "new")) as descriptor:
            members = send(device, selector, descriptor, ctypes.byref(ctypes.c_void_p()))
        return cls(runtime, queue, members) if members else None

    def add(self, handle: int) -> None:
        with self._lock:
            self._objc.send(self._members, "addAllocation:", handle)
            self._changed = True

    def remove(self, handles: Iterable[int]) -> None:
        with self._lock:
            for handle in handles:
                self._objc.send(self._members, "removeAllocation:", handle)
            self._objc.send(self._members, "commit")

    def renew(self) -> None:
        """The GPU is about to work."""
        self._kept_until = time.monotonic() + KEPT_SECONDS
        if self._changed:
            with self._lock:
                self._objc.send(self._members, "commit")
                self._objc.send(self._members, "requestResidency")
                self._changed = False

    def close(self) -> None:
        self._closed.set()
        self._heart.join()
        self._objc.send(self._members, "endResidency")
        self._objc.send(self._queue, "removeResidencySet:", self._members)
        self._objc.send(self._members, "release")

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            if time.monotonic() < self._kept_until:
                with self._lock, self._objc.pool():
                    self._objc.send(self._members, "requestResidency")
