"""Build a graph op by op, or a decoder layer at a time. Public: drafters and towers use it too.

    graph = GraphBuilder(epsilon=1e-6)
    x = graph.embed(table)
    for number, layer in enumerate(layers):
        x = graph.decoder_layer(x, layer, layer=number, rope=rope)
    described = graph.finish(graph.logits(x, final_norm, Linear(head)))

Native kernels trust a graph, so every op's shapes are checked as it is added.
"""

from __future__ import annotations

from typing import Any

import attrs

from ..contracts import ops
from ..contracts.ops import Graph, Linear, Mlp, Op, Rope, Value
from ..contracts.weights import Weight
from .shapes import check_op


@attrs.frozen(eq=False, kw_only=True)
class AttentionBlock:
    """The weights of self-attention. Head counts follow from their shapes."""

    query: Linear
    key: Linear
    value: Linear  # If it is `key` itself, the one projection serves as both.
    output: Linear
    head_dim: int
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    gated: bool = False  # `query` gives [query, gate] for each head.
    scale: float | None = None  # Of the scores; by default 1 / sqrt(head_dim).
    value_norm: bool = False
    sink_logits: Weight | None = None
    position_scale: ops.PositionScale | None = None

    @property
    def heads(self) -> int:
        return self.output.weight.columns // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.key.weight.rows // self.head_dim


@attrs.frozen(eq=False, kw_only=True)
class ExpertsBlock:
    """The weights of a mixture of experts, named as in the `Experts` op."""

    router: Weight
    experts: Mlp
    top_k: int
    shared: Mlp | None = None
    shared_gate: Weight | None = None
    router_bias: Weight | None = None
    selection_bias: Weight | None = None
    expert_scales: Weight | None = None
    sigmoid: bool = False


@attrs.frozen(eq=False, kw_only=True)
class DecoderLayer:
    """x += attention(norm(x)); x += mlp(norm(x))."""

    attention_norm: Weight
    attention: AttentionBlock
    mlp_norm: Weight
    mlp: Mlp | ExpertsBlock


