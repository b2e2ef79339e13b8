"""Drawing from a whole row of logits on the device, as the sampler asks for it."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from bee_backend_cuda.rows import DeviceRows

from bee_core import ModelError
from bee_core._sampling import Candidates
from bee_core.engine.sampler import Logits, Sampler
from bee_core.models.builder import GraphBuilder
from bee_core.testing.driver import Feed, drive, installed

WIDTH, DRAWS = 2100, 1000


@pytest.fixture
def chooser(cuda):
    """chooser(row, **settings) gives the function from a position to its token."""
    graph = GraphBuilder()
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(drive(cuda, graph.finish(graph.input("x", WIDTH))))

        def make(row, **options):
            inputs = {"x": np.float32([np.zeros(WIDTH), row])}
            rows = driver.forward(Feed([0, 0]), inputs=inputs).result
            settings = installed().settings(top_k=0, min_p=0, seed=1, **options)
            sampler = Sampler(settings, SimpleNamespace(end_tokens=()), WIDTH)
            logits = Logits(rows, [sampler], Candidates(WIDTH))
            return lambda position: sampler.choose(logits, 1, np.zeros(position, np.int32), None)

        yield make


@pytest.mark.parametrize(("top_p", "temperature"), [(1, 1.5), (0.9, 0.7)])
def test_draws_follow_the_rules_and_leave_the_row_on_the_device(
    chooser, monkeypatch, top_p, temperature
):
    row = np.random.default_rng(0).integers(0, 4, WIDTH).astype(float)  # Ties at the edge.
    row[[7, 9, 11]] = 30, np.nan, 1
    choose = chooser(row, top_p=top_p, temperature=temperature, logit_bias={7: -np.inf, 11: 6})
    fetches, fetch = [], DeviceRows.numpy
    monkeypatch.setattr(DeviceRows, "numpy", lambda rows: fetches.append(1) or fetch(rows))
    drawn = [choose(position) for position in range(DRAWS)]
    assert len(fetches) < DRAWS / 100
    assert [choose(position) for position in range(5)] == drawn[:5]

    row[[7, 9, 11]] = -np.inf, -np.inf, 7
    order = np.argsort(-row, kind="stable")
    ahead = np.cumsum(np.exp(row[order])) - np.exp(row[order])
    row[order[ahead >= top_p * np.exp(row).sum()]] = -np.inf
    expected = np.exp(row / temperature) / np.exp(row / temperature).sum()
    assert expected[drawn].all()
    for classes in (np.fmax(row, 0).astype(int), np.arange(WIDTH) % 4, np.arange(WIDTH) // 700):
        wanted = np.bincount(classes, expected)
        found = np.bincount(classes[drawn], minlength=len(wanted)) / DRAWS
        assert (abs(found - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / DRAWS)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_with_no_finite_logit_is_still_reported(chooser, value):
    with pytest.raises(ModelError, match="not finite"):
        chooser(np.full(WIDTH, value), top_p=1)(0)
