"""The arithmetic of each op in NumPy, written to be read beside `contracts/ops.py`.

Every row is computed on its own, so its bits never depend on the rest of the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..contracts import ops
from ..contracts.arrays import Floats, Ints
from ..contracts.codec import Hadamard
from ..contracts.weights import Weight

Values = Callable[[Weight], Floats]  # A weight's values, which the device decodes once.
HALF_MAX = float(np.finfo(np.float16).max)


def floats(values: object) -> Floats:
    return np.asarray(values, np.float32)


def to_half(x: Floats) -> Floats:
    """Round as the cache does: to float16, with overflow clamped and NaN stored as zero."""
    return floats(np.clip(np.nan_to_num(x, nan=0.0), -HALF_MAX, HALF_MAX).astype(np.float16))


def multiply(x: Floats, matrix: np.ndarray) -> Floats:
    """x @ matrix.T, as one matrix-vector product for each row."""
    return floats((matrix @ x[..., None])[..., 0])


def sigmoid(x: Floats) -> Floats:
    return floats(np.exp(-np.logaddexp(0, -x)))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu(x: Floats) -> Floats:
    return floats(x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2)


def gelu_tanh(x: Floats) -> Floats:
    return floats(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}


def clamped_swiglu(gate: Floats, up: Floats) -> Floats:
    gate = np.minimum(gate, 7)
    return floats(gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1))


def elementwise(op: ops.Elementwise, x: Floats, y: Floats) -> Floats:
    match op.function:
        case "slice":
            return x[:, op.start : op.start + op.out.width]
        case "concatenate":
            return np.hstack([x, y])
        case "soft_cap":
            return floats(y * np.tanh(x / y))
        case "add" | "multiply" | "minimum" | "maximum":
            return floats(getattr(np, op.function)(x, y))
    return ACTIVATIONS[op.function](x) * y


def hadamard(op: ops.HadamardTransform, x: Floats) -> Floats:
    ones = np.ones(op.size, np.float32)
    ordered = x if op.order is None else x[:, op.order]
    return change_basis(Hadamard(ones, ones), ordered * op.signs_before) * op.signs_after


def convolve(op: ops.Convolve, x: Floats, dynamic: Floats, values: Values) -> Floats:
    """One segment."""
    taps = values(op.base) + dynamic.reshape(len(x), op.base.rows, -1).repeat(op.size, axis=2)
    out = np.zeros_like(x)
    for back in range(min(op.base.rows, len(x))):
        out[back:] += taps[back:, back] * x[: len(x) - back]
    return out


def softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return floats(powers / powers.sum(axis=-1, keepdims=True))


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    return floats(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight)


def norm(op: ops.Norm, x: Floats, values: Values) -> Floats:
    if op.centred:
        x = x - x.mean(axis=-1, keepdims=True)
    normed = rms_norm(x, values(op.weight), op.epsilon)
    return normed + values(op.bias) if op.bias else normed


def linear(layer: ops.Linear, x: Floats, values: Values) -> Floats:
    product = multiply(x, values(layer.weight))
    return product + values(layer.bias) if layer.bias else product


def mlp(layer: ops.Mlp, x: Floats, values: Values) -> Floats:
    up = linear(layer.up, x, values)
    if not layer.gate:
        hidden = ACTIVATIONS[layer.activation](up)
    elif layer.activation == "clamped_swiglu":
        hidden = clamped_swiglu(linear(layer.gate, x, values), up)
    else:
        hidden = ACTIVATIONS[layer.activation](linear(layer.gate, x, values)) * up
    return linear(layer.down, hidden, values)


def route(op: ops.Experts, x: Floats, values: Values) -> tuple[Ints, Floats]:
    """Each row's experts by rank, and their weights. `x` is the router's input, or its logits."""
    # In float64, so that equal rows of the router tie whatever order BLAS sums them in.
    router = op.router
    logits = x if isinstance(router, ops.Value) else multiply(x, values(router).astype(np.float64))
    if op.router_bias:
        logits = logits + values(op.router_bias)
    scores = sigmoid(logits) if op.sigmoid else logits
    ranked = scores + values(op.selection_bias) if op.selection_bias else scores
    chosen = np.argsort(-ranked, axis=1, kind="stable")[:, : op.top_k].astype(np.int32)
    best = np.take_along_axis(scores, chosen, axis=1)
    shares = best / best.sum(axis=1, keepdims=True) if op.sigmoid else softmax(best)
    return chosen, shares * values(op.expert_scales)[chosen] if op.expert_scales else shares


def experts(op: ops.Experts, x: Floats, router_x: Floats, values: Values) -> Floats:
    slots = op.slots.floats().astype(int) if op.slots else np.arange(op.count)

    def values_of(expert: int) -> Values:
        return lambda bank: values(bank)[slots[expert] if len(bank.shape) == 3 else expert]

    chosen, shares = route(op, router_x, values)
    outputs = np.zeros((*chosen.shape, op.out.width), np.float32)
    for expert in np.unique(chosen[slots[chosen] >= 0]):
        rows, ranks = np.nonzero(chosen == expert)
        outputs[rows, ranks] = mlp(op.experts, x[rows], values_of(expert))
    total = np.zeros_like(x)
    for rank in range(op.top_k):
        total += shares[:, rank, None] * outputs[:, rank]
    if op.shared:
        gate = sigmoid(multiply(x, values(op.shared_gate))) if op.shared_gate else 1
        total += gate * mlp(op.shared, x, values)
    return total


def rotate(rope: ops.Rope, heads: Floats, coordinates: Ints) -> Floats:
    """RoPE on [rows, heads, head_dim]."""
    pairs = len(rope.frequencies)
    angles = floats(coordinates[:, rope.axes]) * rope.frequencies
    cos = floats(np.cos(angles, dtype=np.float64) * rope.magnitude)[:, None]
    sin = floats(np.sin(angles, dtype=np.float64) * rope.magnitude)[:, None]
    first = np.arange(pairs) * (2 if rope.adjacent else 1)
    second = first + (1 if rope.adjacent else pairs)
    turned = heads.copy()
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return turned


def change_basis(basis: Hadamard | None, heads: Floats, *, back: bool = False) -> Floats:
    if basis is None:
        return heads
    matrix = basis.matrix()
    runs = heads.reshape(-1, basis.size)
    return multiply(runs, matrix.T if back else matrix).reshape(heads.shape)


def attend(
    queries: Floats, keys: Floats, values: Floats, scale: float, sinks: Floats | None = None
) -> Floats:
    """One row's [heads, head_dim] queries over [tokens, kv_heads, head_dim] keys and values."""
    _, kv_heads, head_dim = keys.shape
    grouped = queries.reshape(kv_heads, -1, head_dim)
    scores = grouped @ keys.transpose(1, 2, 0) * scale
    if sinks is not None:
        scores = np.concatenate([scores, sinks.reshape(kv_heads, -1, 1)], axis=2)
    weights = softmax(scores)[..., : len(keys)]
    return (weights @ values.transpose(1, 0, 2)).reshape(queries.shape)


