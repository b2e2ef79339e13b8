"""A GPU with one copy of each weight that its runners use."""

from __future__ import annotations

from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program

from .gpu import Gpu
from .lowering.graph import reserve
from .resources import Resources
from .runner import MetalRunner
from .sources import WEIGHT_TYPES
from .weights import WeightStore


class MetalDevice:
    """It borrows its GPU, so that the self-check can run devices of its own on the same one."""

    def __init__(self, gpu: Gpu, settings: Settings) -> None:
        self._gpu, self._weights = gpu, WeightStore()
        self.on_matrices = WEIGHT_TYPES if settings["metal_matvec"] == "matrix" else frozenset()

    @property
    def description(self) -> str:
        return f"Metal, {self._gpu.name}"

    def load(self, program: Program) -> MetalRunner:
        resources = reserve(Resources(program, self._weights, self.on_matrices))
        self._weights.load(self._gpu)
        return MetalRunner(self._gpu, resources)

    def close(self) -> None:
        self._gpu.free(self._weights.buffers)
