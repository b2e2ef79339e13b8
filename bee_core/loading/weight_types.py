"""ggml's tensor types.

The `gguf` package has this table too, but is slow to import and lacks the newest types. A test
holds the two equal.
"""

import math
from typing import NamedTuple


class WeightType(NamedTuple):
    name: str
    code: int  # Its number in a GGUF header.
    block_values: int
    block_bytes: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes


WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        WeightType("F32", 0, 1, 4),
        WeightType("F16", 1, 1, 2),
        WeightType("Q4_0", 2, 32, 18),
        WeightType("Q4_1", 3, 32, 20),
        WeightType("Q5_0", 6, 32, 22),
        WeightType("Q5_1", 7, 32, 24),
        WeightType("Q8_0", 8, 32, 34),
        WeightType("Q2_K", 10, 256, 84),
        WeightType("Q3_K", 11, 256, 110),
        WeightType("Q4_K", 12, 256, 144),
        WeightType("Q5_K", 13, 256, 176),
        WeightType("Q6_K", 14, 256, 210),
        WeightType("IQ2_XXS", 16, 256, 66),
        WeightType("IQ2_XS", 17, 256, 74),
        WeightType("IQ3_XXS", 18, 256, 98),
        WeightType("IQ1_S", 19, 256, 50),
        WeightType("IQ4_NL", 20, 32, 18),
        WeightType("IQ3_S", 21, 256, 110),
        WeightType("IQ2_S", 22, 256, 82),
        WeightType("IQ4_XS", 23, 256, 136),
        WeightType("I8", 24, 1, 1),
        WeightType("I16", 25, 1, 2),
        WeightType("I32", 26, 1, 4),
        WeightType("I64", 27, 1, 8),
        WeightType("F64", 28, 1, 8),
        WeightType("IQ1_M", 29, 256, 56),
        WeightType("BF16", 30, 1, 2),
        WeightType("TQ1_0", 34, 256, 54),
        WeightType("TQ2_0", 35, 256, 66),
        WeightType("MXFP4", 39, 32, 17),
        WeightType("NVFP4", 40, 64, 36),
        WeightType("Q1_0", 41, 128, 18),
        WeightType("Q2_0", 42, 64, 18),
        WeightType("F8_E4M3", 43, 1, 1),
        WeightType("PQ2_0", 142, 128, 34),  # These two are PrismML's.
        WeightType("PTQ1_0", 143, 128, 28),
    )
}

# What `bee convert` writes. The K and IQ types need llama.cpp's quantiser.
CONVERSION_TYPES = ("Q8_0", "F16", "BF16", "F32", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
