"""Whatever is drafted, the text is that of plain decoding."""

from types import SimpleNamespace

import numpy as np
import pytest

from bee_core import ConfigError, hookimpl
from bee_core.contracts.strategy import ControllerType, Distributions, Proposal

FIXED = {"spec_dm_adaptive": False}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"seed": 7, "temperature": 1.2},
    "penalised": {"seed": 7, "repeat_penalty": 1.3, "dry_multiplier": 0.8, "top_k": 0},
}


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize("tail", [0, 128])
def test_random_trees_leave_the_text_alone(
    load, oracle, prompt, together, architecture, tail, sampling
):
    options = {"cache_type_k": "q4_0", "cache_type_v": "q4_0", "kv_tail_tokens": tail}
    request = {"max_tokens": 60, **SAMPLINGS[sampling]}
    prompts = [prompt(length, length) for length in (3, 110, 240, 370)]
    plain = load(architecture, **options)
    expected = [plain.generate(ids, **request).tokens for ids in prompts]
    plugin = oracle([ids + tokens for ids, tokens in zip(prompts, expected, strict=True)])
    engine = load(architecture, [plugin], parallel=3, **options, **FIXED)
    results = together(engine, prompts, **request)
    assert [result.tokens for result in results] == expected
    for timings in (result.timings for result in results):
        assert timings["draft_n"] > timings["draft_n_accepted"] > 20
        assert timings["verify_steps"] < 40


@pytest.mark.parametrize("tail", [0, 5, 128, 200])
def test_the_engine_keeps_the_backend_contract_across_pages(load, oracle, prompt, tail):
    options = {
        "backend": "reference",
        "cache_type_k": "q8_0",
        "kv_tail_tokens": tail,
        "ctx_size": 470,
    }
    ids = prompt(240)
    expected = load(**options).generate(ids, temperature=0).tokens
    engine = load(plugins=[oracle([ids + expected])], ubatch_size=50, **options, **FIXED)
    assert engine.generate(ids, temperature=0).tokens == expected


def test_proposals_merge_and_pieces_name_their_source(load, strategy, prompt):
    ids = prompt(10)
    text = ids + load().generate(ids, max_tokens=11, temperature=0).tokens

    def right_for(count):
        return lambda request: Proposal([*text[len(request.tokens) :][:count], 300, 1])

    plugins = [strategy(right_for(2), "near", (4, 0)), strategy(right_for(4), "far", (4, 0))]
    pieces = list(load(plugins=plugins, **FIXED).stream(ids, max_tokens=11, temperature=0))
    assert [piece.token for piece in pieces] == text[10:]
    assert [piece.source for piece in pieces] == ["", *["near", "near", "far", "far", ""] * 2]


def test_requests_limit_their_drafts(load, strategy):
    engine = load(plugins=[strategy(lambda request: Proposal([255] * 6))], **FIXED)

    def drafted(**options):
        options = {"max_tokens": 30, "logit_bias": {255: False}, **options}
        return engine.generate("x", **options).timings.get("draft_n", 0)

    # Step i of 29 has room for 29 - i drafts.
    assert drafted() == sum(min(6, room) for room in range(29))
    assert drafted(spec_draft_n_max=2) == sum(min(2, room) for room in range(29))
    assert drafted(spec_draft_n_min=7) == drafted(spec_draft_n_max=0) == 0


def test_taps_of_accepted_rows_equal_those_of_a_prefill(load, oracle, strategy, prompt):
    ids = prompt(20)
    text = ids + load().generate(ids, max_tokens=30, temperature=0).tokens
    both, last = oracle([text], taps=(0, 1)), strategy(lambda request: None, "last", taps=(1,))
    engine = load(plugins=[both, last], cache_prompt=False, **FIXED)
    engine.generate(ids, max_tokens=30, temperature=0)
    decoded = np.array(both.guesser.taps[0])
    np.testing.assert_array_equal(last.guesser.taps[0], decoded[:, 128:])
    engine.generate(text[: len(decoded)], max_tokens=1)
    np.testing.assert_array_equal(both.guesser.taps[0], decoded)


