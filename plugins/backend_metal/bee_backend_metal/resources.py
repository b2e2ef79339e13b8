"""Everything that a program needs on the device."""

from __future__ import annotations

from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program

from . import host_experts
from .gpu import Buffer
from .scratch import Scratch
from .state import KeyValueCache, RecurrentStates
from .tables import Tables
from .weights import WeightStore


class Resources:
    """Nothing is allocated here, so any machine can make the plan."""

    def __init__(self, program: Program, weights: WeightStore, settings: Settings) -> None:
        self.program, self.weights = program, weights
        layers = len(program.cache_layers())
        self.cache = KeyValueCache(program) if layers else None
        self.recurrent = RecurrentStates(program) if program.recurrent_layers() else None
        self.host_experts = host_experts.plan(program, settings)
        self.scratch = Scratch()
        self.tables = Tables(self.scratch, program.limits, layers, self.recurrent is not None)

    @property
    def buffers(self) -> list[Buffer]:
        """Those of the program alone. Weights belong to the device."""
        cache = self.cache.buffers if self.cache else []
        return [*cache, *([self.recurrent.buffer] if self.recurrent else []), *self.scratch.buffers]
