"""Fifty greedy replies at each width of the verifying pass, against plain decoding."""

import numpy as np
import pytest

from bee_core import Engine

PROMPTS = [np.random.default_rng(n).integers(97, 101, 70 + n).tolist() for n in range(50)]
TOKENS = 24  # The longer prompts' replies cross the end of a page.


def describe_split(engine, prompt, plain, drafted):
    """A gap near 0 would mean a tie that rounding broke; a wide one, a wrong cache or mask."""
    at = next(n for n, pair in enumerate(zip(plain, drafted, strict=True)) if len(set(pair)) > 1)
    logits = engine.logits(prompt + plain[:at])[-1]
    return f"they part at token {at}, with a logit gap of {logits[plain[at]] - logits[drafted[at]]}"


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "cache"), [("qwen3", "f16"), ("qwen35", "q4_0")])
def test_fifty_prompts_at_widths_1_to_16(four_letters, architecture, cache):
    options = {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 0, "threads": 1}
    options |= {"spec_draft_model": four_letters(architecture, 0.2), "spec_dm_adaptive": False}
    with Engine.load(four_letters(architecture), backend="cpu", temperature=0, **options) as engine:
        for prompt in PROMPTS:
            plain, *others = (
                engine.generate(prompt, max_tokens=TOKENS, spec_draft_n_max=depth)
                for depth in range(16)
            )
            assert "draft_n" not in plain.timings
            for depth, result in enumerate(others, 1):
                assert result.timings["draft_n"] >= depth
                tokens = plain.tokens, result.tokens
                assert plain.tokens == result.tokens, describe_split(engine, prompt, *tokens)
