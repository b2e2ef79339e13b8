"""An opened card: its weights, and the runners that share them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bee_core import ConfigError
from bee_core.contracts.program import Program

from .lowering.context import Resources
from .rows import DRAW, TOP, Ranker
from .runner import CudaRunner
from .sizing import modules, plan
from .weights import WeightStore

if TYPE_CHECKING:
    from .gpu import Gpu


class CudaDevice:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._weights = WeightStore()
        self._ranker = Ranker(gpu)
        self._runners: list[CudaRunner] = []
        self._closed = False

    @property
    def description(self) -> str:
        return str(self.gpu.card)

    def load(self, program: Program) -> CudaRunner:
        _require_fragments(program)
        self.gpu.enter()
        try:
            resources = Resources(program, self._weights, self.gpu.card)
            lowered = plan(resources)
            self.gpu.load({TOP, DRAW, *modules(resources, lowered), *self._weights.modules})
            self._weights.upload(self.gpu)
        finally:
            self._weights.forget_planned()
        self._runners.append(CudaRunner(self.gpu, self._ranker, resources, lowered))
        return self._runners[-1]

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.gpu.enter()
        while self._runners:
            self._runners.pop().close()
        self._weights.close(self.gpu)
        self._ranker.close()
        self.gpu.close()


def _require_fragments(program: Program) -> None:
    for encoding in (
        side for group in program.cache_groups() for side in (group.keys, group.values)
    ):
        if not isinstance(encoding.kernels, str):
            raise ConfigError(
                f"The cache type {encoding.codec} has no CUDA kernels. Use f16, or --backend cpu."
            )
