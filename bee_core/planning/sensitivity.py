"""How much each layer's keys and values suffer from rounding, measured in one pass.

Rounding adds noise in proportion to a side's variance. In values, it reaches attention's output
through the softmax weights p, as the sum of p squared. In keys, it moves each score, and so pulls
the output towards or away from that token's value. Either error is then scaled as the layer scales
its output, and taken as a share of the residual stream that it joins.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.codec import SINK_TOKENS
from ..contracts.model import Model, Vocabulary
from ..contracts.ops import Attention, Op, Value
from . import calibration

METHOD = 1  # Part of the name of a cached result: raise it whenever the result would change.
TOKENS = 384
NEAR = 64  # Tokens this close to a query stand for the exact tail.
STEPS = 2  # To an octave: coarse, so that devices which differ in their last bits mostly agree.


def measure_sensitivity(
    load: calibration.Load, model: Model, vocabulary: Vocabulary, key_scales: Sequence[Floats]
) -> Floats:
    """[cache layers, 2]: the harm of equal rounding, to keys and to values. Kept on disk."""
    tokens = calibration.sample(vocabulary, "sensitivity.txt", TOKENS)

    def measure() -> np.ndarray:
        ops = model.graph.ops
        readers = [
            _Reader(op, ops[at:], key_scales[op.layer])
            for at, op in enumerate(ops)
            if isinstance(op, Attention)
        ]
        harm = np.zeros((len(key_scales), 2))
        values = [value for reader in readers for value in reader.values]
        for positions, rows in calibration.tapped(load, model, tokens, values):
            for reader in readers:
                harm[reader.op.layer] += reader.harm(rows, positions)
        steps = np.nan_to_num(np.round(STEPS * np.log2(harm.ravel())))
        return np.asarray(np.clip(steps, -127, 127), np.int8)

    steps = calibration.kept("sensitivities", METHOD, model, tokens, 2 * len(key_scales), measure)
    return np.exp2(steps.astype(np.float32).reshape(-1, 2) / STEPS)


class _Reader:
    """One attention op, repeated on the host."""

    def __init__(self, op: Attention, later: Sequence[Op], key_scales: Floats) -> None:
        self.op, self._key_scales = op, key_scales[:, None]
        # The residual stream before and after this op's output is added to it.
        joins = ((getattr(each, "residual", None), each.writes()) for each in later)
        self._stream = next(((x, out[0]) for x, out in joins if x), None)
        self.values = [op.q, op.k, op.v, *(self._stream or ())]
        self._keys, self._values = np.zeros((2, op.kv_heads, TOKENS, op.head_dim), np.float32)

    def harm(self, rows: Mapping[Value, Floats], positions: Ints) -> np.ndarray:
        """Summed over these rows, which follow those of the last call."""
        op, end = self.op, positions[-1] + 1
        q, k = calibration.queries_and_keys(op, rows[op.q], rows[op.k], positions)
        v = rows[op.v].reshape(k.shape)
        if op.value_norm:
            v = v / np.sqrt(np.square(v).mean(axis=-1, keepdims=True) + op.epsilon)
        self._keys[:, positions] = k.swapaxes(0, 1) * self._key_scales
        self._values[:, positions] = v.swapaxes(0, 1)
        if end <= TOKENS // 2:  # Too little is far away yet.
            return np.zeros(2)
        # [kv_heads, a group's heads, rows or tokens, head_dim]
        keys, values = self._keys[:, None, :end], self._values[:, None, :end]
        q = q.swapaxes(0, 1).reshape(op.kv_heads, -1, len(positions), op.head_dim)
        q = (q * op.scale / self._key_scales[:, None]).astype(np.float32)

        distance = positions[:, None] - np.arange(end)
        seen = (distance >= 0) & (distance < (op.window or end))
        scores = np.where(seen, q @ keys.mT, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        out = weights @ values
        paged = np.square(weights) * ((distance >= NEAR) & (np.arange(end) >= SINK_TOKENS))

        pull = _power(values)[:, :, None] - 2 * out @ values.mT + _power(out)[..., None]
        by_keys = (paged * pull).sum(axis=-1) * _power(q) * _variance(keys) / op.head_dim
        by_values = paged.sum(axis=-1) * _variance(values)
        errors = np.stack([by_keys, by_values]).sum(axis=(1, 2))
        return np.asarray(errors @ self._share(rows, _power(out).sum(axis=(0, 1))))

    def _share(self, rows: Mapping[Value, Floats], output_power: np.ndarray) -> np.ndarray:
        """For each row, the share of the stream that a unit of error in the output becomes."""
        if self._stream is None:
            return np.asarray(1 / output_power)
        before, after = (rows[value] for value in self._stream)
        return np.asarray(_power(after - before).sum() / output_power.sum() / _power(after))


def _power(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(vectors).sum(axis=-1))


def _variance(tokens: np.ndarray) -> np.ndarray:
    """Of each head, summed over its channels."""
    return np.asarray(tokens[:, :, SINK_TOKENS:].var(axis=2, keepdims=True).sum(axis=-1))
