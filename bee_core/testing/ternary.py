"""The two ternary weight types, which the `gguf` package cannot decode.

A block is 128 weights, each (code - 1) * d for a float16 d.

    PQ2_0    d, then 32 bytes. Weight j is the two bits from 2 * (j % 4) of byte j // 4.
    PTQ1_0   26 bytes, then d. Digit n of byte b is (b * 3^n % 256 * 3) >> 8. Runs of 16, 8 and 2
             bytes hold 5, 5 and 4 digits each, and a run's weights go digit by digit.
"""

import numpy as np

from ..contracts.arrays import Bytes, Floats

SCALE_OFFSETS = {"PQ2_0": 0, "PTQ1_0": 26}
_RUNS = ((0, 16, 5), (16, 24, 5), (24, 26, 4))  # First byte, end, digits.


def decode(type: str, blocks: Bytes) -> Floats:
    """[blocks, bytes] to [blocks, 128]."""
    at = SCALE_OFFSETS[type]
    scales = blocks[:, at : at + 2].copy().view(np.float16)
    if type == "PQ2_0":
        codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6])) & 3
    else:
        digits = (
            (blocks[:, first:end].astype(int) * 3**digit % 256 * 3) >> 8
            for first, end, count in _RUNS
            for digit in range(count)
        )
        codes = np.hstack(list(digits))
    return np.asarray((codes.reshape(len(blocks), -1) - 1) * scales.astype(np.float32), np.float32)
