"""Rot4: 4-bit cache rows, rotated so that one outlier cannot claim a row's scale."""

import attrs
import numpy as np

import bee_core
from bee_core.builtin.cpu.codec_abi import PageKernels
from bee_core.contracts.arrays import Bytes, Floats
from bee_core.contracts.codec import PAGE_TOKENS, Codec, CodecKernels, Hadamard, PageFormat
from bee_core.page_parts import pack_bits, seeded_hadamard, unpack_bits

BEE_CONTRACT = 1


@attrs.frozen
class Rot4:
    """A float32 step for each token, then two codes to a byte. A value is step * (code - 7.5)."""

    head_dim: int

    def __attrs_post_init__(self) -> None:
        if self.head_dim % 32:
            raise bee_core.ConfigError(
                f"rot4 needs a head size divisible by 32; this model's is {self.head_dim}. Use f16."
            )

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * (4 + self.head_dim // 2)

    @property
    def basis(self) -> Hadamard:
        return seeded_hadamard(32)  # Declared, so neither the reference nor a kernel rotates.

    def encode(self, values: Floats, skip: int) -> Bytes:
        steps = np.abs(values).max(axis=1, keepdims=True) / 7.5
        codes = (values / np.maximum(steps, 1e-30) + 8).astype(np.uint8)
        return np.concatenate([steps.ravel().view(np.uint8), pack_bits(codes, 4)])

    def decode(self, page: Bytes) -> Floats:
        steps = page[: 4 * PAGE_TOKENS].view(np.float32)
        codes = unpack_bits(page[4 * PAGE_TOKENS :], 4).reshape(PAGE_TOKENS, -1)
        return steps[:, None] * (codes.astype(np.float32) - 7.5)


def load_cpu_kernels(page_format: PageFormat) -> dict[str, PageKernels]:
    from ._cpu import __pyx_capi__ as capsules  # One for each `cdef api` function.

    return {"portable": PageKernels(encode=capsules["encode"], decode=capsules["decode"])}


@bee_core.hookimpl
def bee_kv_codecs() -> list[Codec]:
    return [Codec("rot4", "an example: rotated, 4 bits a value", Rot4, balance_keys=True)]


@bee_core.hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    return [CodecKernels("rot4", "cpu", load_cpu_kernels)]
