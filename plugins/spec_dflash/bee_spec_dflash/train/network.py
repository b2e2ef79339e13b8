"""Bee's graphs in PyTorch. The drafter that is trained is the very graph that the engine runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bee_core import ConfigError
from bee_core.contracts import ops
from bee_core.contracts.model import Model
from bee_core.contracts.weights import Weight

from .fusing import fused

_KINDS = (ops.Embed, ops.Norm, ops.MatMul, ops.FeedForward, ops.Attention, ops.Select)


class Cache(Protocol):
    """Tensors are [sequences, heads, rows, head_dim], normed and rotated."""

    def store(self, layer: int, k: Tensor, v: Tensor) -> None: ...

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def check_trainable(target: Model) -> None:
    for op in target.graph.ops:
        plain = not isinstance(op, ops.Attention) or not (op.gated or op.window)
        if not (isinstance(op, _KINDS) and plain):
            raise ConfigError(
                f"{target.file.path} is a {target.file.architecture} model, whose {op.kind} layers "
                "the trainer cannot run. It takes dense Llama, Qwen2 and Qwen3 models."
            )


class Network:
    """Weights on a device. Products are bfloat16 on a GPU; the residual stream is float32."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._tensors: dict[Weight, Tensor] = {}
        self._frequencies: dict[ops.Rope, Tensor] = {}

    def tensor(self, weight: Weight) -> Tensor:
        if weight not in self._tensors:
            dtype = self.dtype if len(weight.shape) > 1 else torch.float32
            self._tensors[weight] = torch.tensor(weight.floats()).to(self.device, dtype)
        return self._tensors[weight]

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def learn(self, weight: Weight) -> Tensor:
        """Make a weight trainable."""
        self._tensors[weight] = torch.tensor(weight.floats(), device=self.device).requires_grad_()
        return self._tensors[weight]

    def run(
        self,
        graph: ops.Graph,
        rows: Tensor,
        positions: Tensor,
        cache: Cache,
        wanted: Sequence[ops.Value] = (),
    ) -> list[Tensor]:
        """Run until the `wanted` values are known. `rows` holds tokens, or the graph's input."""
        values: dict[ops.Value, Tensor] = {}
        last_reader = {value: op for op in graph.ops for value in op.reads()}
        turns: dict[ops.Rope, tuple[Tensor, Tensor]] = {}
        for op in graph.ops:
            if wanted and all(value in values for value in wanted):
                break
            if isinstance(op, ops.StoreKeys):
                assert op.rope is not None
                if op.rope not in turns:
                    turns[op.rope] = self._turns(op.rope, positions)
                results = self._attention(op, values, turns[op.rope], cache)
            else:
                results = self._row_wise(op, values, rows)
            values.update(zip(op.writes(), results, strict=True))
            for value in op.reads():
                if last_reader[value] is op and value not in wanted:
                    values.pop(value, None)
        return [values[value] for value in wanted]

    def linear(self, x: Tensor, linear: ops.Linear) -> Tensor:
        bias = self.tensor(linear.bias).to(self.dtype) if linear.bias else None
        return functional.linear(x.to(self.dtype), self.tensor(linear.weight).to(self.dtype), bias)

    def _row_wise(self, op: ops.Op, values: dict[ops.Value, Tensor], rows: Tensor) -> list[Tensor]:
        match op:
            case ops.Input():
                return [rows]
            case ops.Embed():
                return [functional.embedding(rows, self.tensor(op.table)).float()]
            case ops.Select():
                return [values[op.x]]
            case ops.Norm():
                return [_normed(values[op.x], self.tensor(op.weight), op.epsilon, self.dtype)]
            case ops.MatMul():
                results = [self.linear(values[op.x], linear) for linear in op.linears]
            case ops.FeedForward(mlp=ops.Mlp(gate=ops.Linear() as gate, activation="silu") as mlp):
                x = values[op.x]
                hidden = _gated(self.linear(x, gate), self.linear(x, mlp.up))
                results = [self.linear(hidden, mlp.down)]
            case _:
                raise ConfigError(f"The trainer cannot run this {op.kind} op. Use another target.")
        return [values[op.residual] + results[0]] if op.residual else results

    def _turns(self, rope: ops.Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
        if rope not in self._frequencies:
            self._frequencies[rope] = torch.tensor(rope.frequencies, device=self.device)
        angles = positions[:, None, :, None].float() * self._frequencies[rope]
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        return cos.to(self.dtype), sin.to(self.dtype)

    def _attention(
        self,
        op: ops.StoreKeys,
        values: dict[ops.Value, Tensor],
        turns: tuple[Tensor, Tensor],
        cache: Cache,
    ) -> list[Tensor]:
        def heads(value: ops.Value) -> Tensor:
            return values[value].unflatten(-1, (-1, op.head_dim)).transpose(1, 2)

        def rotated(value: ops.Value, norm: Weight | None) -> Tensor:
            assert op.rope is not None
            weight = self.tensor(norm) if norm else None
            return _rotated(heads(value), *turns, op.rope.adjacent, weight, op.epsilon)

        k, v = rotated(op.k, op.key_norm), heads(op.v)
        if not isinstance(op, ops.Attention):
            cache.store(op.layer, k, v)
            return []
        return [cache.attend(op, rotated(op.q, op.query_norm), k, v).transpose(1, 2).flatten(2)]


@fused
def _normed(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(dtype)


@fused
def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@fused
def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool, norm: Tensor | None, epsilon: float
) -> Tensor:
    """Queries and keys alike leave in halves, and a dot product does not mind the order."""
    if norm is not None:
        x = functional.rms_norm(x.float(), norm.shape, norm, epsilon).to(x.dtype)
    pairs = cos.shape[-1]
    if adjacent:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    return torch.cat([a * cos - b * sin, a * sin + b * cos, x[..., 2 * pairs :]], -1)


def head_of(graph: ops.Graph) -> tuple[ops.Value, ops.Linear]:
    """What enters a language model's head, and the head."""
    last = graph.ops[-1]
    assert isinstance(last, ops.MatMul)
    return last.x, last.linears[0]
