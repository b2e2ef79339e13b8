"""Parts for a codec's NumPy reference: a rotation, a page mean, and bit packing."""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

from .contracts.arrays import Bytes, Floats
from .contracts.codec import Hadamard

HALF_MAX = 65504.0
# A token with more than this many times the median's sum of squares stays out of a page's mean.
OUTLIER_ENERGY = 16


@functools.cache
def seeded_hadamard(size: int) -> Hadamard:
    """A rotation that spreads any one channel evenly over `size`, which is a power of two."""
    noise = hashlib.shake_128(b"bee").digest(2 * size)  # The same in every release of NumPy.
    signs = np.where(np.frombuffer(noise, np.uint8) & 1, -1, 1).astype(np.float32)
    return Hadamard(signs[:size], signs[size:])


def page_mean(values: Floats, skip: int) -> NDArray[np.float16]:
    """The mean of a page's tokens, without the first `skip` and without huge ones.

    One huge token would shift the mean, and with it every other token's error.
    """
    tokens = values[skip:].astype(np.float32)
    if not len(tokens):
        return np.zeros(values.shape[1], np.float16)
    energies = np.square(tokens).sum(axis=1)
    median = np.sort(energies)[(len(energies) - 1) // 2]
    return to_half(tokens[energies <= OUTLIER_ENERGY * median].mean(axis=0))


def to_half(values: Floats) -> NDArray[np.float16]:
    """Round to float16, clamping what would overflow."""
    return np.asarray(np.clip(values, -HALF_MAX, HALF_MAX), np.float16)


def pack_bits(codes: Bytes, bits: int) -> Bytes:
    """The low `bits` bits of each code, end to end and lowest first."""
    spread = np.unpackbits(codes.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(spread, bitorder="little")


def unpack_bits(packed: Bytes, bits: int) -> Bytes:
    spread = np.unpackbits(packed, bitorder="little").reshape(-1, bits)
    return np.packbits(spread, axis=1, bitorder="little").ravel()
