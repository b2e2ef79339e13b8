"""Per-channel key scales, measured on one page of built-in text.

A rotation spreads a key's rounding error evenly over its channels. The error of a score is then
the query's length times the key's, and a single outsize channel in either spoils it. Multiplying
a key channel by sqrt(query RMS / key deviation), and dividing the query's by the same, leaves
every score as it was and makes that product least.
"""

from __future__ import annotations

import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.codec import PAGE_TOKENS, SINK_TOKENS
from ..contracts.model import Model, Vocabulary
from ..contracts.ops import Attention
from . import calibration

METHOD = 1  # Part of the name of a cached result: raise it whenever the result would change.
# Scales are rounded to so many steps an octave, so that devices which differ in their last bits
# nearly always agree. They stay within so many octaves of a head's median, for float16's sake.
STEPS = 4
OCTAVES = 7


def measure_key_scales(
    load: calibration.Load, model: Model, vocabulary: Vocabulary
) -> list[Floats]:
    """Each cache layer's [kv_heads, head_dim]. Kept on disk."""
    layers = [op for op in model.graph.ops if isinstance(op, Attention) and op.store]
    tokens = calibration.sample(vocabulary, "key_scales.txt", PAGE_TOKENS)

    def measure() -> np.ndarray:
        moments = [_Moments(op) for op in layers]
        values = [value for op in layers for value in (op.q, op.k)]
        for positions, rows in calibration.tapped(load, model, tokens, values):
            paged = positions >= SINK_TOKENS
            for each in moments:
                each.add(rows[each.op.q][paged], rows[each.op.k][paged], positions[paged])
        return np.concatenate([each.steps().ravel() for each in moments])

    ends = np.cumsum([op.k.width for op in layers])
    steps = calibration.kept("key-scales", METHOD, model, tokens, ends[-1], measure)
    scales = np.split(np.exp2(steps.astype(np.float32) / STEPS), ends[:-1])
    return [each.reshape(op.kv_heads, -1) for op, each in zip(layers, scales, strict=True)]


class _Moments:
    """Sums over one layer's queries and keys, as attention sees them."""

    def __init__(self, op: Attention) -> None:
        self.op = op
        self.count = 0
        self.query_squares, self.keys, self.key_squares = np.zeros((3, op.kv_heads, op.head_dim))

    def add(self, queries: Floats, keys: Floats, positions: Ints) -> None:
        op = self.op
        # Rotated, since a page's mean removes only the part of a bias that RoPE leaves still.
        queries, keys = calibration.queries_and_keys(op, queries, keys, positions)
        groups = np.square(queries).sum(axis=0).reshape(op.kv_heads, -1, op.head_dim)
        self.count += len(keys)
        self.query_squares += groups.sum(axis=1)
        self.keys += keys.sum(axis=0)
        self.key_squares += np.square(keys).sum(axis=0)

    def steps(self) -> np.ndarray:
        """Each channel's scale, in steps from its head's median."""
        power = self.query_squares
        variance = self.key_squares - np.square(self.keys) / self.count
        if self.op.rope:
            first, second = calibration.rope_pairs(self.op.rope)
            for sums in (power, variance):
                sums[:, first] = sums[:, second] = sums[:, first] + sums[:, second]
        octaves = np.log2(power / variance) / 4
        for head in octaves:
            known = np.isfinite(head)
            head[:] = np.where(known, head - np.median(head[known]), 0) if known.any() else 0
        return np.asarray(np.round(np.clip(octaves, -OCTAVES, OCTAVES) * STEPS), np.int8)
