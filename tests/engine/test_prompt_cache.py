import gguf
import pytest

GREEDY = {"max_tokens": 40, "temperature": 0}
LOSSY = {"cache_type_k": "q4_0", "cache_type_v": "q4_0", "ctx_size": 2048}


def converse(engine, cold, turns=5):
    """Chat with a client that rewrites each reply, and yield what each turn cost and added."""
    messages, previous = [{"role": "system", "content": "Be brief. " * 20}], 0
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Question {turn}: " + "why? " * 20})
        result = engine.generate(messages, **GREEDY)
        assert result.tokens == cold.generate(messages, cache_prompt=False, **GREEDY).tokens
        length = len(engine.prepare(messages))
        assert result.timings["cache_n"] + result.timings["prompt_n"] == length
        yield result.timings["prompt_n"], length - previous
        previous = len(engine.prepare(messages, add_generation_prompt=False)) - 1
        messages.append(
            {"role": "assistant", "content": f"<think>\nHm.\n</think>\n\nBecause {turn}."}
        )


@pytest.mark.parametrize("cache_ram", [0, -1])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_turn_costs_only_the_last_exchange(load, strategy, architecture, cache_ram):
    drafter = strategy(lambda request: None)  # It checks that its context comes back too.
    engine = load(architecture, [drafter], cache_ram=cache_ram, spec_dm_adaptive=False, **LOSSY)
    for evaluated, exchange in converse(engine, load(architecture, **LOSSY)):
        assert evaluated == exchange


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_reuse_survives_qwens_template(load, shared, architecture):
    reader = gguf.GGUFReader(shared / "fixtures" / f"{architecture}.gguf")
    options = {"chat_template": reader.fields["tokenizer.chat_template"].contents(), **LOSSY}
    engine = load(architecture, cache_ram=0, **options)
    for evaluated, exchange in converse(engine, load(architecture, **options)):
        assert evaluated == exchange


def test_a_continued_reply_is_not_read_again(load, prompt):
    engine, ids = load(**LOSSY), prompt(300)
    longer = [*ids, *engine.generate(ids, **GREEDY).tokens, 1, 2, 3]
    result = engine.generate(longer, **GREEDY)
    assert result.timings["prompt_n"] == 4
    assert result.tokens == load(**LOSSY).generate(longer, **GREEDY).tokens


def test_a_common_prefix_is_learnt_and_its_pages_are_shared(load, prompt, together):
    engine, cold = load(parallel=4, **LOSSY | {"ctx_size": 1024}), load(**LOSSY)
    prompts = [prompt(700) + prompt(30, seed) for seed in range(1, 7)]
    assert [engine.generate(ids, **GREEDY).timings["cache_n"] for ids in prompts[:2]] == [0, 0]
    # Four sequences of 770 tokens in a context of 1,024.
    for ids, result in zip(prompts[2:], together(engine, prompts[2:], **GREEDY), strict=True):
        assert result.timings["cache_n"] == 700
        assert result.tokens == cold.generate(ids, **GREEDY).tokens


def test_checkpoints_are_bounded(load, prompt):
    for options, most in (
        ({"cache_ram": 0}, 1),
        ({"ctx_checkpoints": 3}, 3),
        ({"ctx_checkpoints": 0}, 0),
    ):
        engine = load(**options)
        for seed in range(6):
            engine.generate(prompt(50, seed), max_tokens=1)
        assert engine.usage().checkpoints == most


def test_sequences_that_outgrow_the_pool_take_turns(load, prompt, together, caplog):
    options = LOSSY | {"ctx_size": 700, "backend": "reference"}
    prompts, request = [prompt(370, seed) for seed in range(3)], {"max_tokens": 160, "seed": 3}
    with caplog.at_level("INFO", "bee"):
        results = together(load(parallel=3, **options), prompts, **request)
    assert "context is full" in caplog.text
    cold = load(**options)
    assert [r.tokens for r in results] == [cold.generate(ids, **request).tokens for ids in prompts]


def test_a_long_prompt_does_not_stall_a_stream(load, prompt):
    engine = load(parallel=2)
    streaming = engine.submit("x", max_tokens=100)
    engine.step()
    long = engine.submit(prompt(640), max_tokens=1)
    while not long.done:
        engine.step()
    assert streaming.counters.predicted > 10
