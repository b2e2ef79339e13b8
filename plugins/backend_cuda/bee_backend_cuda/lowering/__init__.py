"""Turn a graph into launches, once for all the batches of one role."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bee_core.contracts import ops
from bee_core.contracts.weights import Weight

from ..launches import Fetch, HostWork, Launch, Place, Pointer, Work
from ..weights import repacking
from . import attention, delta, experts, matmul, rowwise
from .chains import Chain, fuse
from .context import Pass
from .lookahead import look_ahead

Lowering = Work | Chain | HostWork

LOWERINGS: dict[type[ops.Op], Callable[[Pass, Any], Iterator[Lowering]]] = {
    ops.Attention: attention.attention,
    ops.Convolve: rowwise.convolve,
    ops.Custom: rowwise.custom,
    ops.DeltaRule: delta.delta_rule,
    ops.Elementwise: rowwise.elementwise,
    ops.Embed: rowwise.embed,
    ops.Experts: experts.experts,
    ops.FeedBack: rowwise.feed_back,
    ops.FeedForward: matmul.feed_forward,
    ops.HadamardTransform: rowwise.hadamard,
    ops.Input: rowwise.take_input,
    ops.MatMul: matmul.matmul,
    ops.Norm: rowwise.norm,
    ops.Offload: rowwise.send,
    ops.Select: rowwise.select,
    ops.StoreKeys: attention.store_keys,
    ops.Tap: rowwise.tap,
}


def lower(step: Pass) -> list[Work | HostWork]:
    return look_ahead(list(fuse(_lower_ops(step, step.graph.ops))), step.resources.card)


def _lower_ops(step: Pass, running: Sequence[ops.Op]) -> Iterator[Lowering]:
    away: ops.Offload | None = None  # The host is at work on it.
    for op, following in itertools.zip_longest(running, running[1:]):
        if op in step.streamed:
            yield from _stream(step, step.streamed[op])
            continue
        yield from LOWERINGS[type(op)](step, op)
        if isinstance(op, ops.Offload):
            away = op
        else:
            step.retire(op)
        if away and not (isinstance(following, ops.Experts) and _independent(following, away)):
            yield from rowwise.receive(step, away)
            step.retire(away)
            away = None


def _independent(op: ops.Op, away: ops.Offload) -> bool:
    return set(op.reads()).isdisjoint(away.out)


def _stream(step: Pass, stage: list[ops.Op]) -> Iterator[Lowering]:
    """All stages share two buffers: the next one's weights arrive while this one's multiply."""
    passing: dict[Weight, Place] = {}
    step.passing = passing
    work = list(_lower_ops(step, stage))
    step.passing = None
    places: list[tuple[Weight, Pointer]] = []
    launches: list[Launch] = []
    for weight, tiles in passing.items():
        start = sum(earlier.nbytes for earlier, _ in places)
        place = step.scratch.named("arriving", start + weight.nbytes).at(start)
        places.append((weight, place))
        launches += repacking(weight, range(weight.rows), place, tiles)
    yield Fetch(tuple(places), tuple(launches))
    yield from work
