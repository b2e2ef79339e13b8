"""Turn a graph into launches, for one shape of batch."""

from collections.abc import Callable, Iterator
from typing import Any

from bee_core.contracts import ops

from ..launches import Work
from . import attention, delta, experts, matmul, rowwise
from .context import Pass

LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], Iterator[Work]]] = {
    ops.Attention: attention.attention,
    ops.DeltaRule: delta.delta_rule,
    ops.Embed: rowwise.embed,
    ops.Experts: experts.experts,
    ops.FeedForward: matmul.feed_forward,
    ops.Input: rowwise.take_input,
    ops.MatMul: matmul.matmul,
    ops.Norm: rowwise.norm,
    ops.Select: rowwise.select,
    ops.StoreKeys: attention.store_keys,
    ops.Tap: rowwise.tap,
}


def lower(step: Pass) -> Iterator[Work]:
    for op in step.graph.ops:
        if isinstance(op, ops.Select) and not step.shape.wanted:
            return
        yield from LOWERINGS[type(op)](step, op)
        step.retire(op)
