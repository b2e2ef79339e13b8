"""llama.cpp's cache types of 32 values a block, rotated and with each page's mean removed.

value[token, channel] = mean[channel] + scale * levels[code] (+ minimum), in the Hadamard basis.

The reference stores, in this order: the float16 mean; each block's float16 scale; each block's
float16 minimum, if the type has one; then the codes, token by token, lowest bit first.
"""

from __future__ import annotations

import attrs
import numpy as np

from ...contracts.arrays import Bytes, Floats
from ...contracts.codec import PAGE_TOKENS, Hadamard
from ...contracts.errors import ConfigError
from ...page_parts import pack_bits, page_mean, seeded_hadamard, to_half, unpack_bits

BLOCK = 32
LARGEST_HEAD = 512
LARGEST_ROTATION = 128

# Ascending. A type whose levels start at 0 stores a minimum with each block.
LEVELS = {
    "q8_0": tuple(range(-128, 128)),
    "q5_1": tuple(range(32)),
    "q5_0": tuple(range(-16, 16)),
    "q4_1": tuple(range(16)),
    "q4_0": tuple(range(-8, 8)),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


@attrs.frozen
class BlockFormat:
    name: str
    head_dim: int

    @property
    def levels(self) -> Floats:
        return np.array(LEVELS[self.name], np.float32)

    @property
    def bits(self) -> int:
        return (len(LEVELS[self.name]) - 1).bit_length()

    @property
    def has_minimum(self) -> bool:
        return LEVELS[self.name][0] == 0

    @property
    def block_bytes(self) -> int:
        return 2 + 2 * self.has_minimum + BLOCK * self.bits // 8

    @property
    def nbytes(self) -> int:
        return 2 * self.head_dim + PAGE_TOKENS * self.head_dim // BLOCK * self.block_bytes

    @property
    def basis(self) -> Hadamard:
        return seeded_hadamard(min(self.head_dim & -self.head_dim, LARGEST_ROTATION))

    def encode(self, values: Floats, skip: int) -> Bytes:
        mean = page_mean(values, skip)
        centred = values.astype(np.float32) - mean
        centred[:skip] = 0
        blocks, levels = centred.reshape(-1, BLOCK), self.levels
        if self.has_minimum:
            minima = to_half(blocks.min(axis=1))
            blocks = blocks - minima[:, None]
            scales = to_half(blocks.max(axis=1) / levels[-1])
            halves = np.concatenate([mean, scales, minima])
        else:
            # The longer side of the levels goes to the value of greatest size, whatever its sign.
            extremes = blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)]
            scales = to_half(extremes / levels[0])
            halves = np.concatenate([mean, scales])
        targets = blocks / np.where(scales == 0, np.inf, scales)[:, None]
        codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, targets).astype(np.uint8)
        return np.concatenate([halves.view(np.uint8), pack_bits(codes, self.bits)])

    def decode(self, page: Bytes) -> Floats:
        halves, packed = np.split(page, [-PAGE_TOKENS * self.head_dim * self.bits // 8])
        mean, factors = np.split(halves.view(np.float16).astype(np.float32), [self.head_dim])
        blocks = self.levels[unpack_bits(packed, self.bits)].reshape(-1, BLOCK)
        blocks *= factors[: len(blocks), None]
        if self.has_minimum:
            blocks += factors[len(blocks) :, None]
        return np.asarray(mean + blocks.reshape(PAGE_TOKENS, self.head_dim), np.float32)


def block_format(name: str, head_dim: int) -> BlockFormat:
    if head_dim % BLOCK or not 0 < head_dim <= LARGEST_HEAD:
        raise ConfigError(
            f"The cache type {name} needs a head size that is a multiple of {BLOCK}, up to "
            f"{LARGEST_HEAD}; this model's is {head_dim}. Use f16 instead."
        )
    return BlockFormat(name, head_dim)
