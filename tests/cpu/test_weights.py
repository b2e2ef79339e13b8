"""The CPU's weight kernels against gguf's dequantisation, on every instruction set.

Those that this machine has run in the extension. The slow tests run all the others, and the native
ones again between guard pages, through weights_driver.c.
"""

import functools
from pathlib import Path

import gguf
import numpy as np
import pytest

import bee_core.builtin.cpu
from bee_core.builtin.cpu import _weights
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.weight_types import WEIGHT_TYPES
from bee_core.testing import random_weights, ternary
from bee_core.testing.emulation import EMULATORS

NATIVE = Path(bee_core.builtin.cpu.__file__).parent / "native"
TYPES = sorted(_weights.WEIGHT_TYPES)
FLOAT_TYPES = {"F32", "F16", "BF16", "F8_E4M3"}
# On AVX2, the inputs of these types are fitted to 16-bit sums.
FULL_BYTE_TYPES = {"Q8_0", "IQ4_NL", "IQ4_XS"}
# The emulator whose driver holds each instruction set's kernels.
DRIVEN = {"avx512": "avx512", "avx2": "avx512", "neon": "neon", "portable": "neon"}


def run_natively(isa, kind, stored, inputs, cases, in_place):
    matrix = _weights.Matrix(kind, stored, isa, in_place)
    return matrix.floats(), [matrix.multiply(inputs[:count], tiles) for count, tiles in cases]


def run_driver(driver, isa, kind, stored, inputs, cases, in_place):
    rows, columns = len(stored), inputs.shape[1]
    codebook = _weights.codebook(kind)
    sizes = (int(in_place), rows, columns, len(codebook), len(inputs), *np.ravel(cases))
    given = codebook + stored.tobytes() + inputs.tobytes()
    values = np.frombuffer(driver.run(kind, isa, *sizes, given=given), np.float32)
    weights, products = values[: rows * columns], values[rows * columns :].reshape(-1, rows)
    ends = np.cumsum([count for count, _ in cases])
    return weights.reshape(rows, columns), np.split(products, ends[:-1])


@pytest.fixture(scope="module")
def build_driver(tmp_path_factory):
    @functools.cache
    def build(name):
        if reason := EMULATORS[name].missing():
            pytest.skip(reason)
        sources = [Path(__file__).with_name("weights_driver.c"), *(NATIVE / "weights").glob("*.c")]
        return EMULATORS[name].build(sources, tmp_path_factory.mktemp(name), include=[NATIVE])

    return build


@pytest.fixture(
    params=[
        *_weights.available_isas(),
        *(pytest.param(f"driver-{isa}", marks=pytest.mark.slow) for isa in DRIVEN),
    ]
)
def run(request, build_driver):
    """Gives a matrix's weights, and its products for each (count of inputs, tiles in a call)."""
    how, _, isa = request.param.rpartition("-")
    runner = functools.partial(run_driver, build_driver(DRIVEN[isa])) if how else run_natively

    def run(kind, stored, inputs, cases=None, in_place=False):
        inputs = np.ascontiguousarray(inputs, np.float32)
        return runner(isa, kind, stored, inputs, cases or [(len(inputs), 0)], in_place)

    run.isa = isa
    return run


def random_matrix(kind, rows, columns, rng):
    if kind in random_weights.WEIGHT_TYPES:
        return random_weights.random_weight(kind, (rows, columns), rng).bytes()
    described = WEIGHT_TYPES[kind]
    shape = (rows * columns // described.block_values, described.block_bytes)
    blocks = rng.integers(0, 256, shape, np.uint8)
    if kind == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN.
    else:
        blocks[:, :2] = rng.uniform(0.01, 0.1, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def dequantise(kind, stored):
    """By gguf, or by the definition for the types that are too new for it."""
    if kind in ternary.SCALE_OFFSETS:
        blocks = stored.reshape(-1, WEIGHT_TYPES[kind].block_bytes)
        return ternary.decode(kind, blocks).reshape(len(stored), -1)
    if kind in random_weights.WEIGHT_TYPES:
        return gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
    if kind == "F8_E4M3":
        exponent, fraction = (stored >> 3 & 15).astype(int), (stored & 7) / 8
        size = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
        return np.where(stored >> 7, -size, size)
    blocks = stored.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(int)
    levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].copy().view(np.float16) * levels).reshape(len(stored), -1)


