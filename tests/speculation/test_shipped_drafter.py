"""The drafter that ships, with its real target. A slip in DFlash shows only as low acceptance."""

from pathlib import Path

import pytest

from bee_core import BeeError, Engine
from bee_core.loading.hub import fetch_model

ROOT = Path(__file__).resolve().parents[2]
DRAFTER = ROOT / "plugins/spec_dflash/drafters/smollm2-135m-instruct.gguf"
QUESTIONS = [
    "A baker sells 14 loaves a day at $3 each. How much does she earn in 6 days?",
    "Omar has 45 stamps and gives a third of them away. How many are left?",
    "Write a Python function that counts the words in a string.",
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target():
    try:
        return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    except BeeError as error:
        pytest.skip(f"needs a download: {error}")


@pytest.mark.parametrize("cache", ["f16", "turbo3"])
def test_it_is_often_right_and_leaves_the_text_alone(target, cache):
    def answer(**options):
        options |= {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 16}
        with Engine.load(target, ctx_size=512, spec_dm_adaptive=False, **options) as engine:
            chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
            results = [engine.generate(chat, temperature=0, max_tokens=128) for chat in chats]
        steps = sum(result.timings["verify_steps"] for result in results)
        return [r.tokens for r in results], sum(len(r.tokens) - 1 for r in results) / steps

    plain, _ = answer()
    chained, by_chain = answer(spec_draft_model=DRAFTER)
    branched, by_tree = answer(spec_draft_model=DRAFTER, spec_branch_budget=16)
    assert plain == chained == branched
    assert 3 < by_chain < by_tree
