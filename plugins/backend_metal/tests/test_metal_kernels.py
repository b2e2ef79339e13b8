"""The conformance suite and the goldens under the emulator, and faults that they must catch."""

import functools
import re

import pytest
from metal_emulator import EmulatedGpu, emulated

from bee_core.testing.conformance import Check, backend_checks, golden_checks, kernel_checks, select
from bee_core.testing.conformance.subject import Subject
from bee_core.testing.driver import installed

CHECKS = backend_checks(emulated())
QUICK = select(
    CHECKS,
    *("weights/Q4_K", "ops/projections", "ops/layer-norm", "experts/F16", "attention/gated"),
    *("pages/tail-0", "recent/bidirectional", "turbo3/values-64", "delta-rule/heads-of-64"),
)


@pytest.mark.parametrize(
    "check",
    [pytest.param(c, id=c.name, marks=[] if c in QUICK else pytest.mark.slow) for c in CHECKS],
)
def test_conformance(emulator, check):
    outcome = check.outcome()
    if outcome.status == "skipped":
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome.detail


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
        return select(backend_checks(backend), check)[0].outcome()
    subject = Subject(backend, installed(), installed().settings())
    return Check(check.__name__, functools.partial(check, subject)).outcome()


@pytest.mark.slow
def test_a_small_basis(emulator):
    assert outcome_with(None, "", small_basis).status == "passed"


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# A kernel of each file that has barriers, and for each barrier a check that depends on it.
BARRIERS = {
    "norm_rows": ["ops/layer-norm"],
    "matmul": ["weights/F16"] * 3,
    "gather": ["experts/F16"],
    "store_heads": [small_basis, small_basis, "rope/adjacent", "rope/adjacent"],
    "seal_pages": ["q4_0/wild-tokens"] * 3,
    "attend": ["rope/adjacent"] * 4,
}


@pytest.mark.parametrize(
    ("kernel", "number"),
    [
        pytest.param(kernel, number, marks=[] if kernel == "norm_rows" else pytest.mark.slow)
        for kernel, checks in BARRIERS.items()
        for number in range(len(checks))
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
        ("device const float* row =", "thread const float* row =", "clang refused"),
        ("c < args.width; c += ROW_THREADS) {", "c < 999; c += ROW_THREADS) {", "buffer overrun"),
        ("float sum = simd_sum(x);", "float sum = index % 2 ? simd_sum(x) : x;", "diverged"),
        ("partial[2 * ROW_THREADS / LANES]", "partial[9000]", "32 KB"),
    ],
)
def test_the_emulator_catches_other_faults(emulator, old, new, message):
    outcome = outcome_with(lambda text: text.replace(old, new), "norm_rows", "ops/layer-norm")
    assert outcome.status == "failed" and message in outcome.detail
