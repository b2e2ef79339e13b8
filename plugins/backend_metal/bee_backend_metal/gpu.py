"""The little that the backend asks of a GPU. All code above this runs on an emulator too."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from bee_core.contracts.arrays import Bytes

from .sources import Library

PAGE_BYTES = 16384  # Of a Mac, whatever machine makes the plan.
ALIGNMENT = 16  # Of what kernels read.
SPARE_BYTES = 256  # Metal's validation wants room for one element in every buffer, even if unread.


def groups(count: int, size: int) -> int:
    return -(-count // size)


@attrs.define(eq=False)
class Buffer:
    """Memory that the CPU and the GPU share. It is planned first, and allocated later."""

    nbytes: int = 0
    handle: Any = None  # The GPU's own.
    offset: int = 0  # Of the first byte, in what the handle stands for.
    memory: Bytes | None = None

    @property
    def wired_bytes(self) -> int:
        return groups(self.nbytes, PAGE_BYTES) * PAGE_BYTES

    def array(self, dtype: DTypeLike) -> NDArray[Any]:
        """The contents. They must not be touched while the GPU runs."""
        assert self.memory is not None, "the buffer is not allocated"
        return self.memory[: self.nbytes].view(dtype)

    def write(self, values: np.ndarray) -> None:
        self.array(values.dtype)[: values.size] = values.reshape(-1)


class Part(NamedTuple):
    """A buffer from some byte on."""

    buffer: Buffer
    offset: int


class Launch(NamedTuple):
    """One dispatch. Arguments and buffers are named, and ordered, as in the kernel's source."""

    library: Library
    kernel: str
    grid: tuple[int, int, int]  # In threadgroups.
    threads: int
    arguments: Mapping[str, int | float]
    buffers: Mapping[str, Buffer | Part | None]  # None for one that the kernel will not touch.

    def packed_arguments(self) -> bytes:
        values = list(self.arguments.values())
        kinds = "".join("f" if isinstance(value, float) else "i" for value in values)
        return struct.pack(f"<{kinds}", *values)

    def bindings(self, spare: Buffer) -> list[tuple[Any, int]]:
        """Each buffer's handle and offset. Metal wants one at every index, so `spare` stands in."""
        given = (each or spare for each in self.buffers.values())
        parts = (each if isinstance(each, Part) else Part(each, 0) for each in given)
        return [(buffer.handle, buffer.offset + offset) for buffer, offset in parts]


class Gpu(Protocol):
    """Runs dispatches in order. Any method may raise DeviceError."""

    name: str
    identity: str  # Changes whenever the same kernel might give other results.
    page_bytes: int

    def allocate(self, buffers: Iterable[Buffer]) -> None:
        """Give each buffer zeroed memory."""

    def wrap(self, buffer: Buffer, memory: Bytes) -> None:
        """Let the GPU read mapped memory in place. If it cannot, the buffer gets no handle."""

    def free(self, buffers: Iterable[Buffer]) -> None:
        """Wait for the GPU, and free those of the buffers that have a handle."""

    def prepare(self, launch: Launch) -> Any:
        """Compile the kernel if need be, and return a dispatch that may be run many times."""

    def run(self, dispatches: Sequence[Any], *, slow: bool = False) -> None:
        """Start them. `slow` says that each may take long, as prefill's do."""

    def wait(self) -> None: ...

    def close(self) -> None: ...
