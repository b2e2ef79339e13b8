"""What the conformance suite seldom reaches in kernels/attention_codes.cu."""

import contextlib

import attrs
import numpy as np
import pytest

from bee_core.testing.conformance.graphs import attention_graphs
from bee_core.testing.driver import Driver, Feed, drive, installed, make_program
from bee_core.testing.reference import REFERENCE

CONTEXT, ROWS = 1100, 10


@pytest.mark.parametrize("head_dim", [128, pytest.param(256, marks=pytest.mark.slow)])
def test_scores_that_climb_from_page_to_page(cuda, head_dim):
    """One block reads all the pages, and each row's scores rise at a rate of its own."""
    rng, graphs = np.random.default_rng(0), attention_graphs(6, 1, head_dim, scale=1.0)
    keys, values = rng.standard_normal((2, CONTEXT, head_dim), np.float32)
    queries = rng.standard_normal((ROWS, 6, head_dim), np.float32) / head_dim
    keys[:, 0], keys[-300:, 0] = np.arange(CONTEXT) // 128, 0
    queries[..., 0] = np.linspace(-6, 30, 6 * ROWS).reshape(ROWS, 6)
    inputs = {"q": queries.reshape(ROWS, -1), "k0": keys[-ROWS:], "v0": values[-ROWS:]}
    options = {"keys": "q8_0", "values": "q8_0", "context": 2048, "prefill_rows": 2048}

    def store(driver):
        stored = {"k0": keys, "v0": values}
        driver.run(Feed([0] * CONTEXT), graph="store", role="prefill", inputs=stored)

    with drive(REFERENCE, graphs, **options) as driver:
        store(driver)
        wanted = driver.run(Feed([0] * ROWS), inputs=inputs).result
    program = make_program(cuda, graphs, **options)
    with contextlib.closing(cuda.open(installed().settings())) as device:
        device.gpu.card = attrs.evolve(device.gpu.card, multiprocessors=0)  # The fewest splits.
        driver = Driver(device.load(program), program)
        store(driver)
        together = driver.run(Feed([0] * ROWS, 0, range(-1, ROWS - 1)), inputs=inputs).result
        alone = [
            driver.run(Feed([0]), inputs={name: x[[row]] for name, x in inputs.items()}).result
            for row in range(ROWS)
        ]
    np.testing.assert_array_equal(together, np.vstack(alone))
    assert np.abs(together - wanted).max() < 0.03 * np.abs(wanted).max()
