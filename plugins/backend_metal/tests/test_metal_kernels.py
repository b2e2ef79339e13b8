"""The conformance suite and the goldens under the emulator, and faults that they must catch."""

import functools
import re

import numpy as np
import pytest
from metal_emulator import REFUSED, EmulatedGpu, emulated

from bee_core.contracts import ops
from bee_core.contracts.errors import ConfigError
from bee_core.models.builder import GraphBuilder
from bee_core.testing.conformance import Check, backend_checks, golden_checks, kernel_checks, select
from bee_core.testing.conformance.graphs import run_random
from bee_core.testing.conformance.needs_checks import mixed_layers
from bee_core.testing.conformance.subject import Subject
from bee_core.testing.driver import Feed, drive, installed

# KVarN's widths differ only in how codes are packed, so reading values back suffices for most.
CHECKS = [
    check
    for check in backend_checks(emulated())
    if "kvarn" not in check.name or select([check], "kvarn4/", "/values-128")
]
QUICK = select(
    CHECKS,
    *("weights/Q4_K", "ops/projections", "ops/layer-norm", "experts/F16", "attention/gated"),
    *("pages/tail-0", "recent/bidirectional", "turbo3/values-64", "delta-rule/heads-of-64"),
)
MATRIX = select(
    backend_checks(emulated(), metal_matvec="matrix"),
    *("weights/Q4_K", "weights/Q4_0", "weights/F16", "weights/IQ3_XXS", "weights/PTQ1_0"),
    *("shapes/F32-33x7", "shapes/Q4_0", "ops/projections", "ops/silu-Q4_K", "experts/F16"),
)


@pytest.mark.parametrize(
    "check",
    [pytest.param(c, id=c.name, marks=[] if c in QUICK else pytest.mark.slow) for c in CHECKS],
)
def test_conformance(emulator, check):
    outcome = check.outcome()
    assert outcome.status == ("skipped" if select([check], *REFUSED) else "passed"), outcome.detail


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            c, id=c.name, marks=[] if c.name.endswith("weights/Q4_0") else pytest.mark.slow
        )
        for c in MATRIX
    ],
)
def test_conformance_on_simd_group_matrices(emulator, check):
    check.run()


def test_pages_and_a_snapshot_carry_a_sequence_to_another_runner(emulator):
    def step(driver):
        return run_random(driver, np.random.default_rng(1), Feed([0], parents=[-1]))

    graph, options = mixed_layers(), {"tail": 0, "prefill_rows": 130}
    with drive(emulated(), graph, **options) as old, drive(emulated(), graph, **options) as new:
        run_random(old, np.random.default_rng(0), Feed([0] * 130), role="prefill")
        checkpoint = old.save()
        new.restore(checkpoint)
        assert not np.array_equal(step(new), step(old))
        (page,) = checkpoint.sequence.pages
        data = old.runner.read_page(page)
        new.runner.write_page(page, data)
        assert data.nbytes == old.program.page_bytes() and np.array_equal(step(new), step(old))


SOFTMAX_PLUS = """
inline void apply(device const float* x, device const float* y, device float* out, uint lane) {
    float total = 0.0f;
    for (uint c = lane; c < WIDTH_0; c += 32) total += exp(x[c]);
    total = simd_sum(total);
    for (uint c = lane; c < WIDTH; c += 32) out[c] = exp(x[c]) / total + y[c % WIDTH_1];
}
"""


def test_a_plugins_op_runs_from_its_fragment(emulator):
    def reference(x, y):
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) + np.tile(y, 10)

    def graph(kernel):
        builder = GraphBuilder()
        inputs = builder.input("x", 70), builder.input("y", 7)
        fields = {"name": "softmax", "reference": reference, "kernels": {"metal": kernel}}
        return builder.finish(builder.emit(ops.Custom, 70, inputs=inputs, **fields))

    rng = np.random.default_rng(0)
    inputs = {"x": rng.normal(size=(5, 70)), "y": rng.normal(size=(5, 7)) / 100}
    with drive(emulated(), graph(SOFTMAX_PLUS)) as driver:
        got = driver.run(Feed([0] * 5), inputs=inputs).result
    assert np.abs(got - reference(**inputs)).max() < 1e-6
    with (
        pytest.raises(ConfigError, match="softmax needs a source fragment"),
        drive(emulated(), graph(None)),
    ):
        pass


