"""Routed experts that overfill the GPU run on the CPU, and stay in the mapped file.

Metal wires the whole of a bank of experts, however few a token reads. The CPU reads only those,
and the system pages out the rest. Memory is shared, so a layer costs one wait for the GPU.
"""

from __future__ import annotations

import functools
from typing import Literal

import attrs
import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Backend
from bee_core.contracts.batch import Batch, Segment
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.host_rows import HostRows
from bee_core.plugins.negotiation import HOST
from bee_core.plugins.registry import Registry

from . import machine

# The rest is for the other weights and the cache. The choice rests on the experts alone, so
# that it is the same for every context size and for every program of one model.
EXPERTS_SHARE = 0.75


@attrs.frozen(eq=False)
class Plan:
    program: Program  # With a graph for each Experts op.
    graphs: dict[ops.Experts, str]
    nbytes: int


@functools.cache
def backend() -> Backend:
    return Registry.discover(installed=False).backends[HOST]


def plan(program: Program, settings: Settings) -> Plan | None:
    """None if the GPU runs the experts, or there are none."""
    layers = [op for op in program.ops() if isinstance(op, ops.Experts)]
    linears = (each for op in layers for each in (op.experts.gate, op.experts.up, op.experts.down))
    nbytes = sum(linear.weight.nbytes for linear in linears if linear)
    choice = settings.get("metal_experts", "auto")
    if not layers or choice == "gpu":
        return None
    if choice == "auto" and nbytes <= EXPERTS_SHARE * machine.working_set(settings):
        return None
    names = {op: str(number) for number, op in enumerate(layers)}
    graphs = {
        name: ops.Graph((ops.Input(name="x", out=op.x), attrs.evolve(op, residual=None)), op.out)
        for op, name in names.items()
    }
    limits = program.limits
    drafts = limits.slots * limits.draft_rows  # The op is row-wise, so one segment serves for all.
    on_host = Limits(1, limits.rows, limits.prefill_rows, drafts, limits.rows)
    return Plan(Program(graphs, RecentCache(0), on_host), names, nbytes)


class HostExperts:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._graphs = plan.graphs
        self._device = backend().open(settings)
        try:
            self._runner = self._device.load(plan.program)
        except BaseException:
            self._device.close()
            raise

    def run(self, op: ops.Experts, x: Floats, role: Literal["prefill", "decode"]) -> Floats:
        """The op's output without its residual, valid until the next call."""
        rows = np.arange(len(x), dtype=np.int32)
        batch = Batch(
            role,
            [Segment(slot=0, start=0, count=len(x))],
            tokens=np.zeros_like(rows),
            coordinates=np.zeros((len(x), 3), np.int32),
            wanted=rows,
            graph=self._graphs[op],
            inputs={"x": HostRows(x)},
        )
        result = self._runner.forward(batch).result
        assert result is not None
        return result.numpy()

    def close(self) -> None:
        self._runner.close()
        self._device.close()
