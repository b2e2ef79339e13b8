"""Ternary Bonsai 2: a model of another family, whose matrices are stored in a rotated basis.

A listed matrix takes H(s * x) in place of x, where H is a block Hadamard matrix and s a vector of
signs. A looked-up embedding z is rotated back, to s * H(z).
"""

from collections.abc import Iterator

import attrs
import numpy as np

from bee_core import hookimpl
from bee_core.contracts.arrays import Ints
from bee_core.contracts.model import Model, Rewrite
from bee_core.contracts.ops import DeltaRule, Embed, FeedForward, MatMul, Op, Value
from bee_core.contracts.weights import Weight
from bee_core.models.builder import GraphBuilder
from bee_core.models.rewriting import replace_matmuls, stored_name

from .basis import PREFIX, Basis

BEE_CONTRACT = 2


def rotate(model: Model) -> Model:
    basis = Basis(model.file)
    _check_listed(basis, model)

    def is_rotated(weight: Weight) -> bool:
        return stored_name(weight) in basis.matrices

    delta_rules = {op.out: op for op in model.graph.ops if isinstance(op, DeltaRule)}

    def rotated(op: MatMul) -> Iterator[Op]:
        mixer = delta_rules.get(op.x) if basis.grouped_values else None
        rotation = basis.forward(op.x, _grouped_order(mixer) if mixer else None)
        yield rotation
        for x, wanted in ((rotation.out, True), (op.x, False)):
            places = [n for n, each in enumerate(op.linears) if is_rotated(each.weight) == wanted]
            if places:
                linears = tuple(op.linears[n] for n in places)
                out = tuple(op.out[n] for n in places)
                yield attrs.evolve(op, x=x, linears=linears, out=out)

    builder = GraphBuilder()  # It checks the shapes.
    for op in replace_matmuls(model.graph, is_rotated, rotated).ops:
        if isinstance(op, Embed) and basis.rotated_embedding:
            looked_up = Value(op.out.width)
            builder.add(attrs.evolve(op, out=looked_up))
            builder.add(basis.backward(looked_up, op.out))
        else:
            builder.add(op)
    return attrs.evolve(model, graph=builder.finish(model.graph.result))


def _check_listed(basis: Basis, model: Model) -> None:
    """A listed tensor that no matmul reads would be used as if it were not rotated."""
    for name in basis.matrices:
        model.file.weight(name)  # It must exist, though perhaps in a block that is skipped.
    for op in model.graph.ops:
        multiplies = isinstance(op, MatMul | FeedForward | Embed)
        for weight in op.weights():
            if stored_name(weight) in basis.matrices and not (multiplies and weight.rows > 1):
                raise basis.unsupported(f"a rotated {stored_name(weight)}")


def _grouped_order(op: DeltaRule) -> Ints:
    """From value heads whose key heads take turns, to those of each key head together."""
    columns = np.arange(op.out.width, dtype=np.int32).reshape(-1, op.key_heads, op.value_dim)
    return columns.swapaxes(0, 1).ravel()


@hookimpl
def bee_rewrites() -> list[Rewrite]:
    return [Rewrite(PREFIX, rotate)]