class GraphBuilder:
    """Each method appends ops and returns the value that they write."""

    def __init__(self, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon  # Of every norm.
        self._ops: list[Op] = []

    def add(self, op: Op) -> None:
        """Append any op. Raises ModelError if its shapes disagree."""
        check_op(op)
        self._ops.append(op)

    def finish(self, result: Value | None = None) -> Graph:
        return Graph(tuple(self._ops), result)

    def emit(self, kind: type[Any], width: int, /, **fields: Any) -> Value:
        """Append an op of this class with a new `out` of this width."""
        out = Value(width)
        self.add(kind(out=out, **fields))
        return out

    def input(self, name: str, width: int) -> Value:
        return self.emit(ops.Input, width, name=name)

    def embed(self, table: Weight, *, placeholder: int | None = None) -> Value:
        return self.emit(ops.Embed, table.columns, table=table, placeholder=placeholder)

    def tap(self, x: Value) -> None:
        self.add(ops.Tap(x=x))

    def select(self, x: Value) -> Value:
        return self.emit(ops.Select, x.width, x=x)

    def norm(
        self,
        x: Value,
        weight: Weight,
        bias: Weight | None = None,
        *,
        centred: bool = False,
        residual: Value | None = None,
    ) -> Value:
        fields = {"weight": weight, "bias": bias, "centred": centred, "residual": residual}
        return self.emit(ops.Norm, x.width, x=x, epsilon=self.epsilon, **fields)

    def elementwise(
        self, function: ops.Function, x: Value, y: Value | Weight | float = 1.0
    ) -> Value:
        """Any function of the `Elementwise` op that keeps the width."""
        return self.emit(ops.Elementwise, x.width, function=function, x=x, y=y)

    def slice(self, x: Value, start: int, stop: int) -> Value:
        return self.emit(ops.Elementwise, stop - start, function="slice", x=x, start=start)

    def concatenate(self, x: Value, y: Value) -> Value:
        return self.emit(ops.Elementwise, x.width + y.width, function="concatenate", x=x, y=y)

    def project(self, x: Value, *linears: Linear) -> tuple[Value, ...]:
        """Several projections of one input, in one op."""
        out = tuple(Value(linear.weight.rows) for linear in linears)
        self.add(ops.MatMul(x=x, linears=linears, out=out))
        return out

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        out = Value(linear.weight.rows)
        self.add(ops.MatMul(x=x, linears=(linear,), residual=residual, out=(out,)))
        return out

    def feed_forward(
        self,
        x: Value,
        mlp: Mlp | ExpertsBlock,
        residual: Value | None = None,
        *,
        router_x: Value | None = None,
    ) -> Value:
        if isinstance(mlp, Mlp):
            return self.emit(ops.FeedForward, mlp.down.weight.rows, x=x, mlp=mlp, residual=residual)
        fields = attrs.asdict(mlp, recurse=False)
        return self.emit(ops.Experts, x.width, x=x, residual=residual, router_x=router_x, **fields)

    def store_keys(self, x: Value, block: AttentionBlock, *, layer: int, rope: Rope | None) -> None:
        """Cache the keys and values of `x` without attending, as a drafter does its context."""
        k, v = self.project(x, block.key, block.value)
        self.add(ops.StoreKeys(k=k, v=v, **self._cache_fields(block, layer, rope)))

    def attention(
        self,
        x: Value,
        block: AttentionBlock,
        *,
        layer: int,
        rope: Rope | None,
        residual: Value | None = None,
        causal: bool = True,
        window: int | None = None,
    ) -> Value:
        """Project, attend over cache layer `layer`, and project back."""
        if block.value is block.key:
            q, k = self.project(x, block.query, block.key)
            v = k
        else:
            q, k, v = self.project(x, block.query, block.key, block.value)
        attended = self.emit(
            ops.Attention,
            block.heads * block.head_dim,
            q=q,
            k=k,
            v=v,
            heads=block.heads,
            scale=block.head_dim**-0.5 if block.scale is None else block.scale,
            query_norm=block.query_norm,
            gated=block.gated,
            causal=causal,
            window=window,
            sink_logits=block.sink_logits,
            position_scale=block.position_scale,
            **self._cache_fields(block, layer, rope),
        )
        return self.linear(attended, block.output, residual)

    def shared_attention(
        self,
        x: Value,
        query: Linear,
        output: Linear,
        *,
        layer: int,
        query_norm: Weight | None = None,
        residual: Value | None = None,
    ) -> Value:
        """Attend with new queries, and otherwise as the earlier op on cache layer `layer` does."""
        earlier = next(
            op for op in self._ops if isinstance(op, ops.Attention) and op.layer == layer
        )
        q, out = self.linear(x, query), Value(earlier.out.width)
        self.add(attrs.evolve(earlier, q=q, query_norm=query_norm, store=False, out=out))
        return self.linear(out, output, residual)

    def decoder_layer(
        self,
        x: Value,
        weights: DecoderLayer,
        *,
        layer: int,
        rope: Rope | None,
        causal: bool = True,
        window: int | None = None,
    ) -> Value:
        """One layer in the style of Llama and Qwen3, on cache layer `layer`."""
        normed = self.norm(x, weights.attention_norm)
        x = self.attention(
            normed,
            weights.attention,
            layer=layer,
            rope=rope,
            residual=x,
            causal=causal,
            window=window,
        )
        return self.feed_forward(self.norm(x, weights.mlp_norm), weights.mlp, residual=x)

    def logits(self, x: Value, norm: Weight, head: Linear) -> Value:
        """The logits of the wanted rows alone."""
        return self.linear(self.norm(self.select(x), norm), head)

    def _cache_fields(self, block: AttentionBlock, layer: int, rope: Rope | None) -> dict[str, Any]:
        return {
            "layer": layer,
            "kv_heads": block.kv_heads,
            "head_dim": block.head_dim,
            "rope": rope,
            "key_norm": block.key_norm,
            "value_norm": block.value_norm,
            "epsilon": self.epsilon,
        }
