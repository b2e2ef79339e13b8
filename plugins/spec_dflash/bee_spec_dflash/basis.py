"""A drafter that borrows an embedding or a head follows its target's basis, if that is rotated."""

import attrs

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Embed, HadamardTransform, Value
from bee_core.models.builder import GraphBuilder


def after_embedding(graph: GraphBuilder, x: Value, target: Model) -> Value:
    looked_up = [op.out for op in target.graph.ops if isinstance(op, Embed)]
    return _rotate(graph, x, [op for op in _rotations(target) if op.x in looked_up])


def before_head(graph: GraphBuilder, x: Value, target: Model) -> Value:
    heads = [op for op in target.graph.ops if target.head in op.weights()]
    inputs = [value for op in heads for value in op.reads()]
    return _rotate(graph, x, [op for op in _rotations(target) if op.out in inputs])


def _rotations(target: Model) -> list[HadamardTransform]:
    return [op for op in target.graph.ops if isinstance(op, HadamardTransform)]


def _rotate(graph: GraphBuilder, x: Value, like: list[HadamardTransform]) -> Value:
    if not like:
        return x
    rotation = attrs.evolve(like[0], x=x, out=Value(x.width))
    graph.add(rotation)
    return rotation.out
