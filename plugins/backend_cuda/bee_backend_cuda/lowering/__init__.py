"""Turn a graph into launches, once for all the batches of one role."""

from collections.abc import Callable, Iterator
from typing import Any

from bee_core.contracts import ops

from ..launches import HostStage, Work
from . import attention, delta, experts, matmul, rowwise
from .chains import Chain, fuse
from .context import Pass
from .lookahead import look_ahead

LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], Iterator[Work | Chain | HostStage]]] = {
    ops.Attention: attention.attention,
    ops.Custom: rowwise.custom,
    ops.DeltaRule: delta.delta_rule,
    ops.Elementwise: rowwise.elementwise,
    ops.Embed: rowwise.embed,
    ops.Experts: experts.experts,
    ops.FeedForward: matmul.feed_forward,
    ops.HadamardTransform: rowwise.hadamard,
    ops.Input: rowwise.take_input,
    ops.MatMul: matmul.matmul,
    ops.Norm: rowwise.norm,
    ops.Offload: rowwise.offload,
    ops.Select: rowwise.select,
    ops.StoreKeys: attention.store_keys,
    ops.Tap: rowwise.tap,
}


def lower(step: Pass) -> list[Work | HostStage]:
    work: list[Work | Chain | HostStage] = []
    for op in step.graph.ops:
        work += LOWERINGS[type(op)](step, op)
        step.retire(op)
    return look_ahead(list(fuse(work)), step.resources.card)
