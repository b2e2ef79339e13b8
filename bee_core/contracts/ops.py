"""The op set: a model describes its forward pass once, and every backend compiles it.

Ops are coarse on purpose. Each holds what a fast kernel would fuse, so that no backend has to
recognise patterns. Every value is float32 [rows, width] and is written by exactly one op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .weights import Weight


@attrs.frozen(eq=False)
class Value:
    width: int


@attrs.frozen(eq=False, kw_only=True)
class Op:
    @property
    def kind(self) -> str:
        """The name under which backends declare this op."""
        return type(self).__name__

    def reads(self) -> list[Value]:
        written = self.writes()
        return [value for value in _parts(self, Value) if value not in written]

    def writes(self) -> list[Value]:
        out = getattr(self, "out", ())
        return [out] if isinstance(out, Value) else list(out)

    def weights(self) -> list[Weight]:
        return list(_parts(self, Weight))


def _parts(whole: Any, kind: type[Any]) -> Iterator[Any]:
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, tuple):
        for part in whole:
            yield from _parts(part, kind)
    elif attrs.has(type(whole)) and not isinstance(whole, Weight):
        for field in attrs.fields(type(whole)):
            yield from _parts(getattr(whole, field.name), kind)


@attrs.frozen(eq=False)
class Linear:
    """x @ weight.T + bias."""

    weight: Weight
    bias: Weight | None = None


@attrs.frozen(eq=False)
class Rope:
    """Rotary positions. Llama 3 scaling, YaRN and M-RoPE are all folded into these arrays.

    Pair i turns by `coordinates[axes[i]] * frequencies[i]`, a float32 product, and is multiplied
    by `magnitude`. Channels beyond the pairs pass through.
    """

    frequencies: Floats
    axes: NDArray[np.uint8]  # 0 = time, 1 = height, 2 = width.
    adjacent: bool = False  # Pair i is channels (2i, 2i + 1) rather than (i, i + pairs).
    magnitude: float = 1.0


@attrs.frozen(eq=False, kw_only=True)
class Input(Op):
    """Rows that the caller supplies as `Batch.inputs[name]`."""

    name: str
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Embed(Op):
    """Each row's token looked up in `table`. Rows whose token is -1 take `Batch.embeddings`."""

    table: Weight
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Norm(Op):
    """RMS norm times `weight`, plus `bias`. With `centred`, layer norm."""

    x: Value
    weight: Weight
    epsilon: float
    bias: Weight | None = None
    centred: bool = False
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class MatMul(Op):
    """Several projections of one input. `residual`, allowed beside a single one, is added."""

    x: Value
    linears: tuple[Linear, ...]
    residual: Value | None = None
    out: tuple[Value, ...]


@attrs.frozen(eq=False)
class Mlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) without a gate."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"


@attrs.frozen(eq=False, kw_only=True)
class FeedForward(Op):
    x: Value
    mlp: Mlp
    residual: Value | None = None
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Experts(Op):
    """Routed experts: softmax over the router's `top_k` largest logits weighs their outputs.

    Ties go to the lower expert. A row sums its experts in order of rank, then adds
    sigmoid(shared_gate(x)) * shared(x), then the residual.
    """

    x: Value
    router: Weight  # (experts, width)
    experts: Mlp  # Gated, without biases; each weight has a leading axis of experts.
    top_k: int
    shared: Mlp | None = None
    shared_gate: Weight | None = None  # (1, width)
    residual: Value | None = None
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class StoreKeys(Op):
    """Put each row's key and value into cache layer `layer`.

    Per head, a key gets `key_norm` (RMS), `rope`, the cache's key scales and the K codec's basis,
    in that order; a value gets the V codec's basis. Both are then rounded to float16, with
    overflow clamped and NaN stored as zero.
    """

    k: Value
    v: Value
    layer: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    key_norm: Weight | None = None  # (head_dim,)
    epsilon: float = 1e-6


@attrs.frozen(eq=False, kw_only=True)
class Attention(StoreKeys):
    """Store keys and values, then attend over the cache.

    A query gets `query_norm`, `rope`, the inverse key scales and the K codec's basis. Query head
    h reads KV head h // (heads // kv_heads). The output is turned back from the V codec's basis.

    A row sees its sequence's committed tokens, its ancestors in the segment and itself; without
    `causal`, every row of the segment. `window` hides keys at cache index k from a query at q
    unless q - k < window.
    """

    q: Value
    heads: int
    scale: float
    query_norm: Weight | None = None
    causal: bool = True
    window: int | None = None
    gated: bool = False  # `q` holds [query, gate] per head; the output is times sigmoid(gate).
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class DeltaRule(Op):
    """Gated DeltaNet on recurrent layer `layer`.

    `qkv` passes through a causal depthwise convolution over each row's ancestors, then SiLU, and
    splits into q and k (`key_heads` each) and v (`value_heads`). q and k are divided by
    sqrt(sum of squares + 1e-6), and q by sqrt(key_dim) too. Value head j uses key head
    j % key_heads. With b = sigmoid(beta) and g = decay * softplus(alpha + alpha_bias):

        S = exp(g) * S;  S += outer(k, b * (v - S.T @ k));  o = S.T @ q

    The output is RMS norm(o) * norm * SiLU(z), per head. Draft rows leave S and the convolution's
    history alone; `Runner.commit` replays the recurrence along the accepted path.
    """

    qkv: Value
    z: Value
    beta: Value
    alpha: Value
    layer: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Weight  # (channels, taps); the last tap weighs the row itself.
    decay: Weight  # (value_heads,), negative.
    alpha_bias: Weight  # (value_heads,)
    norm: Weight  # (value_dim,)
    epsilon: float
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Tap(Op):
    """Keep a value for all rows. `Output.taps` joins a graph's taps side by side, in order."""

    x: Value


@attrs.frozen(eq=False, kw_only=True)
class Select(Op):
    """Keep the rows in `Batch.wanted`. The ops after it see only those, and may see none."""

    x: Value
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Custom(Op):
    """A plugin's own row-wise op, with a kernel under each backend's name."""

    name: str
    inputs: tuple[Value, ...]
    reference: Callable[..., Floats]
    kernels: Mapping[str, object] = attrs.field(factory=dict)
    out: Value


@attrs.frozen(eq=False)
class Graph:
    """Ops in running order. `result` becomes `Output.result`."""

    ops: tuple[Op, ...]
    result: Value | None = None

    @property
    def tap_width(self) -> int:
        return sum(op.x.width for op in self.ops if isinstance(op, Tap))
