"""Work for the device, as plain values: making them needs no card."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from bee_core.contracts.weights import Weight

from .varying import Resolved, Size, Varying

if TYPE_CHECKING:
    from .gpu import Gpu


@attrs.define(eq=False)
class Buffer:
    """Device memory. It is planned first, and gets its address when the program loads."""

    nbytes: int
    address: int = 0

    def at(self, offset: Size) -> Place:
        return Place(self, offset)


@attrs.frozen
class Place:
    buffer: Buffer
    offset: Size

    @property
    def address(self) -> Any:
        """An int, unless the offset varies."""
        return self.buffer.address + self.offset

    def at(self, offset: Size) -> Place:
        return Place(self.buffer, self.offset + offset)


Pointer = Buffer | Place


Defines = tuple[tuple[str, int | str], ...]


class Module(NamedTuple):
    """A file under kernels/, and what it is specialised by."""

    file: str
    defines: Defines = ()
    headers: tuple[tuple[str, str], ...] = ()  # Names and sources.

    @classmethod
    def of(cls, file: str, **defines: int | str) -> Module:
        return cls(file, tuple(defines.items()))


class Launch(NamedTuple):
    """Any part but the kernel's name may vary with the batch. An empty grid launches nothing."""

    module: Module | Varying
    kernel: str
    grid: tuple[Size, ...]
    threads: Size
    # A pointer or None, an int, a float, or a tuple for a struct that holds a pointer.
    arguments: tuple[Any, ...]
    shared_bytes: Size = 0
    weights: tuple[Buffer, ...] = ()  # Matrices that it reads whole.
    idle: bool = False  # It leaves the memory idle, and its last argument is a lookahead.


class Gemm(NamedTuple):
    """out[rows, outputs] = scale * x[rows, columns] @ weights[outputs, columns].T, by cuBLAS."""

    weights: Pointer  # float16, as is x.
    x: Pointer
    out: Pointer
    rows: Size
    outputs: int
    columns: int
    pitch: int  # Of `out`.
    scale: float


Work = Launch | Gemm


class Send(NamedTuple):
    """An Offload op begins: its inputs set out for the host. Each is float32 rows and a width."""

    inputs: tuple[tuple[Buffer, int], ...]
    rows: Size


class Receive(NamedTuple):
    """It ends: the host runs it, beside whatever has been queued since, and sends its outputs."""

    name: str
    outputs: tuple[tuple[Buffer, int], ...]
    rows: Size


class Fetch(NamedTuple):
    """Bring weights from the host, each to its place as the file has it, and then repack them."""

    weights: tuple[tuple[Weight, Pointer], ...]
    repacking: tuple[Launch, ...]


HostWork = Send | Receive | Fetch


def prepare_fixed(gpu: Gpu, launches: Iterable[Launch]) -> Callable[[], None]:
    """A call that queues launches of which nothing varies, for far less than `Gpu.run` takes."""
    tasks, sizes = list(map(gpu.prepare, launches)), Resolved()

    def queue() -> None:
        for task in tasks:
            task(sizes)

    return queue


class Parameters:
    """A kernel's parameters, aligned as C aligns them."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._codes: list[str] = []
        self._values: list[Any] = []
        self._flatten(arguments)
        self._layout = struct.Struct("".join(self._codes))
        self._varying = [(i, v) for i, v in enumerate(self._values) if isinstance(v, Varying)]
        self.packed = ctypes.create_string_buffer(self._layout.size)

    def pack(self, sizes: Resolved) -> None:
        for index, expression in self._varying:
            self._values[index] = sizes[expression]
        self._layout.pack_into(self.packed, 0, *self._values)

    def _flatten(self, arguments: Iterable[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, tuple):
                self._codes.append("0P")
                self._flatten(argument)
                self._codes.append("0P")
            elif isinstance(argument, int | float | Varying):
                self._codes.append("f" if isinstance(argument, float) else "i")
                self._values.append(argument)
            else:
                self._codes.append("P")
                self._values.append(0 if argument is None else argument.address)
