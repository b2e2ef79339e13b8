"""The reference against the published algorithm and sizes, and the kernels against it."""

import math
import statistics
from pathlib import Path

import bee_kvquant_kvarn
import numpy as np
import pytest
from bee_kvquant_kvarn import BITS, cpu
from bee_kvquant_kvarn.format import balance, kvarn_format

from bee_core.builtin.cpu._weights import available_isas
from bee_core.testing import page_kernels
from bee_core.testing.conformance import as_test, codec_checks, select
from bee_core.testing.emulation import EMULATORS

NATIVE = Path(bee_kvquant_kvarn.__file__).parent / "native"

# Every width takes the same way through a backend, so one of each plane count stands for all.
test_conformance = as_test(
    [
        *codec_checks("kvarn3", backends=["cpu"], threads=1),
        *select(codec_checks("kvarn8", backends=["cpu"], threads=1), "reference/", "128"),
    ]
)


def test_records_have_the_published_sizes():
    for side in ("keys", "values"):
        sizes = [kvarn_format(bits, side, 128).nbytes for bits in BITS]
        assert sizes == [4864, 6912, 8960, 11008, 13056, 17152]
        assert kvarn_format(4, side, 256).nbytes <= 2 * 8960


def test_balancing_follows_the_paper_step_by_step():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6, 9)) * rng.uniform(0.2, 30, (6, 1)) * rng.uniform(0.2, 30, 9)
    a, b = [0.0] * 6, [0.0] * 9

    def deviations():
        y = [[x[r, c] / math.exp(a[r] + b[c]) for c in range(9)] for r in range(6)]
        both = y, zip(*y, strict=True)
        return [[min(max(statistics.stdev(line), 1e-3), 1e3) for line in each] for each in both]

    def moved(logs, found):
        return [min(max(old + math.log(d), -0.3), 10) for old, d in zip(logs, found, strict=True)]

    rounds = []
    for _ in range(17):
        rounds.append((sum(max(each) / min(each) for each in deviations()), a, b))
        b = moved(b, deviations()[1])
        a = moved(a, deviations()[0])
    _, a, b = min(reversed(rounds), key=lambda each: each[0])
    by_row, by_column = balance(x)
    np.testing.assert_allclose(by_row * by_column, np.exp(np.add.outer(a, b)), rtol=1e-6)


def check(run, bits, head_dim):
    rng = np.random.default_rng(head_dim)
    page = rng.standard_normal((128, head_dim)) * rng.uniform(1, 4, (128, 1))
    page = page * rng.uniform(1, 4, head_dim) + 5 * rng.standard_normal(head_dim)
    hostile = page.copy()
    hostile[:4], hostile[9], hostile[77] = 3000, 0, np.sign(page[5]) * 65504
    sizes = np.array([1] * 17 + [1e-20, 0], np.float32)[:, None]
    queries = rng.standard_normal((19, head_dim), np.float32) * sizes
    weights = rng.random((19, 128), np.float32) ** 8 * sizes
    weights[:, :4] = weights[:, 77] = 0
    for values, skip in ((page, 0), (hostile, 4), (page / 4096, 0), (page * 0, 0)):
        values = values.astype(np.float16).astype(np.float32)
        output = run(values, skip, queries, weights).astype(np.float64)
        assert np.isfinite(output).all()
        decoded, products = np.split(output, [2 * values.size])
        together, alone = products.reshape(2, -1)
        assert np.array_equal(together, alone)
        keys, seen = decoded.reshape(2, 128, head_dim)
        usual = np.setdiff1d(range(skip, 128), [77])
        for side, found in (("keys", keys), ("values", seen)):
            page_format = kvarn_format(bits, side, head_dim)
            wanted = page_format.decode(page_format.encode(values, skip))
            ours, theirs = (np.square(each - values)[usual].mean() for each in (found, wanted))
            assert ours <= 1.03 * theirs + 1e-16
        scores, sums = np.split(together, [weights.size])
        for found, factors, matrix in (
            (scores.reshape(19, -1)[:, usual], queries, keys[usual].T),
            (sums.reshape(19, -1), weights, seen),
        ):
            exact = factors.astype(np.float64) @ matrix
            errors = np.linalg.norm(found - exact, axis=1)
            # The size of a product without cancellation, which a lucky query could make 0.
            size = np.sqrt(np.square(factors, dtype=np.float64) @ np.square(matrix).sum(axis=1))
            assert (errors <= (0.02 if bits < 6 else 0.002) * size).all()


@pytest.mark.parametrize("head_dim", [64, 128, 192, 512])
@pytest.mark.parametrize("bits", BITS)
def test_kernels_of_this_machine(bits, head_dim):
    formats = [kvarn_format(bits, side, head_dim) for side in ("keys", "values")]
    larger = max(formats, key=lambda each: each.nbytes)
    for isa in available_isas()[: None if head_dim == 64 else 1]:
        check(page_kernels.native(cpu.load(larger)[isa], larger), bits, head_dim)


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_emulated_kernels(isa, tmp_path):
    if reason := EMULATORS[isa].missing():
        pytest.skip(reason)
    flags = ["-O1", "-include", "kvarn.h", f"-DTABLE=kvarn_{isa}"]
    sources = [page_kernels.DRIVER, NATIVE / f"{isa}.c"]
    driver = EMULATORS[isa].build(sources, tmp_path, include=[NATIVE], flags=flags)
    for bits in BITS:
        check(page_kernels.emulated(driver, np.int32(bits).tobytes()), bits, 128)
