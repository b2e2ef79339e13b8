"""A KVarN page, and the NumPy reference that judges its kernels.

A page is a tile whose rows are what attention sums over: channels for keys, and tokens for values.

    tile[row, column] = (code * scale[row] + zero[row]) * other[column], in the Hadamard basis

The reference stores the codes row by row, lowest bit first; then scale, zero and other, in float16.
"""

from __future__ import annotations

from typing import Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from bee_core.contracts.arrays import Bytes, Floats
from bee_core.contracts.codec import PAGE_TOKENS, Hadamard
from bee_core.contracts.errors import ConfigError
from bee_core.page_parts import pack_bits, to_half, unpack_bits

LARGEST_HEAD = 512
ROUNDS = 16
DEVIATIONS = 1e-3, 1e3  # The bounds on a deviation, and on the logarithm of a scale.
LOG_SCALES = -0.3, 10
OUTLIER = 8  # Times the median of the tokens' largest magnitudes.
MOST_EXCESS = 2**14  # So that a token's scale still fits a float16.

Doubles = NDArray[np.float64]


@attrs.frozen(eq=False)
class KvarnFormat:
    bits: int
    side: Literal["keys", "values"]
    head_dim: int

    @property
    def shape(self) -> tuple[int, int]:
        """The tile's rows and columns."""
        return (self.head_dim, PAGE_TOKENS) if self.side == "keys" else (PAGE_TOKENS, self.head_dim)

    @property
    def nbytes(self) -> int:
        rows, columns = self.shape
        return rows * columns * self.bits // 8 + 2 * (2 * rows + columns)

    @property
    def basis(self) -> Hadamard:
        unsigned = np.ones(64 if self.head_dim % 128 else 128, np.float32)
        return Hadamard(unsigned, unsigned)

    def encode(self, values: Floats, skip: int) -> Bytes:
        tokens = values.astype(np.float64)
        tokens[:skip] = tokens[skip : 2 * skip]  # Never read, so stand-ins take their place.
        excess = outlier_scales(tokens)
        if self.side == "keys":
            tile, (by_row, other) = tokens.T, balance((tokens / excess).T)
            other = other * excess.T
        else:
            tile, (by_row, other) = tokens, balance(tokens / excess)
            by_row = by_row * excess
        balanced = tile / by_row / other
        low, high = balanced.min(axis=1, keepdims=True), balanced.max(axis=1, keepdims=True)
        step = np.maximum((high - low) / (2**self.bits - 1), 1e-10)
        codes = np.rint((balanced - low) / step).astype(np.uint8)
        vectors = np.concatenate([(by_row * step).ravel(), (by_row * low).ravel(), other.ravel()])
        halves = to_half(vectors.astype(np.float32))
        return np.concatenate([pack_bits(codes, self.bits), halves.view(np.uint8)])

    def decode(self, page: Bytes) -> Floats:
        rows, columns = self.shape
        packed, halves = np.split(page, [rows * columns * self.bits // 8])
        scale, zero, other = np.split(halves.view(np.float16).astype(np.float32), [rows, 2 * rows])
        codes = unpack_bits(packed, self.bits).reshape(rows, columns)
        tile = (codes * scale[:, None] + zero[:, None]) * other
        return np.ascontiguousarray(tile.T if self.side == "keys" else tile, np.float32)


def outlier_scales(tokens: Doubles) -> Doubles:
    """What brings each huge token down to the others' size, and 1 for those others.

    This is Bee's one addition: balancing alone lets such a token spoil the whole page.
    """
    peaks = np.abs(tokens).max(axis=1, keepdims=True)
    usual = np.sort(peaks, axis=None)[len(peaks) // 2]
    if not usual:
        return np.ones(peaks.shape, peaks.dtype)
    return np.where(peaks > OUTLIER * usual, np.minimum(peaks / usual, MOST_EXCESS), 1)


def balance(tile: Doubles) -> tuple[Doubles, Doubles]:
    """Scales for the rows and the columns, which leave their deviations as even as may be."""
    logs = [np.zeros((1, tile.shape[1])), np.zeros((len(tile), 1))]  # Of columns, and of rows.

    def deviations(axis: int) -> Doubles:
        balanced = tile / np.exp(logs[0] + logs[1])
        return np.asarray(np.clip(balanced.std(axis=axis, ddof=1, keepdims=True), *DEVIATIONS))

    def imbalance() -> float:
        return float(sum(each.max() / each.min() for each in map(deviations, (0, 1))))

    least, best = imbalance(), list(logs)
    for _ in range(ROUNDS):
        for axis in (0, 1):
            logs[axis] = np.clip(logs[axis] + np.log(deviations(axis)), *LOG_SCALES)
        if (now := imbalance()) <= least:
            least, best = now, list(logs)
    return np.exp(best[1]), np.exp(best[0])


def kvarn_format(bits: int, side: Literal["keys", "values"], head_dim: int) -> KvarnFormat:
    if head_dim % 64 or not 0 < head_dim <= LARGEST_HEAD:
        instead = "f16" if head_dim % 32 or head_dim > LARGEST_HEAD else "q4_0"
        raise ConfigError(
            f"The cache type kvarn{bits} needs a head size that is a multiple of 64, up to "
            f"{LARGEST_HEAD}; this model's is {head_dim}. Use {instead} instead."
        )
    return KvarnFormat(bits, side, head_dim)
