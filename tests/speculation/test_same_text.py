"""Speculation never changes the answer, whatever drafts and however many sequences run."""

import functools
import itertools

import numpy as np
import pytest

from bee_core import Engine

for plugin in ("spec_copyspec", "spec_ddtree", "control_adaptive", "kvquant_turbo"):
    pytest.importorskip(f"bee_{plugin}")

# Each reply crosses the end of a page, and with a tail of 32 starts to read that page encoded.
PROMPTS = [np.random.default_rng(n).integers(97, 101, n).tolist() for n in (110, 243, 97, 125)]
SAMPLING = [{"temperature": 0}, {"temperature": 1.2, "seed": 1}]
SAMPLING += [{"temperature": 0, "repeat_penalty": 1.3}, {"temperature": 0.7, "seed": 2}]
QUICK = [("qwen3", "f16", 1), ("qwen35", "turbo3", 4)]
SETUPS = {
    "copyspec": {"spec_type": "copyspec"},
    "draft": {"drafter": "model"},
    "draft, p_min, short memory": {"drafter": "model", "draft_p_min": 0.6, "ctx_size_draft": 48},
    "draft + ddtree": {"drafter": "model", "spec_branch_budget": 5},
    "dflash": {"drafter": "dflash"},
    "dflash + ddtree": {"drafter": "dflash", "tree_budget": 14, "spec_dflash_cross_ctx": 40},
    "dflash + copyspec": {"drafter": "dflash", "spec_type": "dflash,copyspec"},
    "copyspec + dflash + ddtree": {"drafter": "dflash", "spec_type": "copyspec,dflash,ddtree"},
    "copyspec + draft, fringe": {"drafter": "model", "spec_type": "copyspec", "by": "fringe"},
    "draft + ddtree, profit": {"drafter": "model", "spec_branch_budget": 4, "by": "profit"},
}


def load(path, cache="f16", **options):
    options |= {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 32}
    return Engine.load(path, backend="cpu", threads=1, ctx_size=1024, max_tokens=70, **options)


@functools.cache
def plain_replies(path, cache):
    with load(path, cache) as engine:
        return [engine.generate(p, **s).tokens for p, s in zip(PROMPTS, SAMPLING, strict=True)]


@pytest.fixture
def speculating(four_letters, random_dflash):
    def open_(architecture, setup, cache="f16", **more):
        options = SETUPS[setup] | more
        drafters = {"model": four_letters(architecture, 0.4), "dflash": random_dflash(architecture)}
        options["spec_draft_model"] = drafters.get(options.pop("drafter", None))
        options["spec_dm_controller"] = options.pop("by", "fixed")
        return load(four_letters(architecture), cache, spec_draft_n_max=6, **options)

    return open_


@pytest.mark.parametrize(
    ("architecture", "cache", "parallel"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in itertools.product(["qwen3", "qwen35"], ["f16", "turbo3"], [1, 4])
    ],
)
@pytest.mark.parametrize("setup", SETUPS)
def test_text_equals_plain_decoding(
    four_letters, speculating, setup, architecture, cache, parallel
):
    with speculating(architecture, setup, cache, parallel=parallel) as engine:
        streams = [engine.stream(p, **s) for p, s in zip(PROMPTS, SAMPLING, strict=True)]
        results = [stream.result for stream in streams]
    assert [each.tokens for each in results] == plain_replies(four_letters(architecture), cache)
    drafted = [each.timings.get("draft_n", 0) for each in results]
    accepted = [each.timings.get("draft_n_accepted", 0) for each in results]
    assert sum(drafted) > 0
    if "by" not in SETUPS[setup]:
        assert min(drafted) > 0
        assert 0 < sum(accepted) < sum(drafted)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
@pytest.mark.parametrize("setup", ["copyspec", "draft", "dflash + ddtree"])
def test_a_cached_prompt_drafts_as_a_cold_one_does(speculating, setup, architecture):
    def last_turn(**options):
        # Skipping old rows would renumber the rest, and RoPE then rounds in another way.
        options["spec_dflash_cross_ctx"] = 512
        with speculating(architecture, setup, temperature=0, **options) as engine:
            conversation = PROMPTS[1] + engine.generate(PROMPTS[1]).tokens + PROMPTS[0][:9]
            engine.generate(PROMPTS[2])
            result = engine.generate(conversation)
        counts = [result.timings[name] for name in ("draft_n", "draft_n_accepted", "cache_n")]
        return result.tokens, *counts

    *cached, reused = last_turn()
    *cold, _ = last_turn(cache_prompt=False)
    assert reused >= 200
    assert cached == cold


@pytest.mark.parametrize("setup", ["draft", "dflash"])
def test_branches_give_more_tokens_per_step(speculating, setup):
    def steps(name):
        with speculating("qwen3", name, temperature=0) as engine:
            return sum(engine.generate(prompt).timings["verify_steps"] for prompt in PROMPTS)

    assert steps(f"{setup} + ddtree") < 0.85 * steps(setup)
