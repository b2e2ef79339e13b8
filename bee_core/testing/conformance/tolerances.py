"""How far a backend may stray. An error is a row's RMS difference over that row's RMS.

Each tolerance is about three times the error of the cheapest arithmetic that we accept, and well
below that of one wrong element, key or position.
"""

from __future__ import annotations

import numpy as np

from ...contracts.arrays import Floats

# Operands rounded to float16 are each off by 2e-4. Softmax multiplies that by the scores' size,
# and a bfloat16 activation is off by 1.7e-3.
HALF = 0.005
# Activations rounded to int8 under one scale for 256 values: a step is 3 deviations / 127, which
# gives 0.007.
INT8 = 0.02
# Two such products in turn, the second on heavy-tailed values whose peak is 7 deviations: 0.02.
INT8_TWICE = 0.06
# A codec's fused kernel may round queries and softmax weights to 7 bits: 0.014.
INT7 = 0.03
# The errors of float16 operands, gathered over the layers of a tiny model.
MODEL = 0.02


def expect(condition: object, fault: str) -> None:
    """An assertion that `python -O` leaves in place."""
    if not condition:
        raise AssertionError(fault)


def rms(values: Floats, axis: int | None = -1) -> Floats:
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=axis)), np.float32)


def row_errors(got: Floats, wanted: Floats, what: str) -> Floats:
    expect(got.shape == wanted.shape, f"{what}: shape {got.shape}, not {wanted.shape}")
    expect_finite(got, what)
    return np.asarray(rms(got - wanted) / np.maximum(rms(wanted), 1e-12), np.float32)


def expect_finite(got: Floats, what: str) -> None:
    rows = np.flatnonzero(~np.isfinite(got).all(axis=-1))
    expect(not len(rows), f"{what}: infinity or NaN in {len(rows)} rows, first in {rows[:1]}")


def expect_close(got: Floats, wanted: Floats, tolerance: float, what: str = "result") -> None:
    errors = row_errors(got, wanted, what)
    if len(wrong := np.flatnonzero(errors > tolerance)):
        raise AssertionError(
            f"{what}: {len(wrong)} of {errors.size} rows are off by more than {tolerance}, first "
            f"row {wrong[0]}, worst row {errors.argmax()} by {errors.max():.3g}"
        )


def expect_identical(got: Floats, wanted: Floats, what: str) -> None:
    errors = row_errors(got, wanted, what)
    if len(wrong := np.flatnonzero((got != wanted).any(axis=-1))):
        raise AssertionError(
            f"{what}: {len(wrong)} of {len(got)} rows are not bit-identical, first row "
            f"{wrong[0]}, worst by {errors.max():.3g}"
        )
