"""Everything that a program needs on the device."""

from __future__ import annotations

from bee_core.contracts.program import Program
from bee_core.planning import CacheLayout

from .gpu import Buffer
from .scratch import Scratch
from .state import GroupCache, RecurrentStates
from .tables import Tables
from .weights import WeightStore


class Resources:
    """Nothing is allocated here, so any machine can make the plan."""

    def __init__(
        self, program: Program, weights: WeightStore, on_matrices: frozenset[str] = frozenset()
    ) -> None:
        self.program, self.weights = program, weights
        self.on_matrices = on_matrices  # The weight types that decode on SIMD-group matrices.
        self.layout = layout = CacheLayout(program)
        limits = program.limits
        self.caches = {group: GroupCache(group, limits) for group in layout.groups}
        self.recurrent = RecurrentStates(layout.recurrent, limits) if layout.recurrent else None
        self.states: list[GroupCache | RecurrentStates] = [*self.caches.values()]
        self.states += [self.recurrent] if self.recurrent else []
        self.scratch = Scratch()
        self.tables = Tables(self.scratch, limits, layout)

    @property
    def buffers(self) -> list[Buffer]:
        """Those of the program alone. Weights belong to the device."""
        return [*(each for state in self.states for each in state.buffers), *self.scratch.buffers]

    def locate(self, layer: int) -> tuple[GroupCache, int]:
        """A cache layer's group, and its number there."""
        group, number = self.layout.locate(layer)
        return self.caches[group], number