def delta_step(
    op: ops.DeltaRule, recent: Floats, state: Floats, beta: Floats, alpha: Floats, values: Values
) -> tuple[Floats, Floats]:
    """One token's [value_heads, value_dim] output, before its norm, and the state after it.

    `recent` is [taps, channels], the token itself last. `state` is [heads, key_dim, value_dim].
    """

    def unit_heads(flat: Floats) -> Floats:
        heads = flat.reshape(op.key_heads, op.key_dim)
        heads = heads / np.sqrt((heads * heads).sum(axis=1, keepdims=True) + 1e-6)
        return floats(heads[np.arange(op.value_heads) % op.key_heads])

    mixed = silu((recent * values(op.convolution).T).sum(axis=0))
    size = op.key_heads * op.key_dim
    q = unit_heads(mixed[:size]) / math.sqrt(op.key_dim)
    k = unit_heads(mixed[size : 2 * size])
    v = mixed[2 * size :].reshape(op.value_heads, op.value_dim)

    decay = np.exp(values(op.decay) * np.logaddexp(0, alpha + values(op.alpha_bias)))
    state = state * decay[:, None, None]
    correction = sigmoid(beta)[:, None] * (v - (k[:, None] @ state)[:, 0])
    state += k[:, :, None] * correction[:, None]
    return floats((q[:, None] @ state)[:, 0]), state
