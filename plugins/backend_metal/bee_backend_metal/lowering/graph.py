"""Lowering a whole graph, op by op."""

from collections.abc import Callable
from typing import Any

from bee_core.contracts import ops

from ..resources import Resources
from ..tables import Shape
from . import attention, delta, experts, matmul, rowwise
from .context import Pass

LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], None]] = {
    ops.Input: rowwise.take_input,
    ops.Norm: rowwise.norm,
    ops.Tap: rowwise.tap,
    ops.Select: rowwise.select,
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
    used = [(op, [*op.reads(), *op.writes()]) for op in work.graph.ops]
    last_use = {value: op for op, values in used for value in values}
    for op, values in used:
        LOWERINGS[type(op)](work, op)
        for value in values:
            if last_use[value] is op and value is not work.graph.result:
                work.release(value)
    return work


def reserve(resources: Resources) -> Resources:
    """Grow the buffers to what the largest batches need."""
    for graph in resources.program.graphs:
        for shape in Shape.largest(graph, resources.program.limits):
            lower(resources, shape)
    return resources
