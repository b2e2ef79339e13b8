"""The op set: a model describes its forward pass once, and every backend compiles it.

Ops are coarse on purpose. Each holds what a fast kernel would fuse, so that no backend has to
recognise patterns. Every value is float32 [rows, width] and is written by exactly one op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ints
from .weights import Weight

# Every name that `Op.needs` gives in contract 2. A backend that meets them all declares this set,
# which never grows: a later contract will have a set of its own.
NEEDS_OF_CONTRACT_2 = frozenset(
    {
        *("Weight.stride", "Embed.placeholder", "Norm.residual", "Mlp.clamped_swiglu"),
        *("Experts.router_x", "Experts.router_bias", "Experts.sigmoid", "Experts.expert_scales"),
        *("Experts.biases", "StoreKeys.value_norm", "Attention.store", "Attention.sink_logits"),
        "Attention.position_scale",
    }
)
SPLIT_EXPERTS = "Experts.slots"  # With it comes a router that is a value.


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
        return [value for value in self._values if value not in written]

    def writes(self) -> list[Value]:
        out = getattr(self, "out", ())
        return [out] if isinstance(out, Value) else list(out)

    def weights(self) -> list[Weight]:
        return list(self._weights)

    # Fitting a model to memory asks for these many times.
    @functools.cached_property
    def _values(self) -> tuple[Value, ...]:
        return tuple(_parts(self, Value))

    @functools.cached_property
    def _weights(self) -> tuple[Weight, ...]:
        return tuple(_parts(self, Weight))

    def needs(self) -> set[str]:
        """What this op uses beyond contract 1, by the names that `Backend.features` must hold.

        A backend that was written before a field existed thus refuses it, and cannot ignore it.
        """
        return _in_use({"Weight.stride": any(weight.stride for weight in self.weights())})


def _in_use(capabilities: Mapping[str, object]) -> set[str]:
    return {name for name, used in capabilities.items() if used}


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
    """Each row's token looked up in `table`. Rows whose token is -1 take `Batch.embeddings`.

    Any further table of a graph has a `placeholder`: the token that such rows look up instead.
    """

    table: Weight
    out: Value
    placeholder: int | None = None

    def needs(self) -> set[str]:
        return _in_use({"Embed.placeholder": self.placeholder is not None})


@attrs.frozen(eq=False, kw_only=True)
class Norm(Op):
    """RMS norm times `weight`, plus `bias`, plus `residual`. With `centred`, layer norm."""

    x: Value
    weight: Weight
    epsilon: float
    bias: Weight | None = None
    centred: bool = False
    residual: Value | None = None
    out: Value

    def needs(self) -> set[str]:
        return _in_use({"Norm.residual": self.residual})


Function = Literal[
    "add", "multiply", "minimum", "maximum", "soft_cap",
    "silu", "gelu", "gelu_tanh", "slice", "concatenate",
]  # fmt: skip


@attrs.frozen(eq=False, kw_only=True)
class Elementwise(Op):
    """Arithmetic on single elements, which a backend may fuse with its neighbours.

        add, multiply, minimum, maximum   of x and y
        soft_cap                          y * tanh(x / y)
        silu, gelu, gelu_tanh             activation(x) * y
        slice                             the columns of x from `start` on, as many as `out` has
        concatenate                       the columns of x, then those of the value y

    `y` is a value as wide as `x`, a vector of that length or of length 1, or a number.
    """

    function: Function
    x: Value
    y: Value | Weight | float = 1.0
    start: int = 0
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class HadamardTransform(Op):
    """signs_after * H(signs_before * x[order]), for weights that are stored in a rotated basis.

    H is Sylvester's matrix over sqrt(size), applied to each run of `size` columns. `size` is a
    power of two. The three arrays are as long as `x` is wide.
    """

    x: Value
    size: int
    signs_before: Floats
    signs_after: Floats
    order: Ints | None = None
    out: Value


@attrs.frozen(eq=False, kw_only=True)
class Convolve(Op):
    """A causal convolution down the rows of each segment, which must be a chain. It keeps no state.

        out[t, j] = sum over k of (base[k, j] + dynamic[t, k, j // size]) * x[t - k, j]

    Rows before a segment's first count as zero, and `residual` is added. `dynamic` is
    [taps, groups] wide, and a group is `size` columns.
    """

    x: Value
    base: Weight  # (taps, width)
    dynamic: Value
    residual: Value | None = None
    out: Value

    @property
    def size(self) -> int:
        return self.x.width * self.base.rows // self.dynamic.width


@attrs.frozen(eq=False, kw_only=True)
class MatMul(Op):
    """Several projections of one input. `residual`, allowed beside a single one, is added."""

    x: Value
    linears: tuple[Linear, ...]
    residual: Value | None = None
    out: tuple[Value, ...]


@attrs.frozen(eq=False)
class Mlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) without a gate.

    `clamped_swiglu` is down(g * sigmoid(1.702 * g) * (u + 1)), where g is gate(x) capped at 7
    and u is up(x) held within -7 and 7.
    """

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"] = "silu"

    def needs(self) -> set[str]:
        return _in_use({"Mlp.clamped_swiglu": self.activation == "clamped_swiglu"})


@attrs.frozen(eq=False, kw_only=True)
class FeedForward(Op):
    x: Value
    mlp: Mlp
    residual: Value | None = None
    out: Value

    def needs(self) -> set[str]:
        return self.mlp.needs()


@attrs.frozen(eq=False, kw_only=True)
class Experts(Op):
    """Routed experts: softmax over the router's `top_k` largest logits weighs their outputs.

    With `sigmoid`, the scores are the logits' sigmoids. The largest after adding `selection_bias`
    are chosen, and each weighs its score, without that bias, over the sum of the chosen scores.
    Either way, a weight is then multiplied by its expert's entry in `expert_scales`.

    Ties go to the lower expert. A row sums its experts in order of rank, then adds
    sigmoid(shared_gate(x)) * shared(x), then the residual.

    Core alone writes `slots`, and a router that is a value, to share the op between two devices.
    Expert e's matrices are then number `slots[e]` of the weights; its biases stay at e. At -1 it is
    chosen and weighed as ever, but adds nothing. `slots` is F32, and changes between passes: a
    backend reads it in place, or else is `WeightReloading`.
    """

    x: Value
    router: Weight | Value  # (experts, width), or the logits that it gave.
    experts: Mlp  # Gated. Each weight and each bias has a leading axis of experts.
    top_k: int
    shared: Mlp | None = None
    shared_gate: Weight | None = None  # (1, width)
    residual: Value | None = None
    out: Value
    router_x: Value | None = None  # What the router reads, if not `x`.
    router_bias: Weight | None = None  # (experts,), like the next two.
    selection_bias: Weight | None = None
    expert_scales: Weight | None = None
    sigmoid: bool = False
    slots: Weight | None = None

    @property
    def count(self) -> int:
        """Of routed experts."""
        return self.router.rows if isinstance(self.router, Weight) else self.router.width

    def needs(self) -> set[str]:
        linears = (self.experts.gate, self.experts.up, self.experts.down)
        own = {
            "Experts.router_x": self.router_x,
            "Experts.router_bias": self.router_bias,
            "Experts.sigmoid": self.sigmoid,
            SPLIT_EXPERTS: self.slots or isinstance(self.router, Value),
            "Experts.expert_scales": self.expert_scales,
            "Experts.biases": any(linear and linear.bias for linear in linears),
        }
        shared = self.shared.needs() if self.shared else set()
        return super().needs() | self.experts.needs() | shared | _in_use(own)


@attrs.frozen(eq=False, kw_only=True)
class StoreKeys(Op):
    """Put each row's key and value into cache layer `layer`.

    Per head, a key gets `key_norm` (RMS), `rope`, the cache's key scales and the K codec's basis,
    in that order; a value gets `value_norm` and the V codec's basis. Both are then rounded to
    float16, with overflow clamped and NaN stored as zero.
    """

    k: Value
    v: Value
    layer: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    key_norm: Weight | None = None  # (head_dim,)
    epsilon: float = 1e-6
    value_norm: bool = False  # An RMS norm without a weight.

    def needs(self) -> set[str]:
        return _in_use({"StoreKeys.value_norm": self.value_norm})


@attrs.frozen
class PositionScale:
    """The factor 1 + strength * ln(1 + floor(time / interval)), for a row's time coordinate."""

    strength: float
    interval: int


@attrs.frozen(eq=False, kw_only=True)
class Attention(StoreKeys):
    """Store keys and values, then attend over the cache.

    A query gets `query_norm`, `rope`, the inverse key scales and the K codec's basis. Query head
    h reads KV head h // (heads // kv_heads). The output is turned back from the V codec's basis.

    A row sees its sequence's committed tokens, its ancestors in the segment and itself; without
    `causal`, every row of the segment. `window` hides keys at cache index k from a query at q
    unless q - k < window.

    Without `store`, the op shares a layer: an earlier op of the graph has stored this `k` and `v`
    there, and this one only attends.
    """

    q: Value
    heads: int
    scale: float
    query_norm: Weight | None = None
    causal: bool = True
    window: int | None = None
    gated: bool = False  # `q` holds [query, gate] per head; the output is times sigmoid(gate).
    out: Value
    store: bool = True
    # (heads,): one more score for each head, unscaled, which joins the softmax and has no value.
    sink_logits: Weight | None = None
    position_scale: PositionScale | None = None  # Multiplies `scale`.

    def reads(self) -> list[Value]:
        return super().reads() if self.store else [self.q]

    def needs(self) -> set[str]:
        own = {
            "Attention.store": not self.store,
            "Attention.sink_logits": self.sink_logits,
            "Attention.position_scale": self.position_scale,
        }
        return super().needs() | _in_use(own)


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


@attrs.frozen(eq=False, kw_only=True)
class FeedBack(Op):
    """A drafter's next inputs, so that a chain of drafts needs no trip to the host.

    A row whose token is -1 follows the row before it: it gets the row of `table` that the largest
    of that row's `logits` names, ties to the lower, and that row's `state`. Others keep `given`.

    A graph with this op may store a cache layer again, over the same rows. A backend that has it
    is `WeightReloading`, for the table and the head.
    """

    logits: Value
    table: Weight
    state: Value
    given: tuple[Value, Value]
    out: tuple[Value, ...]  # The embedding and the state.


@attrs.frozen(eq=False, kw_only=True)
class Offload(Op):
    """A stage that core has placed on the host, in the midst of a device's graph.

    The backend brings `inputs` to the host, calls `Batch.offload(name, inputs)`, and goes on with
    the rows that it returns. Core writes this op; a model never does.

    In prefill, a backend may instead run the stage's `ops` itself, and stream their weights.
    """

    name: str
    inputs: tuple[Value, ...]
    out: tuple[Value, ...]
    ops: list[Op] = attrs.Factory(list)  # No tuple, so their weights do not count as this op's.


@attrs.frozen(eq=False)
class Graph:
    """Ops in running order. `result` becomes `Output.result`."""

    ops: tuple[Op, ...]
    result: Value | None = None

    @property
    def tap_width(self) -> int:
        return sum(op.x.width for op in self.ops if isinstance(op, Tap))
