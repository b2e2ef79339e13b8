"""A turbo page, and the NumPy reference that judges its kernels.

value[token, channel] = mean[channel] + scale[token, block] * level, in the Hadamard basis.

The reference stores, in this order: the float16 mean; the float16 scales; for TCQ, one start
byte for each run of 64 values; then the symbols, token by token, lowest bit first.
"""

from __future__ import annotations

import attrs
import numpy as np

from bee_core.contracts.arrays import Bytes, Floats
from bee_core.contracts.codec import PAGE_TOKENS, Hadamard
from bee_core.contracts.errors import ConfigError
from bee_core.page_parts import pack_bits, page_mean, seeded_hadamard, to_half, unpack_bits

from . import trellis
from .codebook import Codebook, block_scales, trained

LARGEST_HEAD = 512


@attrs.frozen(eq=False)
class TurboFormat:
    name: str
    head_dim: int
    codebook: Codebook

    @property
    def block(self) -> int:
        """How many values share a rotation and a scale."""
        return 64 if self.head_dim % 128 else 128

    @property
    def block_bytes(self) -> int:
        starts = self.block // trellis.RUN if self.codebook.has_trellis else 0
        return 2 + starts + self.block * self.codebook.bits // 8

    @property
    def nbytes(self) -> int:
        return 2 * self.head_dim + self._blocks * self.block_bytes

    @property
    def basis(self) -> Hadamard:
        return seeded_hadamard(self.block)

    @property
    def _blocks(self) -> int:
        return PAGE_TOKENS * self.head_dim // self.block

    def encode(self, values: Floats, skip: int) -> Bytes:
        mean = page_mean(values, skip)
        centred = values.astype(np.float32) - mean
        centred[:skip] = 0
        blocks = centred.reshape(-1, self.block)
        symbols, starts = self.codebook.choose(blocks)
        chosen = self.codebook.levels[self.codebook.indices(symbols, starts)]
        halves = np.concatenate([mean, to_half(block_scales(blocks, chosen))])
        return np.concatenate(
            [halves.view(np.uint8), starts, pack_bits(symbols, self.codebook.bits)]
        )

    def decode(self, page: Bytes) -> Floats:
        symbol_bytes = PAGE_TOKENS * self.head_dim * self.codebook.bits // 8
        halves, starts, packed = np.split(page, [2 * (self.head_dim + self._blocks), -symbol_bytes])
        mean, scales = np.split(halves.view(np.float16).astype(np.float32), [self.head_dim])
        symbols = unpack_bits(packed, self.codebook.bits).reshape(-1, self.block)
        blocks = scales[:, None] * self.codebook.levels[self.codebook.indices(symbols, starts)]
        return np.asarray(mean + blocks.reshape(PAGE_TOKENS, self.head_dim), np.float32)


def turbo_format(name: str, head_dim: int) -> TurboFormat:
    if head_dim % 64 or not 0 < head_dim <= LARGEST_HEAD:
        way_out = "f16" if head_dim % 32 or head_dim > LARGEST_HEAD else "q4_0"
        raise ConfigError(
            f"The cache type {name} needs a head size that is a multiple of 64, up to "
            f"{LARGEST_HEAD}; this model's is {head_dim}. Use {way_out} instead."
        )
    return TurboFormat(name, head_dim, trained(name))
