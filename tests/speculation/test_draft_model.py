"""The classic draft model, and drafts that are drawn at random."""

import itertools
from collections import Counter

import numpy as np
import pytest

from bee_core import ConfigError, Engine, hookimpl
from bee_core.contracts.strategy import Budget, ControllerType
from bee_core.testing import reference
from bee_core.testing.tiny_models import tiny_file, write_tiny_model

PROMPT = list(b"abcadbbcadccabdd")
QUIET = {"threads": 1, "ctx_size": 1024, "backend": "cpu", "spec_dm_controller": "fixed"}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, architecture, backend):
    """Any slip in the drafter's own cache would show as a rejection."""
    path = write_tiny_model(tmp_path / "model.gguf", architecture, delta_dim=32)
    options = QUIET | {"backend": backend, "parallel": 2, "draft_max": 4, "max_tokens": 31}
    with Engine.load(path, spec_draft_model=path, plugins=[reference], **options) as engine:
        assert engine.strategies == ("draft",)
        streams = [engine.stream(PROMPT[:length], temperature=0) for length in (16, 1, 7)]
        for timings in (stream.result.timings for stream in streams):
            assert timings["draft_n"] == timings["draft_n_accepted"] == 24


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_after_rejections_and_pauses_it_drafts_what_it_would_say(
    four_letters, architecture, backend
):
    depths, reports = itertools.cycle([3, 3, 0, 1, *[0] * 9, 2]), []

    class Fitful:
        def budget(self, limit):
            return Budget(next(depths))

        def observe(self, report):
            reports.append(report)

        @hookimpl
        def bee_controllers(self):
            return [ControllerType("fitful", "", lambda settings: Fitful)]

    target, drafter = four_letters(architecture), four_letters(architecture, 0.6)
    options = QUIET | {"backend": backend, "plugins": [reference, Fitful()], "draft_max": 3}
    with Engine.load(
        target, model_draft=drafter, **options | {"spec_dm_controller": "fitful"}
    ) as e:
        text = PROMPT + e.generate(PROMPT, temperature=0, max_tokens=60).tokens
    with Engine.load(drafter, **options) as engine:
        agrees = engine.logits(text).argmax(1)[:-1] == text[1:]
    expected = [agrees[r.context : r.context + r.drafted].cumprod().sum() for r in reports]
    assert [report.accepted for report in reports] == expected
    assert 0 < sum(expected) < sum(report.drafted for report in reports)


def test_another_vocabulary_is_refused_by_its_first_difference(four_letters, tmp_path):
    tokens = list(tiny_file().metadata["tokenizer.ggml.tokens"])
    tokens[65], tokens[66] = tokens[66], tokens[65]
    other = write_tiny_model(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    with pytest.raises(ConfigError, match=r"other.gguf.*vocabulary.*token 65 is 'B'.*'A'"):
        Engine.load(four_letters("qwen3"), spec_draft_model=other)


@pytest.mark.parametrize("name", ["draft", "draft-simple"])
def test_it_needs_a_file(four_letters, name):
    with pytest.raises(ConfigError, match="--spec-draft-model"):
        Engine.load(four_letters("qwen3"), spec_type=name)


def test_a_tree_needs_a_drafter_and_candidates(four_letters):
    pytest.importorskip("bee_spec_ddtree")
    path = four_letters("qwen3")
    with pytest.raises(ConfigError, match=r"ddtree.*distributions.*--spec-draft-model"):
        Engine.load(path, spec_branch_budget=4)
    with pytest.raises(ConfigError, match=r"--spec-draft-top-k 1"):
        Engine.load(path, spec_draft_model=path, spec_branch_budget=4, spec_draft_top_k=1)


TEMPERATURE, SAMPLES = 4.0, 1200
MOST_CHI_SQUARED = 24.3  # Seven degrees of freedom exceed it once in a thousand trials.


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def chances(engine, prefix, top_k):
    logits = engine.logits(PROMPT + list(prefix))[-1].astype(np.float64) / TEMPERATURE
    weights = np.exp(logits) * (logits >= np.sort(logits)[-top_k])
    return weights / weights.sum()


def three_tokens(next_chances):
    replies = {(): 1.0}
    for _ in range(3):
        rows = {reply: next_chances(reply) for reply in replies}
        replies = {
            (*reply, token): chance * rows[reply][token]
            for reply, chance in replies.items()
            for token in np.flatnonzero(rows[reply]).tolist()
        }
    return replies


def chi_squared(counts, exact):
    assert set(counts) <= set(exact)
    return sum((counts[key] - SAMPLES * p) ** 2 / (SAMPLES * p) for key, p in exact.items())


@pytest.mark.parametrize("drafter", ["model", slow("dflash"), slow("model in a tree")])
def test_sampled_drafts_keep_the_targets_distribution(four_letters, random_dflash, drafter):
    path = random_dflash("qwen3") if drafter == "dflash" else four_letters("qwen3", 1.0)
    options = QUIET | {"temperature": TEMPERATURE, "top_k": 2, "top_p": 1, "min_p": 0}
    if "tree" in drafter:
        pytest.importorskip("bee_spec_ddtree")
        options["spec_branch_budget"] = 2
    with Engine.load(four_letters("qwen3"), model_draft=path, spec_draft_temp=1.5, **options) as e:
        exact = three_tokens(lambda reply: chances(e, reply, 2))
        results = [e.generate(PROMPT, max_tokens=4, seed=seed) for seed in range(SAMPLES)]
    assert sum(result.timings["draft_n_accepted"] for result in results) > SAMPLES / 4
    counts = Counter(tuple(result.tokens[:3]) for result in results)
    assert chi_squared(counts, exact) < MOST_CHI_SQUARED


def test_that_statistic_would_catch_a_second_chance_for_the_draft(four_letters):
    """BeeLlama samples the target, and if that differs from the draft also tries min(1, p / q)."""
    with (
        Engine.load(four_letters("qwen3"), **QUIET) as target,
        Engine.load(four_letters("qwen3", 1.0), **QUIET) as drafter,
    ):

        def biased(reply):
            p, q = chances(target, reply, 2), chances(drafter, reply, 32) ** (TEMPERATURE / 1.5)
            kept = np.minimum(p, q / q.sum()) if reply else 0 * p
            return kept + (1 - kept.sum()) * p

        exact, bent = three_tokens(lambda reply: chances(target, reply, 2)), three_tokens(biased)
    counts = np.random.default_rng(0).multinomial(SAMPLES, list(bent.values()))
    assert chi_squared(dict(zip(bent, counts, strict=True)), exact) > 2 * MOST_CHI_SQUARED
