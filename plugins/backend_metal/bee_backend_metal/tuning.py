"""Choosing between decoding's two matmul kernels, by timing both on a model's own weights.

They round differently. So that speculation cannot change a reply, the choice never depends on
the strategy, and the timings are kept for later runs.
"""

from __future__ import annotations

import json
from time import perf_counter
from typing import NamedTuple

from bee_core.contracts import ops
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.contracts.weights import Weight

from . import check_cache
from .gpu import Gpu, Launch
from .lowering.graph import lower, reserve
from .resources import Resources
from .tables import Shape
from .weights import WeightStore

ROWS = (1, 8)
PLAIN_SLACK = 1.1  # What a plain step may lose so that verifying is cheaper.
LEAST_BYTES = 16 << 20  # Less takes too little time to measure, or to matter.
SAMPLE_BYTES = 256 << 20  # Several times any Mac's caches.
ROUNDS = 4


class Timing(NamedTuple):
    """Seconds for one row and for several."""

    scalar_plain: float
    scalar_verify: float
    matrix_plain: float
    matrix_verify: float

    @property
    def verify_gain(self) -> float:
        return self.scalar_verify / self.matrix_verify

    @property
    def plain_cost(self) -> float:
        return self.matrix_plain / self.scalar_plain

    @property
    def matrices_win(self) -> bool:
        return self.plain_cost <= min(PLAIN_SLACK, self.verify_gain)


def weight_types(program: Program) -> list[str]:
    """Those with enough weights to time."""
    kinds = sorted({weight.type for weight in program.weights()})
    return [kind for kind in kinds if _nbytes(_sample(program, kind)) >= LEAST_BYTES]


def timing(gpu: Gpu, program: Program, kind: str) -> Timing:
    sample = _sample(program, kind)
    subject = f"{gpu.identity} matvec {kind} {[weight.shape for weight in sample]}"
    if kept := check_cache.read(subject):
        return Timing(*json.loads(kept))
    measured = _time(gpu, sample)
    check_cache.write(subject, json.dumps(measured))
    return measured


def _sample(program: Program, kind: str) -> list[Weight]:
    """Routed experts have three axes, and always take the scalar kernel."""
    kinds = ops.MatMul | ops.FeedForward | ops.Experts
    multiplying = (op for op in program.ops() if isinstance(op, kinds))
    sample: list[Weight] = []
    for weight in dict.fromkeys(weight for op in multiplying for weight in op.weights()):
        if weight.type == kind and len(weight.shape) == 2 and _nbytes(sample) < SAMPLE_BYTES:
            sample.append(weight)
    return sample


def _nbytes(weights: list[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


def _time(gpu: Gpu, sample: list[Weight]) -> Timing:
    """The first round compiles and pages in."""
    inputs = {weight.columns: ops.Value(weight.columns) for weight in sample}
    graph: list[ops.Op] = [ops.Input(name=str(width), out=x) for width, x in inputs.items()]
    for weight in sample:
        linears, out = (ops.Linear(weight),), (ops.Value(weight.rows),)
        graph.append(ops.MatMul(x=inputs[weight.columns], linears=linears, out=out))
    limits = Limits(1, max(ROWS), 1, max(ROWS), 1)
    program = Program({"main": ops.Graph(tuple(graph))}, RecentCache(0), limits)
    resources = reserve(Resources(program, WeightStore()))

    def best(kernel: str, rows: int) -> float:
        resources.on_matrices = frozenset([sample[0].type] if kernel == "matrix" else [])
        steps = lower(resources, Shape("main", False, rows, 0, 1, rows, 1, 0)).steps
        dispatches, times = [gpu.prepare(each) for each in steps if isinstance(each, Launch)], []
        for _ in range(ROUNDS):
            began = perf_counter()
            gpu.run(dispatches)
            gpu.wait()
            times.append(perf_counter() - began)
        return min(times)

    try:
        resources.weights.load(gpu)
        gpu.allocate(resources.buffers)
        return Timing(*(best(kernel, rows) for kernel in ("scalar", "matrix") for rows in ROWS))
    finally:
        gpu.free([*resources.buffers, *resources.weights.buffers])
