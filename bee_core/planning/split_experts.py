"""Routed experts that a card and its host run together.

The card keeps the router, the shared expert and any cache. It works while the host multiplies by
the chosen experts that the cache lacks, and then adds the two sums.
"""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np

from ..contracts.arrays import Bytes, Floats
from ..contracts.ops import Elementwise, Experts, Linear, MatMul, Mlp, Op, Value
from ..contracts.weights import Weight

ABSENT = -1


@attrs.frozen(eq=False)
class _SlotStorage:
    """The matrices of the experts that are in the slots now, one after another."""

    source: Weight
    experts: list[int]
    mapped: bool = attrs.field(default=False, init=False)

    def view(self, offset: int, nbytes: int) -> Bytes:
        source, size = self.source, self.source.nbytes // self.source.shape[0]
        matrices = [
            source.storage.view(source.offset + expert * (source.stride or size), size)
            for expert in self.experts[offset // size : -(-(offset + nbytes) // size)]
        ]
        joined = matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
        return joined[offset % size :][:nbytes]

    def evict(self, offset: int, nbytes: int) -> None:
        """The host goes on reading the source."""


class Slots:
    """One layer's experts on the card. At first they are those with the lowest numbers."""

    def __init__(self, op: Experts, count: int) -> None:
        self.count = count
        self.experts = list(range(max(count, 1)))  # A matrix cannot be empty.
        numbers = np.arange(op.count, dtype=np.float32)
        self._on_card: Floats = np.where(numbers < count, numbers, ABSENT)
        self._on_host: Floats = np.where(numbers < count, ABSENT, numbers)
        self.card_table = Weight.from_array("slots", self._on_card)
        self.host_table = Weight.from_array("misses", self._on_host)
        mlp, slotted = op.experts, self._slotted
        gate = mlp.gate and slotted(mlp.gate)
        self.mlp = Mlp(gate, slotted(mlp.up), slotted(mlp.down), mlp.activation)

    def replace(self, slot: int, expert: int) -> list[tuple[Weight, range]]:
        """Gives the rows of weights that this changes."""
        self._on_card[self.experts[slot]], self._on_card[expert] = ABSENT, slot
        self._on_host[self.experts[slot]], self._on_host[expert] = self.experts[slot], ABSENT
        self.experts[slot] = expert
        changed = [(self.card_table, range(1)), (self.host_table, range(1))]
        for weight in mlp_weights(self.mlp):
            changed.append((weight, range(slot * weight.shape[1], (slot + 1) * weight.shape[1])))
        return changed

    def _slotted(self, linear: Linear) -> Linear:
        weight, count = linear.weight, len(self.experts)
        shape, nbytes = (count, *weight.shape[1:]), weight.nbytes // weight.shape[0] * count
        storage = _SlotStorage(weight, self.experts)
        return Linear(Weight(weight.name, weight.type, shape, nbytes, storage), linear.bias)


def mlp_weights(mlp: Mlp) -> list[Weight]:
    return [linear.weight for linear in (mlp.gate, mlp.up, mlp.down) if linear]


class Split(NamedTuple):
    before: list[Op]
    on_host: Experts
    after: list[Op]


def split(op: Experts, slots: Slots) -> Split:
    assert isinstance(op.router, Weight)
    logits = Value(op.count)
    router = MatMul(
        x=op.router_x or op.x, linears=(Linear(op.router, op.router_bias),), out=(logits,)
    )
    routed = attrs.evolve(op, router=logits, router_x=None, router_bias=None)
    missing, present = Value(op.out.width), Value(op.out.width)
    table = slots.host_table if slots.count else None
    on_host = attrs.evolve(routed, shared=None, shared_gate=None, slots=table)
    if not (op.shared or slots.count):
        return Split([router], on_host, [])
    on_card = attrs.evolve(routed, experts=slots.mlp, slots=slots.card_table, out=present)
    both = Elementwise(function="add", x=present, y=missing, out=op.out)
    return Split([router], attrs.evolve(on_host, residual=None, out=missing), [on_card, both])
