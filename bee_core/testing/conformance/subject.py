"""The backend under test, and how to run one script on it and on the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from ...contracts.arrays import Floats, Ints
from ...contracts.backend import Backend, Device
from ...contracts.ops import Graph
from ...contracts.options import Settings
from ...contracts.program import Program
from ...plugins.negotiation import program_needs
from ...plugins.registry import Registry
from ..driver import Driver, Feed, Tokens, drive, make_program
from ..reference import REFERENCE
from .check import NotApplicableError
from .tolerances import expect_close

Graphs = Graph | Mapping[str, Graph]
# Feeds a driver and returns the results by name. It draws its data from the generator alone.
Script = Callable[[Driver, np.random.Generator], Mapping[str, Floats]]


@attrs.frozen(eq=False)
class Subject:
    backend: Backend
    registry: Registry
    settings: Settings

    def need(self, feature: str) -> None:
        if feature not in self.backend.features:
            raise NotApplicableError(f"{self.backend.name} does not declare {feature}")

    def lossy_codec(self) -> str:
        """A codec whose pages differ from the window, so that reading the wrong one shows."""
        return "q4_0" if ("q4_0", self.backend.name) in self.registry.kernels else "f16"

    def program(self, graphs: Graphs, **options: Any) -> Program:
        program = make_program(self.backend, graphs, registry=self.registry, **options)
        lacking = {op.kind for op in program.ops()} - self.backend.ops
        lacking |= {weight.type for weight in program.weights()} - self.backend.weight_types
        lacking |= program_needs(program) - self.backend.features
        if lacking:
            raise NotApplicableError(f"{self.backend.name} lacks {', '.join(sorted(lacking))}")
        return program

    def open(self) -> contextlib.closing[Device]:
        probe = self.backend.probe(self.settings)
        if not probe.available:
            raise NotApplicableError(probe.description)
        return contextlib.closing(self.backend.open(self.settings))

    @contextlib.contextmanager
    def drive(self, graphs: Graphs, *, spread: bool = False, **options: Any) -> Iterator[Driver]:
        with self.open() as device:
            program = self.program(graphs, **options)
            self.backend.size([program], self.settings)  # This is where it may refuse a shape.
            with contextlib.closing(device.load(program)) as runner:
                yield Driver(runner, program, spread=spread)

    def both(
        self, graphs: Graphs, script: Script, **options: Any
    ) -> tuple[Mapping[str, Floats], Mapping[str, Floats]]:
        """The script's results here, and on the reference."""
        with self.drive(graphs, **options) as driver:
            got = script(driver, np.random.default_rng(1))
        with drive(REFERENCE, graphs, registry=self.registry, **options) as driver:
            return got, script(driver, np.random.default_rng(1))

    def compare(self, graphs: Graphs, script: Script, tolerance: float, **options: Any) -> None:
        got, wanted = self.both(graphs, script, **options)
        for name in wanted:
            expect_close(got[name], wanted[name], tolerance, name)


def normal(rng: np.random.Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def blank(count: int, slot: int = 0, parents: Tokens | None = None) -> Feed:
    """Rows for a graph that takes inputs rather than tokens."""
    return Feed(np.zeros(count, np.int32), slot, parents)


def chain(count: int) -> Ints:
    return np.arange(-1, count - 1, dtype=np.int32)


def random_tree(rng: np.random.Generator, count: int, depth: int) -> tuple[Ints, list[int]]:
    """Parents of a tree no deeper than `depth`, and a path of that depth scattered through it."""
    path = [0, *sorted(rng.choice(np.arange(1, count), depth, replace=False).tolist())]
    parents, depths = [-1], [0]
    for row in range(1, count):
        shallow = [earlier for earlier in range(row) if depths[earlier] < depth]
        parents.append(path[path.index(row) - 1] if row in path else int(rng.choice(shallow)))
        depths.append(depths[parents[-1]] + 1)
    return np.array(parents, np.int32), path
