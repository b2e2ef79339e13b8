"""Every request makes progress, no slot idles, and requests share what they can."""

from types import SimpleNamespace

import attrs
import pytest

from bee_core import hookimpl
from bee_core.contracts.backend import EXACT_PREFILL
from bee_core.engine.target import Target
from bee_core.testing.reference import REFERENCE

SMALL = {"layers": 1, "width": 32, "hidden": 32, "heads": 1, "kv_heads": 1, "head_dim": 32}


@pytest.fixture
def small(load, tiny):
    return lambda **options: load(tiny(**SMALL), **options)


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a target, the number of its replies and of its prompts."""
    seen, forward = [], Target.forward

    def counting(target, role, chunks):
        replies = sum(chunk.tree is not None for chunk in chunks)
        seen.append((replies, len(chunks) - replies))
        return forward(target, role, chunks)

    monkeypatch.setattr(Target, "forward", counting)
    return seen


def under_load(engine, generation, newcomer, clients):
    """Step until a generation is done, while clients keep asking. Returns how many were served."""
    others, served = [], 0
    while not generation.done:
        served += sum(each.done for each in others)
        others = [each for each in others if not each.done]
        while len(others) < clients:
            others.append(newcomer(served + len(others)))
        engine.step()
        assert served < 200
    return served


def test_a_long_prompt_and_a_run_of_short_ones_both_advance(small, prompt):
    engine = small(parallel=4, ctx_size=4096)
    long = engine.submit(prompt(2000), max_tokens=1)
    assert under_load(engine, long, lambda n: engine.submit(prompt(100, n + 1), max_tokens=4), 3)


def test_a_request_that_fits_overtakes_but_cannot_starve_one_that_does_not(small, prompt):
    engine, request = small(parallel=3, ctx_size=1024), {"seed": 1, "ignore_eos": True}
    first = engine.submit(prompt(600), max_tokens=60, **request)
    large = engine.submit(prompt(900, 1), max_tokens=5, **request)
    overtakers = []

    def newcomer(number):
        overtakers.append(engine.submit(prompt(300, 2 + number), max_tokens=100, **request))
        return overtakers[-1]

    newcomer(100)
    engine.step()
    assert (first.slot is None, large.slot is None, overtakers[0].slot is None) == (0, 1, 0)
    under_load(engine, large, newcomer, 2)
    assert not any(each.done for each in overtakers)
    while engine.step():
        pass
    alone = small().generate(prompt(300, 102), max_tokens=100, **request)
    assert overtakers[0].result.tokens == alone.tokens


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
@pytest.mark.parametrize("cache_ram", [0, -1])
def test_choices_share_one_prefill_and_its_pages(load, prompt, architecture, cache_ram):
    engine, cold = (
        load(architecture, parallel=4, ctx_size=1152, cache_ram=cache_ram),
        load(architecture),
    )
    choices = [engine.submit(prompt(600), max_tokens=8, seed=seed) for seed in range(6)]
    most = 0
    while engine.step():
        most = max(most, engine.usage().running)
    assert most == 4
    assert [each.counters.evaluated for each in choices] == [600, 1, 1, 1, 1, 1]
    for seed, choice in enumerate(choices):
        assert choice.result.tokens == cold.generate(prompt(600), max_tokens=8, seed=seed).tokens


def test_a_choice_goes_on_when_the_one_that_it_waits_for_is_cancelled(small, prompt):
    engine = small(parallel=2, ubatch_size=64)
    first, second = (engine.submit(prompt(500), max_tokens=3) for _ in range(2))
    engine.step()
    first.cancel()
    while engine.step():
        pass
    assert len(second.result.tokens) == 3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_prompts_share_the_passes_of_replies(load, prompt, together, passes, backend, architecture):
    options, request = {"backend": backend, "cache_type_k": "q8_0"}, {"max_tokens": 9, "seed": 2}
    prompts = [prompt(length, length) for length in (5, 12, 20, 300)]
    results = together(load(architecture, parallel=4, **options), prompts, **request)
    assert any(replies and prompts for replies, prompts in passes)
    assert any(prompts > 1 for _, prompts in passes)
    alone = load(architecture, **options)
    assert [r.tokens for r in results] == [alone.generate(p, **request).tokens for p in prompts]


def test_scoring_does_not_stall_a_stream(small, prompt):
    engine = small(parallel=2)
    streaming = engine.submit("x", max_tokens=100, ignore_eos=True)
    engine.step()
    assert (engine.logits(prompt(640), first=600) == small().logits(prompt(640))[600:]).all()
    assert streaming.counters.predicted > 10


def test_load_never_chooses_a_prompts_kernels(small, prompt, together, monkeypatch):
    """Where prefill has its own arithmetic, as on a GPU, that would change the text."""
    inexact = attrs.evolve(REFERENCE, name="inexact", features=REFERENCE.features - {EXACT_PREFILL})
    plugin = SimpleNamespace(bee_backends=hookimpl(lambda: [inexact]))
    forward, alone = Target.forward, []

    def noting(target, role, chunks):
        if role == "prefill":
            alone.append((chunks[0].start, *chunks[0].tokens))
        return forward(target, role, chunks)

    monkeypatch.setattr(Target, "forward", noting)
    prompts = [prompt(length, length) for length in (40, 1100, 500, 700)]
    found = []
    for parallel in (1, 4):
        options = {"parallel": parallel, "ubatch_size": 300, "ctx_size": 4096}
        engine = small(plugins=[plugin], backend="inexact", **options)
        together(engine, prompts, max_tokens=3)
        found.append(sorted(alone))
        alone.clear()
    assert found[0] == found[1]
    assert sorted(each[0] for each in found[0]) == [0, 0, 300, 300, 600]
