"""A program's device memory: planned buffer by buffer, then allocated in one piece."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from .formats import round_up
from .launches import Buffer

if TYPE_CHECKING:
    from .gpu import Gpu

ALIGNMENT = 256


def total_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)


def allocate(gpu: Gpu, buffers: list[Buffer]) -> int:
    """Give each buffer its address, all zeroed. Returns the address to free."""
    address = start = gpu.allocate(total_bytes(buffers))
    for buffer in buffers:
        buffer.address = address
        address += round_up(buffer.nbytes, ALIGNMENT)
    return start


class Scratch:
    """Working memory. A buffer grows to the largest request that planning makes of it."""

    def __init__(self) -> None:
        self._named: dict[Hashable, Buffer] = {}
        self._lent: dict[Buffer, Hashable] = {}
        self._taken: defaultdict[Hashable, set[Buffer]] = defaultdict(set)
        self.contents: dict[Buffer, np.ndarray] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return list(self._named.values())

    def named(self, name: Hashable, nbytes: int) -> Buffer:
        buffer = self._named.setdefault(name, Buffer(0))
        buffer.nbytes = max(buffer.nbytes, nbytes)
        return buffer

    def constant(self, values: np.ndarray) -> Buffer:
        buffer = self.named(values.tobytes(), values.nbytes)
        self.contents[buffer] = values
        return buffer

    def borrow(self, kind: Hashable, nbytes: int) -> Buffer:
        """The first buffer of its kind that is not in use."""
        number = 0
        while self._named.get((kind, number)) in self._taken[kind]:
            number += 1
        buffer = self.named((kind, number), nbytes)
        self._taken[kind].add(buffer)
        self._lent[buffer] = kind
        return buffer

    def release(self, *buffers: Buffer | None) -> None:
        for buffer in buffers:
            if buffer in self._lent:
                self._taken[self._lent[buffer]].discard(buffer)

    def release_all(self) -> None:
        self._taken.clear()
