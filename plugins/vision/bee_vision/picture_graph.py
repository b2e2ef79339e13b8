"""The language model's graph, as it runs for an image's rows."""

from __future__ import annotations

import attrs

from bee_core.contracts.media import picture_input
from bee_core.contracts.model import Model
from bee_core.contracts.ops import Elementwise, Embed, Graph, Input, MatMul, Norm, Op, Value

from .family import Family


def describe(family: Family, target: Model, extra_vectors: int) -> Graph | None:
    """None where an image's rows pass through the model as those of tokens do."""
    ops = target.graph.ops
    embedded = next(op.out for op in ops if isinstance(op, Embed))
    stream = next(op.x for op in ops if isinstance(op, Norm))  # What enters the first layer.
    deep = target.layer_outputs[:extra_vectors]
    changed: list[Op] = []
    for op in ops:
        written = next(iter(op.writes()), None)
        if written is stream is not embedded:
            # What a model does to looked-up rows, such as scaling them, is not for an image's.
            changed.append(Elementwise(function="multiply", x=embedded, out=stream))
        elif written in deep:
            changed += _with_vector_added(op, picture_input(1 + deep.index(written)))
        else:
            changed.append(family.for_pictures(op))
    return None if tuple(changed) == ops else attrs.evolve(target.graph, ops=tuple(changed))


def _with_vector_added(op: Op, name: str) -> list[Op]:
    [out] = op.writes()
    own, vector = Value(out.width), Value(out.width)
    return [
        attrs.evolve(op, **{"out": (own,) if isinstance(op, MatMul) else own}),
        Input(name=name, out=vector),
        Elementwise(function="add", x=own, y=vector, out=out),
    ]
