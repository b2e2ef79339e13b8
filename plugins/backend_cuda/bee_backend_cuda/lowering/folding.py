"""Which norms need no launch of their own: see kernels/folded_norm.cuh."""

from __future__ import annotations

from collections import defaultdict

from bee_core.contracts import ops
from bee_core.contracts.ops import Graph, Norm, Op, Value

ROW_NORM_BYTES = 128


class FoldedNorms:
    """RMS norms between a matmul that adds to a residual stream and one that alone reads them."""

    def __init__(self, graph: Graph | None) -> None:
        self.of_input: dict[Value, Norm] = {}
        self.after: dict[
            Norm, Norm
        ] = {}  # The folded norm that takes a norm's factor as its guess.
        if graph is None:
            return
        readers: dict[Value, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for value in set(op.reads()):
                readers[value].append(op)
        earlier: dict[Value | None, Norm] = {}
        running = [op for op in graph.ops if not isinstance(op, ops.Tap)]
        for maker, norm, reader in zip([None, *running], running, running[1:], strict=False):
            if not isinstance(norm, Norm) or norm.centred:
                continue
            plain = not (norm.bias or norm.residual or norm.out is graph.result)
            if plain and readers[norm.out] == [reader] and _multiplies(reader, norm.out):
                self._fold(maker, norm, earlier)
            earlier[norm.x] = norm

    def _fold(self, maker: Op | None, norm: Norm, earlier: dict[Value | None, Norm]) -> None:
        if not isinstance(maker, ops.MatMul | ops.FeedForward) or maker.writes() != [norm.x]:
            return
        guessing = earlier.get(maker.residual)
        # A folded norm's factor is known only once a launch before the maker's has read it.
        if guessing and guessing not in self.after and not _is_one_launch_on(maker, guessing.out):
            self.of_input[norm.x], self.after[guessing] = norm, norm


def _multiplies(op: Op, value: Value) -> bool:
    if not isinstance(op, ops.MatMul | ops.FeedForward | ops.Experts):
        return False
    own_router = isinstance(op, ops.Experts) and op.router_x is not None
    return op.x is value and op.residual is not value and not own_router


def _is_one_launch_on(op: Op, value: Value) -> bool:
    return isinstance(op, ops.MatMul) and op.x is value
