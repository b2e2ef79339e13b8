"""Which of the host's experts a card also holds: those that recent rows have chosen most."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..contracts.arrays import Floats
from ..contracts.backend import WeightReloading
from ..contracts.ops import Experts
from .split_experts import Slots

HALF_LIFE = 256  # Of a use, in rows.
# Sending an expert costs as much as several misses, and its lead must be more than chance.
LEAD_FACTOR, LEAD_USES = 2.0, 4.0


class ExpertCache:
    """All layers are alike, and are counted together once in a pass."""

    def __init__(self, layers: Sequence[tuple[Experts, Slots]], card: WeightReloading) -> None:
        self._card, self._slots = card, [slots for _, slots in layers]
        first, _ = layers[0]
        self._top_k, self._sigmoid = first.top_k, first.sigmoid
        self._uses = np.zeros((len(layers), first.count))
        self._held = np.zeros_like(self._uses, bool)
        self._biases = np.zeros((len(layers), 1, first.count), np.float32)
        for layer, (op, slots) in enumerate(layers):
            self._held[layer, slots.experts] = True
            if op.selection_bias:
                self._biases[layer] = op.selection_bias.floats()
        self.hits = self.lookups = 0

    def learn(self, logits: Floats) -> None:
        """From the routers' [layers, rows, experts]. Each layer may take in one expert."""
        scores = (1 + np.tanh(logits / 2)) / 2 + self._biases if self._sigmoid else logits
        chosen = np.argpartition(-scores, self._top_k - 1)[..., : self._top_k]
        layers = np.arange(len(chosen))
        self._uses *= 0.5 ** (logits.shape[1] / HALF_LIFE)
        np.add.at(self._uses, (layers[:, None, None], chosen), 1)
        self.hits += int(self._held[layers[:, None, None], chosen].sum())
        self.lookups += chosen.size

        wanted = np.where(self._held, 0, self._uses)
        spare = np.where(self._held, self._uses, np.inf)
        worthwhile = wanted.max(axis=1) > LEAD_FACTOR * spare.min(axis=1) + LEAD_USES
        for layer in np.flatnonzero(worthwhile).tolist():
            self._replace(layer, int(spare[layer].argmin()), int(wanted[layer].argmax()))

    def _replace(self, layer: int, old: int, new: int) -> None:
        slots = self._slots[layer]
        self._held[layer, [old, new]] = False, True
        for weight, rows in slots.replace(slots.experts.index(old), new):
            self._card.reload(weight, rows)
