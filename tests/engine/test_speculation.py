"""Whatever is drafted, the text is that of plain decoding."""

from types import SimpleNamespace

import numpy as np
import pytest

from bee_core import ConfigError, hookimpl
from bee_core.contracts.strategy import Budget, ControllerType, Distributions, Proposal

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


class Judge:
    """Judges strategies apart: it withdraws the offers of one, and notes what it is told."""

    def __init__(self, withdrawn):
        self.withdrawn, self.offers, self.reports = withdrawn, [], []

    def budgets(self, limits):
        return limits

    def revise(self, budgets, offers):
        self.offers.append(offers)
        return {**budgets, self.withdrawn: Budget(0)}

    def observe_each(self, reports):
        self.reports.append({n: (r.drafted, r.accepted, r.batch_rows) for n, r in reports.items()})


def test_each_strategy_is_reported_as_if_alone(load, strategy, prompt):
    ids, judge, asked = prompt(10), Judge("late"), []
    text = ids + load().generate(ids, max_tokens=20, temperature=0).tokens

    def right_for(count):
        def guess(request):
            truth = [*text[len(request.tokens) :], 0, 0, 0]
            return Proposal([*truth[:count], (truth[count] + 1) % 256, 1])

        return guess

    kind = ControllerType("judge", "listens", lambda settings: lambda: judge)
    plugins = [strategy(right_for(1), "near", (4, 0)), strategy(right_for(2), "far", (4, 0))]
    plugins.append(strategy(asked.append, "late", (4, 0), gives_distributions=True))
    plugins.append(SimpleNamespace(bee_controllers=hookimpl(lambda: [kind])))
    engine = load(plugins=plugins, spec_dm_controller="judge")
    assert engine.generate(ids, max_tokens=20, temperature=0).tokens == text[10:]
    assert (judge.offers[0], asked) == ({"near": 3, "far": 4}, [])
    assert judge.reports[0] == {"near": (3, 1, 7), "far": (4, 2, 7), "late": (0, 0, 7)}

    judge.withdrawn, judge.reports = "far", []
    assert engine.generate(ids, max_tokens=20, temperature=0).tokens == text[10:]
    assert judge.reports[0] == {"near": (3, 1, 4), "far": (2, 2, 4), "late": (0, 0, 4)}


class Ascending:
    """Each token is above the last."""

    active, last = True, -1

    def mask(self):
        return np.packbits(np.arange(256) > self.last, bitorder="little").view(np.uint32)

    def allows(self, tokens):
        rising = np.diff([self.last, *tokens]) > 0
        return int(np.logical_and.accumulate(rising).sum())

    def restrict(self, logits):
        raise AssertionError("the mask takes its place")

    def advance(self, token):
        self.last = token


def test_drafts_are_held_to_the_grammar(load, strategy):
    def guess(request):
        last = request.tokens[-1]
        return Proposal([last + 1, last + 2, 0, last + 3, last, last + 5], [-1, 0, 1, 2, -1, 0])

    bias = {token: -100 * token for token in range(256)}
    request = {"temperature": 0, "logit_bias": bias, "max_tokens": 31}
    engine = load(plugins=[strategy(guess)], **FIXED)
    result = engine.generate("x", constraint=Ascending(), **request)
    assert result.tokens == list(range(31))
    assert (result.timings["draft_n"], result.timings["draft_n_accepted"]) == (30, 20)


def test_accepted_tokens_add_nothing_to_the_time_of_verifying(load, prompt, strategy, monkeypatch):
    """Each token takes a guard one second, by a clock that otherwise stands still."""
    clock, reports = [0.0], []

    class Slow:
        def review(self, token):
            clock[0] += 1

        def advance(self, token, forced):
            pass

        def report(self):
            return {}

    asked = {"max_tokens": 13, "temperature": 0, "ignore_eos": True}
    text = [*prompt(20), *load().generate(prompt(20), **asked).tokens]
    right = strategy(lambda request: Proposal(text[len(request.tokens) :][:3]))
    watcher = SimpleNamespace(budget=lambda limit: limit, observe=reports.append)
    kind = ControllerType("watcher", "for tests", lambda settings: lambda: watcher, priority=99)
    engine = load(plugins=[right, SimpleNamespace(bee_controllers=hookimpl(lambda: [kind]))])
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    engine.generate(prompt(20), guards={"slow": Slow()}, **asked)
    assert [(each.accepted, each.verify_seconds) for each in reports] == [(3, 1), (3, 1)]
