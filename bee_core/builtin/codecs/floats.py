"""Pages of plain floats, as [tokens, channels] and unrotated.

Keys and values pass through the float16 window before they reach a page, so no type is more exact
than f16. f32 and bf16 are there for command lines written for llama.cpp.
"""

from typing import ClassVar

import attrs
import numpy as np

from ...contracts.arrays import Bytes, Floats
from ...contracts.codec import PAGE_TOKENS


@attrs.frozen
class FloatFormat:
    stored: ClassVar[type[np.generic]]

    head_dim: int
    basis: None = None

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * self.head_dim * np.dtype(self.stored).itemsize

    def encode(self, values: Floats, skip: int) -> Bytes:
        return values.astype(self.stored).ravel().view(np.uint8)

    def decode(self, page: Bytes) -> Floats:
        return page.view(self.stored).reshape(PAGE_TOKENS, self.head_dim).astype(np.float32)


class F32Format(FloatFormat):
    stored = np.float32


class BF16Format(FloatFormat):
    stored = np.uint16  # NumPy has no bfloat16, which is the upper half of a float32.

    def encode(self, values: Floats, skip: int) -> Bytes:
        bits = values.astype(np.float32).ravel().view(np.uint32)
        to_nearest_even = 0x7FFF + (bits >> 16 & 1)
        return ((bits + to_nearest_even) >> 16).astype(np.uint16).view(np.uint8)

    def decode(self, page: Bytes) -> Floats:
        bits = page.view(np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(PAGE_TOKENS, self.head_dim)
