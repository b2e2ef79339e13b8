"""Work for the device, as plain values: making them needs no card."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs


@attrs.define(eq=False)
class Buffer:
    """Device memory. It is planned first, and gets its address when the program loads."""

    nbytes: int
    address: int = 0

    def at(self, offset: int) -> Place:
        return Place(self, offset)


@attrs.frozen
class Place:
    buffer: Buffer
    offset: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    def at(self, offset: int) -> Place:
        return Place(self.buffer, self.offset + offset)


Pointer = Buffer | Place


class Module(NamedTuple):
    """A file under kernels/, and what it is specialised by."""

    file: str
    defines: tuple[tuple[str, int | str], ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # Names and sources.

    @classmethod
    def of(cls, file: str, **defines: int | str) -> Module:
        return cls(file, tuple(defines.items()))


class Launch(NamedTuple):
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    # A pointer or None, an int, a float, or a tuple for a struct that holds a pointer.
    arguments: tuple[Any, ...]
    shared_bytes: int = 0


class Gemm(NamedTuple):
    """out[rows, outputs] = scale * x[rows, columns] @ weights[outputs, columns].T, by cuBLAS."""

    weights: Pointer  # float16, as is x.
    x: Pointer
    out: Pointer
    rows: int
    outputs: int
    columns: int
    pitch: int  # Of `out`.
    scale: float


Work = Launch | Gemm


def pack(arguments: Iterable[Any]) -> bytes:
    """A kernel's parameters, aligned as C aligns them."""
    codes: list[str] = []
    values: list[int | float] = []
    _flatten(arguments, codes, values)
    return struct.pack("".join(codes), *values)


def _flatten(arguments: Iterable[Any], codes: list[str], values: list[int | float]) -> None:
    for argument in arguments:
        if isinstance(argument, int | float):
            codes.append("f" if isinstance(argument, float) else "i")
            values.append(argument)
        elif isinstance(argument, tuple):
            codes.append("0P")
            _flatten(argument, codes, values)
            codes.append("0P")
        else:
            codes.append("P")
            values.append(0 if argument is None else argument.address)