@pytest.mark.slow
def test_goldens(emulator, shared):
    outcomes = [check.outcome() for check in golden_checks(emulated(), shared / "fixtures")]
    assert len(outcomes) > 20
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []


def small_basis(subject):
    """Its last butterfly crosses lanes, which that of a basis of 64 or more does not."""
    kernel_checks.attention(subject, "q4_0", "q4_0", head_dim=96)


def outcome_with(edit, kernel, check):
    """Of a check, or of the one so named, with an edit to the library that holds the kernel."""

    def edit_one(text):
        if f"kernel void {kernel}(" not in text:
            return text
        assert edit(text) != text
        return edit(text)

    backend = emulated(functools.partial(EmulatedGpu, edit and edit_one))
    if isinstance(check, str):
        matvec = "matrix" if kernel == "matvec_matrix" else "scalar"
        return select(backend_checks(backend, metal_matvec=matvec), check)[0].outcome()
    subject = Subject(backend, installed(), installed().settings())
    return Check(check.__name__, functools.partial(check, subject)).outcome()


@pytest.mark.slow
def test_a_small_basis(emulator):
    assert outcome_with(None, "", small_basis).status == "passed"


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
HEADS_OF_512 = "groups/heads-of-512"
# A kernel of each file that has barriers, and for each barrier a check that depends on it.
BARRIERS = {
    "norm_rows": ["ops/layer-norm"],
    "matmul": ["weights/IQ4_NL", *["weights/F16"] * 3],
    "matvec_matrix": [None, "weights/F16"],  # The first is the table's, as in matmul.
    "hadamard": ["ops/hadamard-1024"] * 2,
    "gather": ["experts/F16"],
    "store_heads": [small_basis, small_basis, "rope/adjacent", "rope/adjacent"],
    # The third guards only fragments that read other tokens before a barrier of their own.
    "seal_pages": ["q4_0/wild-tokens", "q4_0/wild-tokens", None, "q4_0/wild-tokens"],
    # The first two are the mean's, as in seal_pages.
    "attend": [
        None,
        None,
        "turbo3/values-64",
        HEADS_OF_512,
        *["rope/adjacent"] * 3,
        *[HEADS_OF_512] * 2,
    ],
}


@pytest.mark.parametrize(
    ("kernel", "number"),
    [
        pytest.param(kernel, number, marks=[] if kernel == "norm_rows" else pytest.mark.slow)
        for kernel, checks in BARRIERS.items()
        for number, check in enumerate(checks)
        if check
    ],
)
def test_deleting_any_barrier_fails_a_check(emulator, kernel, number):
    def delete(text):
        parts = text.split(BARRIER)
        assert len(parts) == len(BARRIERS[kernel]) + 1
        return BARRIER.join(parts[: number + 1]) + BARRIER.join(parts[number + 1 :])

    outcome = outcome_with(delete, kernel, BARRIERS[kernel][number])
    assert outcome.status == "failed"
    assert re.search("rows are|loses|NaN|overrun", outcome.detail), outcome.detail


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threadgroup float* partial", "device float* partial", "clang refused"),
        ("device const Chunk* row =", "thread const Chunk* row =", "clang refused"),
        ("c < chunks; c += ROW_THREADS) {", "c < 999; c += ROW_THREADS) {", "buffer overrun"),
        ("float sum = simd_sum(x);", "float sum = index % 2 ? simd_sum(x) : x;", "diverged"),
        ("partial[2 * ROW_THREADS / LANES]", "partial[9000]", "32 KB"),
    ],
)
def test_the_emulator_catches_other_faults(emulator, old, new, message):
    outcome = outcome_with(lambda text: text.replace(old, new), "norm_rows", "ops/layer-norm")
    assert outcome.status == "failed" and message in outcome.detail
