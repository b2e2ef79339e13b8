"""Check a codec's fused CPU kernels on single pages, natively or under emulation.

`conformance` judges kernels through whole models. This looks closer: at every decoded value,
score and sum.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..builtin.cpu import codec_abi
from ..contracts.arrays import Floats
from ..contracts.codec import PAGE_TOKENS, SINK_TOKENS, PageFormat
from ..page_parts import page_mean
from .conformance.tolerances import expect
from .emulation import Executable
from .reference_ops import HALF_MAX, to_half

DRIVER = Path(__file__).with_suffix(".c")  # Its header comment says how to build it.
_GUARD = 64  # Bytes after a page, which an encoder must leave alone.

# Takes values, skip, queries and weights. Returns what the driver prints.
Run = Callable[[Floats, int, Floats, Floats], Floats]


def emulated(driver: Executable, context: bytes) -> Run:
    def run(values: Floats, skip: int, queries: Floats, weights: Floats) -> Floats:
        sizes = np.array([values.shape[1], skip, len(queries), len(context)], np.int32)
        arrays = (values.astype(np.float16), queries, weights)
        given = b"".join([sizes.tobytes(), context, *(array.tobytes() for array in arrays)])
        return np.frombuffer(driver.run(given=given), np.float32)

    return run


def native(kernels: codec_abi.PageKernels, page_format: PageFormat) -> Run:
    """The kernels must be those of an instruction set that this machine has."""
    dim = page_format.head_dim
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def call(capsule: object, signature: bytes, *arguments: Any) -> None:
        context = np.frombuffer(kernels.context or b"\0", np.uint8)  # type: ignore[call-overload]
        passed = [
            ctypes.c_int(each) if isinstance(each, int) else ctypes.c_void_p(each.ctypes.data)
            for each in (context, dim, *arguments)
        ]
        ctypes.CFUNCTYPE(None, *map(type, passed))(address_of(capsule, signature))(*passed)

    def run(values: Floats, skip: int, queries: Floats, weights: Floats) -> Floats:
        pages = np.full((2, page_format.nbytes + _GUARD), 0xA5, np.uint8)
        decoded = np.zeros((2, PAGE_TOKENS, dim), np.float32)
        encoders = (kernels.encode, kernels.encode_values or kernels.encode)
        decoders = (kernels.decode, kernels.decode_values or kernels.decode)
        for side, page in enumerate(pages):
            call(encoders[side], codec_abi.ENCODE, values.astype(np.float16), skip, page)
            call(decoders[side], codec_abi.DECODE, page, decoded[side])
        expect((pages[:, -_GUARD:] == 0xA5).all(), "encode writes beyond its page")
        prepared: np.ndarray = queries
        if kernels.prepare:
            prepared = np.zeros((len(queries), kernels.query_bytes), np.uint8)
            for query, place in zip(queries, prepared, strict=True):
                call(kernels.prepare, codec_abi.PREPARE, query, place)
        results = [decoded]
        for step in (len(queries), 1):
            scores, sums = np.full_like(weights, np.nan), np.zeros_like(queries)
            for at in range(0, len(queries), step):
                for capsule, signature, page, given, result in (
                    (kernels.score, codec_abi.SCORE, pages[0], prepared, scores),
                    (kernels.accumulate, codec_abi.ACCUMULATE, pages[1], weights, sums),
                ):
                    call(capsule, signature, page, page, given[at:], step, result[at:])
            results += [scores, sums]
        return np.concatenate([result.ravel() for result in results])

    return run


def check_kernels(run: Run, page_format: PageFormat, rounding: float) -> None:
    """For a format that removes the page's mean, on an ordinary page and on hostile ones.

    `rounding` is the step to which queries are rounded, as a share of their largest value. Weights
    times a token's scale may be rounded to half of that.
    """
    random = np.random.default_rng(page_format.head_dim)
    noise = random.standard_normal((PAGE_TOKENS + 1, page_format.head_dim), np.float32)
    usual = noise[1:] + 5 * noise[0]
    hostile = usual.copy()
    hostile[:SINK_TOKENS], hostile[9], hostile[77] = 3000, 0, np.sign(noise[5]) * HALF_MAX
    extreme = np.where(noise[1:] > -1.5, HALF_MAX, -HALF_MAX).astype(np.float32)
    for page, skip in ((usual, 0), (hostile, SINK_TOKENS), (extreme, 0), (usual * 0, 0)):
        _check_page(run, page_format, to_half(page), skip, rounding)
    _check_page(run, page_format, to_half(usual / 512), 0, rounding)


def _check_page(
    run: Run, page_format: PageFormat, values: Floats, skip: int, rounding: float
) -> None:
    random, dim = np.random.default_rng(0), page_format.head_dim
    rows = np.array([1, 1, 1, 1e-20, 0], np.float32)[:, None]
    queries = random.standard_normal((len(rows), dim), np.float32) * rows
    weights = random.random((len(rows), PAGE_TOKENS), np.float32) ** 8 * rows
    weights[:, :skip] = weights[0, 77] = 0
    output = run(values, skip, queries, weights).astype(np.float64)
    expect(np.isfinite(output).all(), "a kernel's result is not finite")
    decoded, products = np.split(output, [2 * values.size])
    together, alone = products.reshape(2, -1)
    expect(np.array_equal(together, alone), "a query's result depends on the others in its call")

    keys, seen = decoded.reshape(2, PAGE_TOKENS, dim)
    reference = page_format.decode(page_format.encode(values, skip)).astype(np.float64)
    scale_rounding = np.square(2.0**-11 * values)  # It decides the error of a lucky token.
    allowed = np.square(reference - values).sum(axis=1)[skip:]
    limits = 1.5 * allowed + scale_rounding.sum(axis=1)[skip:]
    for side in (keys, seen):
        errors = np.square(side - values).sum(axis=1)[skip:]
        expect((errors <= limits).all(), "a token's error is far above the reference's")
        expect(np.median(errors) <= 1.02 * np.median(allowed), "encode is worse than the reference")

    scores, sums = np.split(together, [weights.size])
    mean = page_mean(values, skip).astype(np.float64)
    sizes = np.sqrt(np.square(keys - mean).mean(axis=1))
    # Each term is off by up to half a step, independently: allow five deviations of their sum.
    steps = 5 * rounding / np.sqrt(12)
    score_bound = steps * np.abs(queries).max(axis=1, keepdims=True) * sizes * np.sqrt(dim)
    sum_bound = steps / 2 * (weights * sizes).max(axis=1, keepdims=True) * np.sqrt(PAGE_TOKENS)
    for name, found, factors, matrix, bound in (
        ("score", scores, queries.astype(np.float64), keys.T, score_bound),
        ("accumulate", sums, weights.astype(np.float64), seen, sum_bound),
    ):
        error = np.abs(found.reshape(len(factors), -1) - factors @ matrix)
        of_floats = 1e-5 * np.abs(factors) @ (np.abs(matrix) + np.abs(mean).mean())
        agrees = (error <= bound + of_floats).all()
        expect(agrees, f"{name} disagrees with the values that its page decodes to")
