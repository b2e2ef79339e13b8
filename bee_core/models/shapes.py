"""The shapes that each op needs. Kernels index by them unchecked, so a misfit must stop here."""

from __future__ import annotations

from typing import cast, get_args

import numpy as np

from ..contracts import ops
from ..contracts.errors import ModelError
from ..contracts.weights import Weight


class _MisfitError(Exception):
    pass


def check_op(op: ops.Op) -> None:
    """Raise ModelError unless the op's values and weights fit one another."""
    try:
        _check(op)
    except _MisfitError as misfit:
        raise ModelError(
            f"The model's {op.kind} op does not fit together: {misfit}. "
            "Check that its files belong together, or convert it again."
        ) from None


def _check(op: ops.Op) -> None:
    match op:
        case ops.Embed():
            _shape(op.table, op.table.rows, op.out.width)
            _need(0 <= (op.placeholder or 0) < op.table.rows, "its placeholder is no token")
        case ops.Norm():
            _shape(op.weight, op.x.width)
            _shape(op.bias, op.x.width)
            _width(op.residual, op.x.width)
            _width(op.out, op.x.width)
        case ops.Elementwise():
            _elementwise(op)
        case ops.HadamardTransform():
            _hadamard(op)
        case ops.Convolve():
            _shape(op.base, op.base.rows, op.x.width)
            _need(op.size > 0 and op.x.width % op.size == 0, "its groups do not divide its columns")
            _width(op.dynamic, op.base.rows * op.x.width // op.size)
            _width(op.residual, op.x.width)
            _width(op.out, op.x.width)
        case ops.MatMul():
            _need(len(op.linears) == len(op.out) > 0, "it needs one output for each projection")
            _need(op.residual is None or len(op.out) == 1, "only one projection takes a residual")
            for linear, out in zip(op.linears, op.out, strict=True):
                _linear(linear, out.width, op.x.width)
                _width(op.residual, out.width)
        case ops.FeedForward():
            _mlp(op.mlp, op.x.width, op.out.width)
            _width(op.residual, op.out.width)
        case ops.Experts():
            _experts(op)
        case ops.Attention():
            _store_keys(op)
            _attention(op)
        case ops.StoreKeys():
            _store_keys(op)
        case ops.DeltaRule():
            _delta_rule(op)
        case ops.FeedBack():
            _shape(op.table, op.logits.width, op.state.width)
            for value in (*op.given, *op.out):
                _width(value, op.state.width)
        case ops.Select():
            _width(op.out, op.x.width)


def _elementwise(op: ops.Elementwise) -> None:
    _need(op.function in get_args(ops.Function), f"it has no function {op.function!r}")
    width = op.x.width
    if op.function == "slice":
        _need(0 <= op.start < op.start + op.out.width <= width, "its slice is out of range")
    elif op.function == "concatenate":
        _need(isinstance(op.y, ops.Value), "it joins two values")
        _width(cast(ops.Value, op.y), op.out.width - width)
    else:
        _width(op.out, width)
        if isinstance(op.y, ops.Value):
            _width(op.y, width)
        elif isinstance(op.y, Weight) and op.y.shape != (1,):
            _shape(op.y, width)


def _hadamard(op: ops.HadamardTransform) -> None:
    width = op.x.width
    whole_runs = op.size > 0 and op.size.bit_count() == 1 and width % op.size == 0
    _need(whole_runs, f"it cannot rotate {width} columns in runs of {op.size}")
    _need(len(op.signs_before) == len(op.signs_after) == width, f"it needs {width} signs")
    is_permutation = op.order is None or np.array_equal(np.sort(op.order), np.arange(width))
    _need(is_permutation, "its order must name each column once")
    _width(op.out, width)


def _experts(op: ops.Experts) -> None:
    count, width = op.count, op.x.width
    _need(1 <= op.top_k <= count, f"it picks {op.top_k} of {count} experts")
    if isinstance(op.router, Weight):
        _shape(op.router, count, width)
    _width(op.router_x, width)
    for vector in (op.router_bias, op.selection_bias, op.expert_scales):
        _shape(vector, count)
    _need(op.sigmoid or not op.selection_bias, "only sigmoid routing takes a selection bias")
    _shape(op.slots, count)
    if not op.slots:
        _mlp(op.experts, width, width, count)
    if op.shared:
        _mlp(op.shared, width, width)
    _shape(op.shared_gate, 1, width)
    _width(op.residual, width)
    _width(op.out, width)


def _store_keys(op: ops.StoreKeys) -> None:
    _need(op.kv_heads > 0 and op.head_dim > 0, "it has no KV heads")
    _width(op.k, op.kv_heads * op.head_dim)
    _width(op.v, op.kv_heads * op.head_dim)
    _shape(op.key_norm, op.head_dim)
    if op.rope:
        pairs = len(op.rope.frequencies)
        _need(2 * pairs <= op.head_dim, f"RoPE turns {2 * pairs} of {op.head_dim} channels")
        axes = op.rope.axes
        _need(len(axes) == pairs and bool((axes < 3).all()), "each RoPE pair needs an axis below 3")


def _attention(op: ops.Attention) -> None:
    shared_evenly = op.heads > 0 and op.heads % op.kv_heads == 0
    _need(shared_evenly, f"{op.heads} heads cannot share {op.kv_heads} KV heads evenly")
    _need(op.window is None or op.window > 0, f"its window is {op.window} tokens")
    _width(op.q, op.heads * op.head_dim * (2 if op.gated else 1))
    _width(op.out, op.heads * op.head_dim)
    _shape(op.query_norm, op.head_dim)
    _shape(op.sink_logits, op.heads)
    _need(not op.position_scale or op.position_scale.interval > 0, "its scale has no interval")


def _delta_rule(op: ops.DeltaRule) -> None:
    heads = op.value_heads
    shared_evenly = op.key_heads > 0 and heads % op.key_heads == 0
    _need(shared_evenly, f"{heads} value heads cannot share {op.key_heads} key heads evenly")
    channels = 2 * op.key_heads * op.key_dim + heads * op.value_dim
    _width(op.qkv, channels)
    _width(op.z, heads * op.value_dim)
    _width(op.out, heads * op.value_dim)
    _width(op.beta, heads)
    _width(op.alpha, heads)
    _shape(op.convolution, channels, op.convolution.columns)
    _shape(op.decay, heads)
    _shape(op.alpha_bias, heads)
    _shape(op.norm, op.value_dim)


def _mlp(mlp: ops.Mlp, inputs: int, outputs: int, *experts: int) -> None:
    hidden = mlp.down.weight.columns
    _need(bool(mlp.gate) or mlp.activation != "clamped_swiglu", "clamped_swiglu needs a gate")
    if mlp.gate:
        _linear(mlp.gate, *experts, hidden, inputs)
    _linear(mlp.up, *experts, hidden, inputs)
    _linear(mlp.down, *experts, outputs, hidden)


def _linear(linear: ops.Linear, *shape: int) -> None:
    _shape(linear.weight, *shape)
    _shape(linear.bias, *shape[:-1])


def _shape(weight: Weight | None, *shape: int) -> None:
    if weight and (weight.shape != shape or 0 in shape):
        raise _MisfitError(f"{weight.name} has shape {weight.shape} where {shape} is needed")


def _width(value: ops.Value | None, width: int) -> None:
    if value and value.width != width:
        raise _MisfitError(f"a value is {value.width} wide where {width} is needed")


def _need(condition: bool, fault: str) -> None:
    if not condition:
        raise _MisfitError(fault)
