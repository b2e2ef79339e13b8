"""The kernels' text and the host code on an NVIDIA card, where threadgroups really run at once.

The families' fixtures run there through `each_backend`, and speculation in test_metal_engine.py.
"""

import contextlib

import numpy as np
import pytest
from bee_backend_metal import preflight
from bee_backend_metal.framework import MetalGpu
from metal_emulator import REFUSED, emulated, load, on_nvidia
from metal_emulator.nvidia_gpu import NvidiaGpu
from metal_emulator.nvidia_runtime import NvidiaRuntime

from bee_core.contracts import ops
from bee_core.models.builder import GraphBuilder
from bee_core.testing.conformance import backend_checks, golden_checks, select
from bee_core.testing.conformance.tolerances import expect_identical
from bee_core.testing.driver import Feed, drive
from bee_core.testing.tiny_models import tiny_model, write_tiny_model

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("nvidia_card")]

MATVECS = ("scalar", "matrix")
REPEATS = 8


def test_the_preflights_kernel_copies_rows():
    with contextlib.closing(NvidiaGpu()) as gpu:
        preflight.copy_rows(gpu)  # It raises if the copy differs.


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(check, id=f"{matvec}-{check.name}")
        for matvec in MATVECS
        for check in backend_checks(on_nvidia(matvec))
    ],
)
def test_conformance(check):
    outcome = check.outcome()
    assert outcome.status == ("skipped" if select([check], *REFUSED) else "passed"), outcome.detail


@pytest.mark.parametrize("matvec", MATVECS)
def test_goldens(shared, matvec):
    outcomes = [check.outcome() for check in golden_checks(on_nvidia(matvec), shared / "fixtures")]
    assert len(outcomes) > 20
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []


def test_a_model_runs_through_the_binding(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf")
    with load(path, on_nvidia("scalar"), ctx_size=256) as engine:
        wanted = engine.logits([5, 6, 7])
    fake = NvidiaRuntime()
    with (
        contextlib.closing(MetalGpu(fake.runtime)) as gpu,
        load(path, emulated(lambda: gpu, missing=lambda: ""), ctx_size=256) as engine,
    ):
        got = engine.logits([5, 6, 7])
    assert fake.violations == []
    assert np.array_equal(got, wanted)


def expect_repeatable(backend, graph, script, **options):
    """Each run has a runner of its own, so that all start from the same memory."""

    def run():
        with drive(backend, graph, **options) as driver:
            return script(driver)

    first = run()
    for repeat in range(1, REPEATS):
        expect_identical(run(), first, f"repeat {repeat}")


@pytest.mark.parametrize("matvec", MATVECS)
@pytest.mark.parametrize(
    ("architecture", "cache"), [("qwen3", "f16"), ("qwen3moe", "kvarn4"), ("qwen35moe", "turbo3")]
)
def test_repeated_runs_keep_every_bit(architecture, cache, matvec):
    """Prefill, seals, and trees of two slots over several splits of the keys."""
    tokens = np.random.default_rng(0).integers(0, 256, 1500)
    parents = [-1, 0, 0, 2, 1, 3, 5, 5, 7]

    def script(driver):
        logits = [driver.prefill(tokens), driver.prefill(tokens[:700], slot=1)]
        for drafts in tokens[:90].reshape(5, 2, len(parents)):
            feeds = (Feed(rows, slot, parents) for slot, rows in enumerate(drafts))
            logits.append(driver.run(*feeds).result)
            driver.commit({0: [0, 2, 3, 5], 1: [0, 1, 4]})
            logits.append(driver.decode([7]))
        return np.concatenate(logits)

    graph = tiny_model(architecture, weight_type="Q4_K").graph
    options = {"keys": cache, "values": cache, "slots": 2, "context": 2048}
    expect_repeatable(on_nvidia(matvec), graph, script, **options)


# Each row is a threadgroup, and is given its number. It records who last wrote to the first row.
RACING = """
inline void apply(device const float* number, device float* out, uint lane) {
    device float* first_row = out - uint(*number) * WIDTH;
    out[LANES + lane] = first_row[lane];
    first_row[lane] = *number;
}
"""


def test_repeated_runs_show_a_race_between_threadgroups():
    rows, builder = 16384, GraphBuilder()
    fields = {"name": "racing", "reference": None, "kernels": {"metal": RACING}}
    out = builder.emit(ops.Custom, 64, inputs=(builder.input("number", 1),), **fields)

    def script(driver):
        inputs = {"number": np.arange(rows)[:, None]}
        return driver.run(Feed([0] * rows), role="prefill", inputs=inputs).result

    with pytest.raises(AssertionError, match="not bit-identical"):
        expect_repeatable(
            on_nvidia("scalar"), builder.finish(out), script, prefill_rows=rows, context=rows
        )
