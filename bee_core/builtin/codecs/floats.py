"""The f32 and bf16 cache types, for command lines written for llama.cpp.

Keys and values pass through the float16 window before they reach a page, so neither type can be
more exact than f16. A page is [tokens, channels], unrotated.
"""

import attrs
import numpy as np

from ...contracts.arrays import Bytes, Floats
from ...contracts.codec import PAGE_TOKENS


@attrs.frozen
class F32Format:
    head_dim: int
    basis: None = None

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * self.head_dim * 4

    def encode(self, values: Floats, skip: int) -> Bytes:
        return values.astype(np.float32).ravel().view(np.uint8)

    def decode(self, page: Bytes) -> Floats:
        return page.view(np.float32).reshape(PAGE_TOKENS, self.head_dim).copy()


@attrs.frozen
class BF16Format:
    head_dim: int
    basis: None = None

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * self.head_dim * 2

    def encode(self, values: Floats, skip: int) -> Bytes:
        bits = values.astype(np.float32).ravel().view(np.uint32)
        to_nearest_even = 0x7FFF + (bits >> 16 & 1)
        return ((bits + to_nearest_even) >> 16).astype(np.uint16).view(np.uint8)

    def decode(self, page: Bytes) -> Floats:
        bits = page.view(np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(PAGE_TOKENS, self.head_dim)
