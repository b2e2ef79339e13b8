"""The f16 cache type: a page holds exactly what the window held."""

import attrs
import numpy as np

from ...contracts.arrays import Bytes, Floats
from ...contracts.codec import PAGE_TOKENS, Codec, CodecKernels
from ..cpu.codec_abi import WindowCopy


@attrs.frozen
class F16Format:
    head_dim: int
    basis: None = None

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * self.head_dim * 2

    def encode(self, values: Floats, skip: int) -> Bytes:
        return values.astype(np.float16).ravel().view(np.uint8)

    def decode(self, page: Bytes) -> Floats:
        return page.view(np.float16).reshape(PAGE_TOKENS, self.head_dim).astype(np.float32)


F16 = Codec("f16", "16 bits a value; exact", F16Format)
F16_KERNELS = CodecKernels("f16", "cpu", lambda page_format: WindowCopy())
