"""One pass in the making: its steps so far, and the buffer of each value."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bee_core.contracts import ops

from ..gpu import Buffer, Launch, Part
from ..resources import Resources
from ..sources import Library
from ..tables import Shape


class Matrix(NamedTuple):
    """Float32 rows in a buffer."""

    buffer: Buffer
    rows: int
    width: int


class Seal(NamedTuple):
    """Where a layer's pages are encoded, in the passes that have any."""

    layer: int


class Pass:
    def __init__(self, resources: Resources, shape: Shape) -> None:
        self.resources, self.shape = resources, shape
        self.tables, self.weights = resources.tables, resources.weights
        self.graph = resources.program.graphs[shape.graph]
        self.steps: list[Launch | Seal | ops.Offload] = []
        self.values: dict[ops.Value, Matrix] = {}
        # What the host fills before the pass: inputs, table rows, and functions of the position.
        self.inputs: dict[ops.Input, Matrix] = {}
        self.lookups: dict[ops.Embed, tuple[Buffer, Buffer, Matrix]] = {}  # Entries, ids, out.
        self.rotations: dict[ops.Rope, Buffer] = {}
        self.query_scales: dict[ops.PositionScale, Buffer] = {}
        self.taps: Matrix | None = None
        self.tapped = 0  # Columns.
        self._in_use: dict[ops.Value, tuple[int, int]] = {}

    def scratch(self, name: Hashable, rows: int, width: int) -> Matrix:
        """Memory that the next op to ask for it may overwrite."""
        return Matrix(self.resources.scratch.words(name, rows * width), rows, width)

    def constant(self, values: np.ndarray | None) -> Buffer | None:
        """For an array that the program holds. Ops that share the array share the buffer."""
        return None if values is None else self.resources.scratch.constant(id(values), values)

    def define(self, value: ops.Value, rows: int) -> Matrix:
        """The first free buffer of the value's width. Every shape gets the same one."""
        taken, number = set(self._in_use.values()), 0
        while (value.width, number) in taken:
            number += 1
        self._in_use[value] = value.width, number
        self.values[value] = self.scratch(self._in_use[value], rows, value.width)
        return self.values[value]

    def release(self, value: ops.Value) -> None:
        self._in_use.pop(value, None)

    def find(self, value: ops.Value | None) -> Matrix | None:
        return self.values[value] if value else None

    def launch(
        self,
        library: Library,
        kernel: str,
        grid: tuple[int, ...],
        threads: int,
        arguments: Mapping[str, int | float],
        **buffers: Matrix | Buffer | Part | None,
    ) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        if x * y * z:
            plain = {n: b.buffer if isinstance(b, Matrix) else b for n, b in buffers.items()}
            self.steps.append(Launch(library, kernel, (x, y, z), threads, arguments, plain))
