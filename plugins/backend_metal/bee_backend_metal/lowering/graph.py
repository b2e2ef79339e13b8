"""Lowering a whole graph, op by op."""

from collections.abc import Callable
from typing import Any

from bee_core.contracts import ops
from bee_core.planning import last_uses

from ..resources import Resources
from ..tables import Shape
from . import attention, delta, experts, matmul, rowwise
from .context import Pass

LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], None]] = {
    ops.Input: rowwise.take_input,
    ops.Norm: rowwise.norm,
    ops.Tap: rowwise.tap,
    ops.Select: rowwise.select,
    ops.Elementwise: rowwise.elementwise,
    ops.HadamardTransform: rowwise.hadamard,
    ops.Convolve: rowwise.convolve,
    ops.Custom: rowwise.custom,
    ops.Offload: rowwise.offload,
    ops.Embed: matmul.embed,
    ops.MatMul: matmul.project,
    ops.FeedForward: matmul.feed_forward,
    ops.Experts: experts.experts,
    ops.StoreKeys: attention.store_keys,
    ops.Attention: attention.attend,
    ops.DeltaRule: delta.delta_rule,
}


def lower(resources: Resources, shape: Shape) -> Pass:
    work = Pass(resources, shape)
    for op, ending in last_uses(work.graph).items():
        LOWERINGS[type(op)](work, op)
        for value in ending:
            work.release(value)
    return work


def reserve(resources: Resources) -> Resources:
    """Grow the buffers to what the largest batches need."""
    for graph in resources.program.graphs:
        for shape in Shape.largest(graph, resources.program.limits):
            lower(resources, shape)
    return resources
