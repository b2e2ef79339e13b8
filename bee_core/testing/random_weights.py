"""Random weights of any ggml type, made from random codes under sane scales."""

from __future__ import annotations

import functools
import math

import gguf
import numpy as np

from ..contracts.arrays import Bytes, Floats
from ..contracts.weights import ArrayStorage, Weight
from ..loading import weight_types
from . import ternary

# Where a block keeps its float16 scale. Every other byte may hold any value.
_SCALE_OFFSETS = {
    **dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"], 0),
    **{"Q2_K": 80, "Q3_K": 108, "Q4_K": 0, "Q5_K": 0, "Q6_K": 208},
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], 0),
    **{"IQ4_NL": 0, "IQ4_XS": 0, "TQ1_0": 52, "TQ2_0": 64},
    **ternary.SCALE_OFFSETS,
}
# A minimum follows these scales. This multiple of the scale centres the values on zero.
_MINIMUMS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
_SIGNED_SCALES = {"Q4_0", "Q5_0", "Q3_K", "Q6_K", "IQ4_NL", "IQ4_XS"}

FLOAT_TYPES = ("F32", "F16", "BF16")
WEIGHT_TYPES = (*FLOAT_TYPES, *_SCALE_OFFSETS, "IQ1_M", "MXFP4", "NVFP4")


def block_size(type: str) -> int:
    """A row's length must be a multiple of this."""
    return weight_types.WEIGHT_TYPES[type].block_values


def decoded(weight: Weight) -> Floats:
    """As `Weight.floats`, for the ternary types too."""
    if weight.type not in ternary.SCALE_OFFSETS:
        return weight.floats()
    blocks = weight.bytes().reshape(-1, weight_types.WEIGHT_TYPES[weight.type].block_bytes)
    return ternary.decode(weight.type, blocks).reshape(weight.shape)


def random_weight(
    type: str,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    *,
    deviation: float | None = None,
    name: str = "random",
) -> Weight:
    """Values of mean about 0. Their default deviation keeps a product as large as its input."""
    if shape[-1] % block_size(type):
        raise ValueError(f"{type} needs rows of a multiple of {block_size(type)}, not {shape[-1]}")
    deviation = shape[-1] ** -0.5 if deviation is None else deviation
    if type in FLOAT_TYPES:
        values = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        data = gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8)
    else:
        count = math.prod(shape) // block_size(type)
        data = _blocks(type, count, deviation / _unit_deviation(type), rng)
    return Weight(name, type, tuple(shape), data.nbytes, ArrayStorage(data.reshape(-1)))


@functools.cache
def _unit_deviation(type: str) -> float:
    blocks = _blocks(type, 64, 1.0, np.random.default_rng(0))
    sample = Weight(type, type, (64, block_size(type)), blocks.nbytes, ArrayStorage(blocks.ravel()))
    return float(decoded(sample).std())


def _blocks(type: str, count: int, scale: float, rng: np.random.Generator) -> Bytes:
    def halves(values: np.ndarray) -> Bytes:
        return values.astype(np.float16).view(np.uint8)

    nbytes = weight_types.WEIGHT_TYPES[type].block_bytes
    blocks = rng.integers(0, 256, (count, nbytes), np.uint8)
    scales = scale * rng.uniform(0.5, 1.5, (count, 4 if type == "NVFP4" else 1))
    if type == "MXFP4":  # A power of two.
        blocks[:, :1] = np.round(127 + np.log2(scales))
    elif type == "NVFP4":  # Four floats with 4 bits of exponent and 3 of mantissa.
        codes = np.where(scales < 2**-6, scales * 2**9, 8 * (7 + np.log2(scales)))
        blocks[:, :4] = np.clip(np.round(codes), 1, 126)
    elif type == "IQ1_M":  # The scale's nibbles top the block's last four 16-bit words.
        nibbles = (halves(scales).view(np.uint16) >> np.array([0, 4, 8, 12])) & 15
        blocks[:, -7::2] = (blocks[:, -7::2] & 15) | (nibbles << 4)
    else:
        if type == "Q8_0":
            blocks[blocks == 128] = 0  # No quantiser writes -128.
        elif type == "PQ2_0":
            blocks &= ~(blocks >> 1 & 0x55)  # Nor the code 3.
        # As in real files, a sub-block's minimum is near its scale, or it would be off centre.
        elif type in ("Q4_K", "Q5_K"):
            blocks[:, 8:12] = blocks[:, 4:8] ^ (blocks[:, 8:12] & 7)
        elif type == "Q2_K":
            blocks[:, :16] = (blocks[:, :16] << 4) ^ (blocks[:, :16] & 0x3F)
        if type in _SIGNED_SCALES:
            scales *= rng.choice([-1, 1], scales.shape)
        at = _SCALE_OFFSETS[type]
        blocks[:, at : at + 2] = halves(scales)
        if type in _MINIMUMS:
            blocks[:, at + 2 : at + 4] = halves(scales * _MINIMUMS[type])
    return blocks
