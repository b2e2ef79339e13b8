"""From a graph to dispatches, for one shape of batch."""

from collections.abc import Callable
from typing import Any

from bee_core.contracts import ops

from . import attention, delta, experts, products, rowwise
from .context import Pass

_LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], None]] = {
    ops.Input: rowwise.take_input,
    ops.Norm: rowwise.norm,
    ops.Tap: rowwise.tap,
    ops.Select: rowwise.select,
    ops.Embed: products.embed,
    ops.MatMul: products.project,
    ops.FeedForward: products.feed_forward,
    ops.Experts: experts.experts,
    ops.StoreKeys: attention.store_keys,
    ops.Attention: attention.attend,
    ops.DeltaRule: delta.delta_rule,
}


def lower(work: Pass) -> Pass:
    used = [(op, [*op.reads(), *op.writes()]) for op in work.graph.ops]
    last_use = {value: op for op, values in used for value in values}
    for op, values in used:
        _LOWERINGS[type(op)](work, op)
        for value in values:
            if last_use[value] is op and value is not work.graph.result:
                work.release(value)
    return work
