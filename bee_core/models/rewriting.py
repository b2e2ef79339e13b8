"""Change a graph that is already described. Public: plugins' rewrites use it too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import attrs

from ..contracts.errors import ModelError
from ..contracts.ops import Elementwise, FeedForward, Graph, Linear, MatMul, Op, Value
from ..contracts.weights import Weight

__all__ = ["replace_matmuls", "stored_name"]


def stored_name(weight: Weight) -> str:
    """The file's name for a weight, or for the tensor that it is a slice of."""
    return weight.name.partition("[")[0]


def replace_matmuls(
    graph: Graph, chosen: Callable[[Weight], bool], replace: Callable[[MatMul], Iterator[Op]]
) -> Graph:
    """Replace each `MatMul` of a chosen matrix by ops that write the same values.

    A `FeedForward` that holds such a matrix is taken apart first. Experts are left as they are.
    """
    ops: list[Op] = []
    for op in graph.ops:
        parts = [op]
        if isinstance(op, FeedForward) and any(map(chosen, op.weights())):
            parts = _parts(op)
        for part in parts:
            if isinstance(part, MatMul) and any(chosen(each.weight) for each in part.linears):
                ops += replace(part)
            else:
                ops.append(part)
    return attrs.evolve(graph, ops=tuple(ops))


def _parts(op: FeedForward) -> list[Op]:
    mlp, width = op.mlp, op.mlp.up.weight.rows
    if mlp.activation == "clamped_swiglu":
        raise ModelError("Bee cannot scale or rotate the matrices of a clamped feed-forward.")
    linears = (mlp.gate, mlp.up) if mlp.gate else (mlp.up,)
    inner, hidden = tuple(Value(width) for _ in linears), Value(width)
    factor = inner[1] if mlp.gate else 1.0
    return [
        MatMul(x=op.x, linears=linears, out=inner),
        Elementwise(function=mlp.activation, x=inner[0], y=factor, out=hidden),
        MatMul(x=hidden, linears=(mlp.down,), residual=op.residual, out=(op.out,)),
    ]


def scale_products(graph: Graph, scales: Mapping[str, Weight]) -> Graph:
    """Multiply each named matrix's product by its scale, before any bias and residual."""

    def scaled(op: MatMul) -> Iterator[Op]:
        products = tuple(Value(out.width) for out in op.out)
        yield MatMul(
            x=op.x, linears=tuple(Linear(each.weight) for each in op.linears), out=products
        )
        for linear, x, out in zip(op.linears, products, op.out, strict=True):
            addends = [each for each in (linear.bias, op.residual) if each]
            values = [*(Value(out.width) for _ in addends), out]
            scale = scales.get(stored_name(linear.weight), 1.0)
            yield Elementwise(function="multiply", x=x, y=scale, out=values[0])
            for addend, (before, after) in zip(addends, pairwise(values), strict=True):
                yield Elementwise(function="add", x=before, y=addend, out=after)

    return replace_matmuls(graph, lambda weight: stored_name(weight) in scales, scaled)