def test_sampled_drafts_keep_the_targets_distribution(load, strategy):
    chance = np.random.default_rng(0)
    halves = Distributions(np.array([[65, 66]], np.int32), np.log([[0.5, 0.5]], dtype=np.float32))
    plugin = strategy(lambda request: Proposal([chance.choice([65, 66])], drawn_from=halves))
    engine = load(plugins=[plugin], **FIXED)

    class NineToOne:
        active = True

        def restrict(self, logits):
            logits[:] = -np.inf
            logits[[65, 66]] = np.log([0.9, 0.1])

        def advance(self, token):
            pass

    request = {"constraint": NineToOne(), "temperature": 1, "top_p": 1, "max_tokens": 1000}
    results = [engine.generate("x", seed=seed, **request) for seed in range(6)]
    # The deviation is 0.004. Trying the ratio after an ordinary draw would give about 0.125.
    assert np.mean([np.equal(r.tokens, 66) for r in results]) == pytest.approx(0.1, abs=0.012)
    accepted = sum(r.timings["draft_n_accepted"] for r in results)
    assert accepted / sum(r.timings["draft_n"] for r in results) == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("bad", [RuntimeError("no"), Proposal([1, 2], parents=[1, 0])])
def test_a_faulty_strategy_fails_its_own_request_alone(load, strategy, bad):
    def guess(request):
        if request.tokens[0] != 33:
            return Proposal([1, 2])
        if isinstance(bad, Exception):
            raise bad
        return bad

    engine = load(plugins=[strategy(guess)], parallel=2, **FIXED)
    cursed, sound = (engine.submit(text, max_tokens=8, seed=1) for text in ("!", "?"))
    while engine.step():
        pass
    assert isinstance(cursed.error, RuntimeError | ValueError)
    assert sound.result.tokens == load().generate("?", max_tokens=8, seed=1).tokens


def test_a_strategy_that_cannot_observe_one_sequence_spares_the_others(load, strategy, monkeypatch):
    plugin = strategy(lambda request: Proposal([1, 2]))
    take_in = plugin.guesser.observe

    def observe(committed, taps, prefill):
        take_in(committed, taps, prefill)
        if not prefill and any(run.start > 30 for run in committed):
            raise RuntimeError("too long")

    monkeypatch.setattr(plugin.guesser, "observe", observe)
    engine = load(plugins=[plugin], parallel=2, **FIXED)
    cursed, sound = (engine.submit(text, max_tokens=12, seed=1) for text in ("!" * 28, "?"))
    while engine.step():
        pass
    assert str(cursed.error) == "too long"
    assert sound.result.tokens == load().generate("?", max_tokens=12, seed=1).tokens


def test_a_proposal_that_extends_another_is_on_the_main_path(load, strategy, prompt):
    ids, reports = prompt(10), []
    text = ids + load().generate(ids, max_tokens=12, temperature=0).tokens

    def right_for(count):
        return lambda request: Proposal(text[len(request.tokens) :][:count])

    spy = SimpleNamespace(budget=lambda limit: limit, observe=reports.append)
    kind = ControllerType("spy", "listens", lambda settings: lambda: spy)
    plugins = [strategy(right_for(n), f"right-for-{n}", (4, 0)) for n in (2, 4)]
    plugins.append(SimpleNamespace(bee_controllers=hookimpl(lambda: [kind])))
    load(plugins=plugins, spec_dm_controller="spy").generate(ids, max_tokens=12, temperature=0)
    assert [(report.accepted, report.accepted_off_path) for report in reports] == [(4, 0)] * 2


def test_needs_that_nothing_meets_are_refused(load, strategy):
    with pytest.raises(ConfigError, match=r"guess needs telepathy.*cpu"):
        load(plugins=[strategy(None, features=frozenset({"telepathy"}))])
    with pytest.raises(ConfigError, match=r"guess.*distributions.*--spec-draft-model"):
        load(plugins=[strategy(None, needs_distributions=True)])
    with pytest.raises(ConfigError, match=r"layers \[5\] of a model with 2"):
        load(plugins=[strategy(None, taps=(5,))])
