"""Recorded exchanges with llama-server: our replies have every field that its replies have."""

import json
import re
import threading
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bee_core import hookimpl
from bee_core.contracts.strategy import Budget, StrategyPlan, StrategyType

# Each of these has a test of its own.
APART = ("health_loading", "wrong_key", "metrics", "slots", "dflash")


@pytest.fixture(scope="module")
def samples(shared):
    samples = json.loads((shared / "reference" / "wire-samples.json").read_text())
    for sample in samples:
        if isinstance(request := sample["request"], dict) and "logit_bias" in request:
            request["logit_bias"] = [pair for pair in request["logit_bias"] if pair != "..."]
    by_name = {sample["name"]: sample for sample in samples}
    by_name["context_overflow"]["request"]["messages"][0]["content"] = "word " * 3000
    return by_name


@pytest.fixture(scope="module")
def golden(shared, shared_server):
    return lambda name: shared_server("-m", shared / "fixtures" / name, "-c", 2048, "--metrics")


def send(client, sample, **more):
    body = sample["request"]
    if isinstance(body, str):
        return client.post(sample["path"], content=body.replace("\\xff", "\xff").encode("latin-1"))
    return client.request(sample["method"], sample["path"], json=body | more if body else body)


def missing(theirs, ours, path=""):
    """The paths of their fields that we lack, or give another type."""
    if theirs == "..." or theirs is None:
        return []
    numbers = {type(theirs), type(ours)} <= {int, float}
    if type(theirs) is not type(ours) and not numbers:
        return [path]
    if isinstance(theirs, dict):
        lacking = [f"{path}/{key}" for key in theirs if key not in ours]
        shared = [key for key in theirs if key in ours]
        return lacking + [
            p for key in shared for p in missing(theirs[key], ours[key], f"{path}/{key}")
        ]
    if isinstance(theirs, list):  # Each of their items has its like among ours.
        likes = ([missing(item, mine, path) for mine in ours] or [[path]] for item in theirs)
        return [fault for faults in likes for fault in min(faults, key=len)]
    return []


def check(client, sample, **more):
    reply = send(client, sample, **more)
    assert reply.status_code == sample["status"], (sample["name"], reply.text)
    if "events" not in sample:
        assert not missing(sample["response"], reply.json()), sample["name"]
        if "error" in sample["response"]:
            assert reply.json()["error"]["type"] == sample["response"]["error"]["type"]
        return reply.json()
    theirs, ours = [event["data"] for event in sample["events"]], client.events(reply)
    assert not missing(theirs, ours), sample["name"]
    assert not missing(theirs[-1], ours[-1]), sample["name"]
    names = [event["event"] for event in sample["events"] if "event" in event]
    assert [*dict.fromkeys(re.findall("^event: (.*)", reply.text, re.M))] == [*dict.fromkeys(names)]
    return ours


def test_every_sample_has_its_fields(samples, golden):
    pytest.importorskip("bee_guard_reasoning")
    pytest.importorskip("bee_control_adaptive")
    # What these show depends on the model's own words, so the golden model is given some.
    extra = {
        "native_completion": {"script": " Paris."},
        "detokenize": {"tokens": [1, 2]},
    }
    for name, sample in samples.items():
        if name in APART or name.startswith("defect_"):
            continue
        model = "qwen35-split.gguf" if name == "chat_reasoning" else "qwen3.gguf"
        more = extra.get(name, {} if "tool" in name or "schema" in name else {"script": "abcdefg"})
        check(golden(model), sample, **more)


@pytest.mark.slow
def test_smollm2_gives_the_recorded_words(samples, smol):
    def message(reply):
        return reply["choices"][0]["message"]["content"]

    for name in (
        "tokenize",
        "tokenize_pieces",
        "detokenize",
        "apply_template",
        "anthropic_count_tokens",
    ):
        assert check(smol, samples[name]) == samples[name]["response"]
    assert message(check(smol, samples["chat"])) == "The capital of"
    assert json.loads(message(check(smol, samples["chat_json_schema"]))) == {"city": "Paris"}
    native = check(smol, samples["native_completion"])
    assert (native["content"], native["tokens"]) == (" Paris", [7042, 30])
    (first,) = check(smol, samples["chat_logprobs"])["choices"][0]["logprobs"]["content"]
    assert [top["token"] for top in first["top_logprobs"]] == ["The", "Paris"]
    assert first["logprob"] == pytest.approx(-0.217, abs=0.05)
    copy = samples["defect_copyspec"]
    plain = send(smol, copy, **{"speculative.n_max": 0}).json()
    assert message(send(smol, copy).json()) == message(plain)
    assert message(plain).startswith("The quick brown fox jumps over the lazy dog")
    stopped = send(smol, samples["defect_anthropic_stop_sequence"]).json()
    assert (stopped["stop_reason"], stopped["content"][0]["text"]) == (
        "stop_sequence",
        "The capital of",
    )


def test_slots_and_metrics(samples, golden):
    client = golden("qwen3.gguf")
    before = client.get("/metrics").text
    client.chat(max_tokens=3, ignore_eos=True)
    after = client.get("/metrics").text
    assert len(check(client, samples["slots"])) == 4

    def values(page):
        families = text_string_to_metric_families(page)
        return {sample.name: sample.value for family in families for sample in family.samples}

    assert set(re.findall(r"^llamacpp:\w+", samples["metrics"]["response"], re.M)) <= set(
        values(after)
    )
    name = "llamacpp:tokens_predicted_total"
    assert values(after)[name] - values(before)[name] == 3


def test_health_while_loading_and_a_wrong_key(samples, start):
    loaded = threading.Event()

    class SlowToLoad:
        @hookimpl
        def bee_strategies(self):
            plan = StrategyPlan(lambda runner: loaded.wait() and Mock(), Budget(0))
            return [StrategyType("slow", "", lambda context: plan)]

    client = start("--spec-type", "slow", "--api-key", "k", plugins=[SlowToLoad()], wait=False)
    try:
        for name in ("health_loading", "wrong_key"):
            assert check(client, samples[name]) == samples[name]["response"]
    finally:
        loaded.set()


def test_dflash(samples, shared, golden, start):
    pytest.importorskip("bee_spec_dflash")
    drafter = shared / "fixtures" / "dflash-qwen3" / "bee.gguf"
    flags = ("--spec-type", "dflash", "-md", drafter, "-c", 512, "--no-spec-dm-adaptive")
    drafted = check(start(*flags, model=shared / "fixtures" / "qwen3.gguf"), samples["dflash"])
    assert drafted["choices"] == send(golden("qwen3.gguf"), samples["dflash"]).json()["choices"]


def test_the_peers_defects_are_answered_properly(samples, golden):
    defects = {name[7:]: each for name, each in samples.items() if name.startswith("defect_")}
    client = golden("qwen3.gguf")

    def answer(name, **more):
        return send(client, defects.pop(name), **more).json()

    for name in ("bad_json", "invalid_utf8", "empty_messages", "template_error", "bad_grammar"):
        assert (
            answer(name)["error"].items() >= {"code": 400, "type": "invalid_request_error"}.items()
        )
    error = answer("anthropic_error")
    assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")
    stopped = answer("anthropic_stop_sequence", script="of France", max_tokens=20)
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", " France")
    (call,) = answer("named_tool_choice")["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    broken = answer("invalid_utf8_output", logit_bias=[[client.engine.tokenize("🐝")[-1], 100]])
    assert broken["choices"][0]["message"]["content"] == "\ufffd" * 3
    assert list(defects) == ["copyspec"]  # It needs SmolLM2.
