"""On a card: the conformance suite, the golden models, and what only a card can show."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
from bee_backend_cuda import CUDA, cards
from bee_backend_cuda.device import CudaDevice
from bee_backend_cuda.gpu import Gpu
from bee_backend_cuda.lowering import tile_kernel

from bee_core import ConfigError
from bee_core.host_rows import HostRows
from bee_core.models.builder import GraphBuilder
from bee_core.testing.conformance import (
    as_test,
    backend_checks,
    golden_checks,
    kernel_checks,
    select,
)
from bee_core.testing.conformance.subject import Subject
from bee_core.testing.driver import Driver, Feed, drive, installed, make_program
from bee_core.testing.tiny_models import tiny_model

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("card")]

test_conformance = as_test(
    backend_checks(CUDA), may_skip=("pages/reference-codec", "invariance/prefill")
)


@pytest.fixture
def rtx_3090(nvrtc, monkeypatch):
    """As PTX, which any card runs: no early starts, and 99 KiB of shared memory."""
    monkeypatch.setattr(nvrtc, "getSupportedArchs", lambda: (80,))
    limits = {"multiprocessors": 82, "shared_bytes": 101376, "l2_bytes": 6 * 2**20}
    card = attrs.evolve(cards.choose(None), architecture=86, **limits)
    return attrs.evolve(CUDA, open=lambda settings: CudaDevice(Gpu(card)))


def test_golden_models_and_blocks(shared):
    outcomes = [check.outcome() for check in golden_checks(CUDA, shared / "fixtures")]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    assert sum(outcome.status == "passed" for outcome in outcomes) > len(CUDA.weight_types)


@pytest.mark.parametrize(
    "name",
    [
        "attention/6-heads-on-1-of-256",
        "attention/long-context",
        "q8_0/attention-256",
        "q4_0/invariance",
        "weights/Q5_K",
        "groups/heads-of-512",
        "groups/mixed-tail-0",
        "invariance/trees-qwen35moe",
        "invariance/prompts-qwen35moe",
    ],
)
def test_the_code_and_the_limits_of_an_rtx_3090(name, rtx_3090):
    (check,) = select(backend_checks(rtx_3090), f"/{name}")
    check.run()


@pytest.mark.parametrize("name", ["/weights/", "/shapes/", "/invariance/prompts"])
def test_the_wide_kernel_on_matrices_too_small_for_it(name, monkeypatch):
    monkeypatch.setattr(tile_kernel, "WIDE_FROM", 0)
    for check in select(backend_checks(CUDA), name):
        check.run()


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("codec", ["q8_0", "turbo4", "turbo3_tcq", "kvarn4", "kvarn8"])
def test_compressed_heads_of_512(request, codec, older):
    """On the older card, keys and values take turns in shared memory."""
    if codec not in installed().codecs:
        pytest.skip("its cache type is not installed")
    backend = request.getfixturevalue("rtx_3090") if older else CUDA
    kernel_checks.attention(
        Subject(backend, installed(), installed().settings()), codec, codec, 512
    )


@pytest.mark.parametrize("keys", ["f16", "q4_0"])
def test_a_long_sequence_is_batch_invariant_through_every_split(keys):
    rng = np.random.default_rng(0)
    model = tiny_model("qwen3", heads=32, kv_heads=8, head_dim=128, context=2**14)
    tokens = rng.integers(0, 256, 9024)
    with drive(CUDA, model.graph, keys=keys, values=keys, context=2**14, draft_rows=40) as driver:
        driver.prefill(tokens[:8950])  # The drafts cross the point where a page is first read.
        drafts = {rows: driver.draft(tokens[8950 : 8950 + rows]) for rows in (2, 7, 16, 40)}
        alone = driver.decode(tokens[8950:8990])
    for rows, logits in drafts.items():
        np.testing.assert_array_equal(logits, alone[:rows])


@pytest.mark.parametrize("k", [1, 40, 1024, 3000])
def test_the_top_of_a_large_vocabulary(k):
    values = np.random.default_rng(k).standard_normal((20, 248320), np.float32).round(2)
    values[:, 5000:20000] = -np.inf
    graph = GraphBuilder()
    with drive(CUDA, graph.finish(graph.input("x", 248320)), prefill_rows=20) as driver:
        rows = driver.forward(Feed([0] * 20), role="prefill", inputs={"x": values}).result
        chosen = [*range(3, 20), 0]
        got, wanted = rows.take(chosen).top(k, True), HostRows(values[chosen]).top(k, True)
    np.testing.assert_array_equal(got.ids, wanted.ids)
    np.testing.assert_array_equal(got.values, wanted.values)
    np.testing.assert_allclose(got.log_total, wanted.log_total, rtol=1e-5)


def test_too_little_memory_is_explained_and_the_card_stays_usable():
    program = make_program(CUDA, tiny_model().graph)
    huge = attrs.evolve(program, cache=attrs.evolve(program.cache, pages=2**25))
    with contextlib.closing(CUDA.open(installed().settings())) as device:
        with pytest.raises(ConfigError, match=r"GiB free.*--ctx-size"):
            device.load(huge)
        assert np.isfinite(Driver(device.load(program), program).prefill([1, 2, 3])).all()


def test_a_runner_may_move_between_threads():
    with drive(CUDA, tiny_model().graph, slots=2) as driver:
        here = driver.decode([1, 2, 3])
        with ThreadPoolExecutor(1) as pool:
            there = pool.submit(driver.decode, [1, 2, 3], slot=1).result()
    np.testing.assert_array_equal(here, there)