def rounded_inputs(kind, inputs):
    """Inputs rounded to 8 bits in blocks no larger than llama.cpp's."""
    if kind in FLOAT_TYPES:
        return inputs.astype(np.float64)
    block = 16 if kind == "NVFP4" else 256 if WEIGHT_TYPES[kind].block_values == 256 else 32
    if kind in ternary.SCALE_OFFSETS:  # llama.cpp lacks these, whose inputs share their blocks.
        block = 128
    blocks = inputs.reshape(-1, block)
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / peaks)).astype(np.float64)
    return (codes * peaks / 127).reshape(inputs.shape)


def fitted_inputs(kind, inputs):
    """Inputs rounded with a whole multiplier for every two pairs, as fitted.h defines it."""
    block, most = (256, np.float32(32)) if kind == "IQ4_XS" else (32, np.float32(4096))
    values = inputs.reshape(-1, block // 8, 2, 2, 2)  # Block, run, step, sum, place in the pair.
    pairs = np.abs(values).sum(axis=4, keepdims=True).max(axis=2, keepdims=True)
    peaks = pairs.max(axis=(1, 3), keepdims=True)
    multipliers, scales = np.maximum(np.ceil(pairs / peaks * most), 1), peaks / (most * 126)
    codes = np.rint(values * (1 / (multipliers * scales))).astype(np.float64)
    return (codes * multipliers * scales).reshape(inputs.shape)


def assert_product(isa, kind, product, weights, inputs):
    fitted = isa == "avx2" and kind in FULL_BYTE_TYPES
    rounded = (fitted_inputs if fitted else rounded_inputs)(kind, inputs)
    bound = 2e-6 * (np.abs(rounded) @ np.abs(weights).T)
    assert (np.abs(product - rounded @ weights.T) <= bound).all()


def awkward_columns(kind):
    """Past a chunk of 1,024 columns, and no multiple of anything that the type does not ask for."""
    block = WEIGHT_TYPES[kind].block_values
    return 1024 + (37 if block == 1 else block)


@pytest.mark.parametrize("kind", TYPES)
def test_weights_and_products_match_the_reference(run, kind):
    rng = np.random.default_rng(0)
    block = WEIGHT_TYPES[kind].block_values
    for rows, columns in [
        (1, 3 * block),
        (48, -(-576 // block) * block),
        (67, awkward_columns(kind)),
    ]:
        stored = random_matrix(kind, rows, columns, rng)
        inputs = rng.standard_normal((5, columns), np.float32)
        expected = dequantise(kind, stored)
        for in_place in (False, True):
            weights, [product] = run(kind, stored, inputs, in_place=in_place)
            np.testing.assert_array_equal(weights, expected)
            assert_product(run.isa, kind, product, expected, inputs)


@pytest.mark.parametrize("kind", sorted(set(TYPES) - {"F32", "F16", *ternary.SCALE_OFFSETS}))
def test_weights_match_libggml(run, shared, kind):
    file = "quant-blocks" if kind in random_weights.WEIGHT_TYPES else "quant-blocks-new"
    stored = open_gguf(shared / f"fixtures/{file}.gguf").weights[kind].bytes()
    expected = np.load(shared / "fixtures/quant-blocks.npz")[kind]
    inputs = np.random.default_rng(1).standard_normal((1, 512), np.float32)
    weights, [product] = run(kind, stored, inputs)
    np.testing.assert_array_equal(weights, expected)
    assert_product(run.isa, kind, product, expected, inputs)


@pytest.mark.parametrize("kind", TYPES)
def test_a_row_is_the_same_in_any_batch_split_or_form(run, kind):
    rng = np.random.default_rng(2)
    stored = random_matrix(kind, 165, awkward_columns(kind), rng)
    inputs = rng.standard_normal((101, awkward_columns(kind)), np.float32)
    cases = [(count, 0) for count in (*range(1, 11), 13, 17)] + [(1, 1), (1, 5), (2, 3), (9, 2)]
    _, [backwards] = run(kind, stored, inputs[::-1])
    for in_place in (False, True):
        for product in run(kind, stored, inputs, cases, in_place)[1]:
            np.testing.assert_array_equal(product, backwards[::-1][: len(product)])


@pytest.mark.parametrize("kind", sorted(set(random_weights.WEIGHT_TYPES) - FLOAT_TYPES))
def test_the_largest_codes_and_inputs_do_not_overflow(run, kind):
    ordinary = random_matrix(kind, 1, 256, np.random.default_rng(3))[0]
    # Each row repeats one byte, in its codes and its factors alike.
    rows = [with_scales_of(ordinary, np.full_like(ordinary, fill), kind) for fill in range(256)]
    stored = np.array(rows)
    weights = dequantise(kind, stored)
    # Wrapping around is an error as large as the greatest product.
    bound = 1e-3 * np.abs(weights).sum(axis=1).max()
    patterns = [1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, 0, 0, 1]
    inputs = np.tile(np.float32(patterns), 64)
    for product in run(kind, stored, inputs, [(1, 0), (4, 0)])[1]:
        assert np.abs(product - inputs[: len(product)] @ weights.T).max() < bound


def with_scales_of(ordinary, extreme, kind):
    """`extreme`, but with the bytes of `ordinary` wherever a float scale may lie."""
    size = WEIGHT_TYPES[kind].block_bytes
    places = {"Q2_K": (80, 84), "IQ1_M": (48, 56), "MXFP4": (0, 1)}
    places |= dict.fromkeys(["Q3_K", "Q6_K", "TQ1_0", "TQ2_0", "PTQ1_0"], (size - 2, size))
    places |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K", "NVFP4"], (0, 4))
    scales = slice(*places.get(kind, (0, 2)))
    blocks = extreme.reshape(-1, size).copy()
    blocks[:, scales] = ordinary.reshape(-1, size)[:, scales]
    return blocks.ravel()


@pytest.mark.parametrize("power", [1, 5], ids=["even", "spiky"])
@pytest.mark.parametrize("kind", sorted(FULL_BYTE_TYPES))
def test_fitted_inputs_lose_no_more_than_plain_rounding(run, kind, power):
    rng = np.random.default_rng(4)
    inputs = rng.standard_normal((32, 2048), np.float32) ** power
    stored = random_matrix(kind, 128, 2048, rng)
    weights, [product] = run(kind, stored, inputs)
    exact = inputs.astype(np.float64) @ weights.T
    plain = np.square(rounded_inputs(kind, inputs) @ weights.T - exact).mean()
    assert np.square(product - exact).mean() < 1.001 * plain


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K", "F16"])
def test_odd_inputs_stay_in_their_own_row(run, kind):
    rng = np.random.default_rng(5)
    stored = random_matrix(kind, 20, 512, rng)
    inputs = rng.standard_normal((5, 512), np.float32)
    inputs[0], inputs[1] = 0, 1e-42
    inputs[2, 300], inputs[3, 7] = np.nan, np.inf
    weights, [product] = run(kind, stored, inputs)
    assert (product[0] == 0).all() and (np.abs(product[1]) < 1e-38).all()
    assert not np.isfinite(product[2:4]).any()
    assert_product(run.isa, kind, product[4:], weights, inputs[4:])


def test_every_half_converts_exactly(run):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 1024)
    weights, _ = run("F16", halves.view(np.uint8), np.zeros((1, 1024)))
    np.testing.assert_array_equal(weights, halves.astype(np.float32))


@pytest.mark.parametrize("kind", TYPES)
def test_packing_takes_no_more_room_than_the_file(kind):
    assert _weights.packed_bytes(kind, 4096, 1024) == WEIGHT_TYPES[kind].nbytes((4096, 1024))


def test_unknown_types_and_instruction_sets_are_named():
    with pytest.raises(ValueError, match="I64"):
        _weights.kernels("I64", "portable")
    with pytest.raises(ValueError, match=r"mmx.*portable"):
        _weights.kernels("Q8_0", "mmx")
