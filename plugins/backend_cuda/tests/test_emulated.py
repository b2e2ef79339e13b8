"""The kernels and the host logic together, on the CPU: see emulator/."""

import contextlib
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from bee_backend_cuda import lowering, runner, weights
from bee_backend_cuda.lowering import matmul

from bee_core import Engine
from bee_core.contracts.ops import Linear
from bee_core.contracts.options import Settings
from bee_core.contracts.strategy import Budget, ControllerType
from bee_core.models.builder import GraphBuilder
from bee_core.testing.conformance import backend_checks, select
from bee_core.testing.driver import Feed, drive, installed, make_program
from bee_core.testing.random_weights import random_weight
from bee_core.testing.tiny_models import tiny_model, write_tiny_model

QUICK = ("models/qwen35moe",)
SLOW = (
    "ops/rows",
    *(f"weights/{kind}" for kind in ("Q4_K", "Q6_K", "IQ3_XXS", "IQ4_XS")),
    "attention/heads-of-80",
    "recent/sliding-bidirectional",
    "delta-rule/odd-sizes",
    "q4_1/values-64",
    "turbo3_tcq/attention-64",
)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_conformance(emulated, name):
    checks = select(backend_checks(emulated), f"/{name}")
    if not checks:
        pytest.skip("its cache type is not installed")
    for check in checks:
        check.run()


def test_a_large_matrix_is_loaded_and_multiplied_in_parts(emulated, monkeypatch):
    monkeypatch.setattr(weights, "STAGING_BYTES", 100 * 512)
    monkeypatch.setattr(matmul, "EXPANDED_BYTES", 256 * 512)
    rng = np.random.default_rng(0)
    weight, x = random_weight("F16", (600, 256), rng), rng.standard_normal((3, 256), np.float32)
    graph = GraphBuilder()
    with drive(emulated, graph.finish(graph.linear(graph.input("x", 256), Linear(weight)))) as d:
        got = d.run(Feed([0, 0, 0]), role="prefill", inputs={"x": x}).result
    wanted = x @ weight.floats().T
    assert np.abs(got - wanted).max() < 0.005 * wanted.std()


def test_loading_takes_no_more_than_was_planned_and_closing_frees_it(emulated):
    program = make_program(emulated, tiny_model("qwen35moe").graph, slots=2)
    (planned,) = emulated.size([program], Settings({}))
    with contextlib.closing(emulated.open(Settings({}))) as device:
        held = device.gpu.allocations
        before = sum(array.nbytes for array in held.values())
        device.load(program)
        taken = sum(array.nbytes for array in held.values()) - before
    fixed = planned.weights + planned.kv_cache + planned.recurrent_state
    assert (
        fixed.device
        < taken
        <= emulated.size([program] * 2, Settings({}))[1].scratch.device + fixed.device
    )
    assert not held


def test_a_batch_beyond_the_limits_never_reaches_the_card(emulated):
    with (
        drive(emulated, tiny_model().graph, draft_rows=4) as driver,
        pytest.raises(ValueError, match="exceeds"),
    ):
        driver.draft([1, 2, 3, 4, 5])


def test_no_batch_is_lowered_and_only_decoding_shapes_that_recur_are_recorded(
    emulated, monkeypatch
):
    monkeypatch.setattr(runner, "KEPT_SHAPES", 2)
    graph = GraphBuilder()
    weight = random_weight("F16", (32, 256), np.random.default_rng(0))
    projection = graph.finish(graph.linear(graph.input("x", 256), Linear(weight)))
    with drive(emulated, projection, prefill_rows=8) as driver:
        monkeypatch.setattr(lowering, "LOWERINGS", {})

        def is_prepared(role, rows):
            before, x = driver.runner.preparations, np.ones((rows, 256), np.float32)
            got = driver.run(Feed([0] * rows), role=role, inputs={"x": x}).result
            wanted = x @ weight.floats().T
            assert np.abs(got - wanted).max() < 0.005 * wanted.std()
            return driver.runner.preparations > before

        assert [is_prepared("decode", 1) for _ in range(3)] == [True, True, False]
        assert not any(is_prepared("prefill", rows) for rows in range(1, 9))
        assert [is_prepared("decode", rows) for rows in (2, 1, 3, 1)] == [True, False, True, False]
        assert [is_prepared("decode", 2) for _ in range(3)] == [True, True, False]


def test_a_controller_hears_which_steps_ran_without_a_graph(emulated, tmp_path):
    """The drafter is the target, so each drafting step is like the last."""
    reports = []
    spy = SimpleNamespace(budget=lambda limit: Budget(len(reports) // 4), observe=reports.append)
    controllers = {"spy": ControllerType("spy", "listens", lambda settings: lambda: spy)}
    backends = {**installed().backends, "cuda": emulated}
    registry = attrs.evolve(installed(), backends=backends, controllers=controllers)
    path = write_tiny_model(tmp_path / "model.gguf", layers=1)
    options = {"backend": "cuda", "ctx_size": 64, "spec_draft_n_max": 1}
    settings = registry.settings().replace(model=path, spec_draft_model=path, **options)
    with Engine(settings, registry) as engine:
        engine.generate([5, 6], max_tokens=17, temperature=0)
    prepared = [report.prepared for report in reports]
    assert prepared[:6] == [True, True, False, False, True, True]
    assert prepared[-2:] == [False, False]
