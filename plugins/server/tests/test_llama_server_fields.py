"""Fields that only llama-server's own clients send or read."""

import time

from bee_core.testing.tiny_models import write_tiny_model


def test_a_prompt_may_be_an_object(client):
    plain, wrapped = client.ask(
        "/completion", prompt=["a bee", {"prompt_string": "a bee"}], n_predict=4, temperature=0
    )
    assert (wrapped["prompt"], wrapped["content"]) == (plain["prompt"], plain["content"])
    pictured = {"prompt_string": "a bee", "multimodal_data": ["AAAA"]}
    assert "/v1/chat/completions" in client.refusal("/completion", prompt=pictured)
    assert "prompt.prompt_string" in client.refusal("/completion", prompt={})


def test_verbose_shows_the_prompt_that_the_model_read(client):
    messages = [{"role": "user", "content": "Hi"}]
    shown = client.chat(verbose=True, script="Hello", response_fields=[5])["__verbose"]
    assert shown["prompt"] == client.ask("/apply-template", messages=messages)["prompt"]
    assert shown["content"] == "Hello"
    assert "__verbose" not in client.chat(script="Hello")


def test_ignore_eos_is_reported_as_a_ban(client):
    reply = client.ask("/completion", prompt="a", n_predict=1, ignore_eos=True)
    bans = [{"token": token, "bias": None} for token in sorted(client.engine.vocabulary.end_tokens)]
    assert reply["generation_settings"]["logit_bias"] == bans


def test_a_tool_result_may_refer_to_a_tool(client):
    found = {"role": "tool", "content": [{"type": "tool_reference", "name": "buy_honey"}]}
    messages = [{"role": "user", "content": "Hi"}, found]
    assert "buy_honey" in client.ask("/apply-template", messages=messages)["prompt"]


def test_a_template_may_need_functions_and_the_date(embedded):
    source = "{{ functions + datetime }}{% for each in messages %}|{{ each.content }}{% endfor %}"
    prompt = embedded(source).render([{"role": "user", "content": "Hi"}])
    assert prompt == time.strftime("%b %d %Y|Hi")


def test_the_first_progress_report_is_of_the_cache_alone(client):
    fields = {"stream": True, "return_progress": True, "n_predict": 2, "cache_prompt": False}
    first, *_, last = client.ask("/completion", prompt="x" * 100, **fields)
    names = ("prompt_n", "prompt_ms", "predicted_n")
    assert [first["timings"][name] for name in names] == [0, 0, 0]
    assert last["timings"]["prompt_n"] == 100


def test_responses_stream_their_timings(client):
    events = client.ask(
        "/v1/responses", input="Hi", script="Hello", stream=True, timings_per_token=True
    )
    deltas = [each for each in events if each["type"] == "response.output_text.delta"]
    assert deltas
    assert all(each["timings"]["predicted_n"] for each in deltas)
    assert events[-1]["timings"] == events[-1]["response"]["timings"]


def test_metrics_count_what_is_embedded(start, tmp_path):
    model = write_tiny_model(
        tmp_path / "m.gguf", "qwen3", width=64, metadata={"qwen3.pooling_type": 3}
    )
    client = start("--metrics", model=model)
    count = client.ask("/v1/embeddings", input=["one bee", "the other"])["usage"]["prompt_tokens"]
    assert f"llamacpp:prompt_tokens_total {count}.0" in client.get("/metrics").text.splitlines()
    assert "too large" in client.refusal("/v1/embeddings", input="ab" * 3000)
