"""The conformance suite and the goldens under the emulator, and faults that they must catch."""

import functools
import re

import pytest
from metal_emulator import EmulatedGpu, emulated

from bee_core.testing.conformance import backend_checks, golden_checks, select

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


def outcome_with(edit, file_marker, name):
    """Of one check, with an edit to the library whose text holds the marker."""

    def edit_one(text):
        if file_marker not in text:
            return text
        assert edit(text) != text
        return edit(text)

    (check,) = select(backend_checks(emulated(functools.partial(EmulatedGpu, edit_one))), name)
    return check.outcome()


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# A kernel of each file that has barriers, how many the file has, and a check that runs them all.
BARRIERS = [
    ("norm_rows", 1, "ops/layer-norm"),
    ("matmul", 3, "shapes/F16-5x100"),
    ("gather", 1, "experts/F16"),
    ("store_heads", 4, "q4_0/attention-64"),
    ("seal_pages", 3, "q4_0/values-64"),
    ("attend", 4, "rope/adjacent"),
]


@pytest.mark.parametrize(
    ("kernel", "count", "name", "number"),
    [
        pytest.param(*case, number, marks=[] if case is BARRIERS[0] else pytest.mark.slow)
        for case in BARRIERS
        for number in range(case[1])
    ],
)
def test_deleting_any_barrier_fails_a_check(emulator, kernel, count, name, number):
    def delete(text):
        parts = text.split(BARRIER)
        assert len(parts) == count + 1
        return BARRIER.join(parts[: number + 1]) + BARRIER.join(parts[number + 1 :])

    if kernel == "store_heads" and number >= 2:  # Those around RoPE.
        name = "rope/adjacent"
    outcome = outcome_with(delete, f"kernel void {kernel}(", name)
    assert outcome.status == "failed"
    assert re.search("rows|loses", outcome.detail), outcome.detail


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threadgroup float* partial", "device float* partial", "clang refused"),
        ("device const float* row =", "thread const float* row =", "address space"),
        ("c < args.width; c += ROW_THREADS) {", "c < 999; c += ROW_THREADS) {", "buffer overrun"),
        ("float sum = simd_sum(x);", "float sum = index % 2 ? simd_sum(x) : x;", "diverged"),
        ("partial[2 * ROW_THREADS / LANES]", "partial[9000]", "32 KB"),
    ],
)
def test_the_emulator_catches_other_faults(emulator, old, new, message):
    outcome = outcome_with(lambda text: text.replace(old, new), "norm_rows", "ops/layer-norm")
    assert outcome.status == "failed" and message in outcome.detail
