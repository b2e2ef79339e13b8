import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bee_core import BeeError, ContextOverflowError, Generation, RequestError
from bee_core.contracts.steering import Intervention


class Script:
    """A guard that makes the model say `tokens`."""

    def __init__(self, tokens):
        self.tokens = tuple(tokens)

    def review(self, token):
        tokens, self.tokens = self.tokens, ()
        return Intervention(force=tokens) if tokens else Intervention(stop="script_over")

    def advance(self, token, forced):
        assert forced

    def report(self):
        return {"said": True}


def saying(tokens):
    return {"guards": {"script": Script(tokens)}}


@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "qwen35", "qwen35moe"])
def test_golden_models(load, shared, name):
    golden = np.load(shared / "fixtures" / f"{name}.npz")
    engine = load(shared / "fixtures" / f"{name}.gguf")
    assert np.abs(engine.logits(golden["tokens"]) - golden["logits"]).max() < 0.05
    result = engine.generate(str(golden["prompt"]), max_tokens=16, temperature=0)
    assert result.tokens == golden["greedy_tokens"].tolist()


def test_greedy_tokens_are_the_argmax_of_one_pass(load, prompt):
    engine, ids = load(cache_type_k="q8_0", cache_type_v="q4_0"), prompt(240)
    tokens = engine.generate(ids, max_tokens=160, temperature=0).tokens
    assert engine.logits(ids + tokens, first=239)[:-1].argmax(axis=1).tolist() == tokens


def test_stream_gives_the_same_reply_in_pieces(load):
    engine = load()
    chat = [{"role": "user", "content": "Hello"}]
    stream = engine.stream(chat, max_tokens=30, seed=5)
    pieces = list(stream)
    whole = engine.generate(engine.render(chat), max_tokens=30, seed=5)
    assert "".join(piece.text for piece in pieces) == stream.result.text == whole.text
    assert [piece.token for piece in pieces] == whole.tokens
    assert whole.tokens != engine.generate(chat, max_tokens=30, seed=6).tokens


def test_characters_arrive_whole(load):
    text = "naïve 🐝 蜜蜂"
    pieces = list(load().stream("x", **saying(text.encode())))
    assert [piece.text for piece in pieces if piece.text] == list(text)


def test_a_stop_string_ends_the_reply_and_is_left_out(load):
    result = load().generate("x", stop=["END", "zz"], **saying(b"one EN two END three"))
    assert (result.text, result.stop_type, result.stopping_word) == ("one EN two ", "word", "END")


def test_text_held_back_for_a_stop_string_is_not_lost(load):
    engine = load()
    limited = engine.generate("x", stop="END", max_tokens=4, **saying(b"a END"))
    assert (limited.text, limited.stop_detail) == ("a EN", "token_limit")
    stream = engine.stream("x", stop="END", **saying(b"a EN"))
    assert "".join(piece.text for piece in stream) == "a EN"
    assert (stream.result.stop_detail, stream.result.reports["script"]) == (
        "script_over",
        {"said": True},
    )


def test_an_end_token_ends_the_reply(load):
    engine = load()
    result = engine.generate("x", **saying([*b"hi", engine.vocabulary.eos, *b"more"]))
    assert (result.text, result.stop_type) == ("hi", "eos")
    assert result.tokens == [*b"hi", engine.vocabulary.eos]


def test_context_limits(load, prompt):
    engine = load(ctx_size=300, backend="reference")
    result = engine.generate(prompt(290))
    assert (len(result.tokens), result.stop_detail) == (10, "context_full")
    assert engine.generate(prompt(20), max_tokens=0).tokens == []
    assert engine.logits(prompt(300)).shape == (300, engine.vocabulary_size)
    with pytest.raises(ContextOverflowError, match=r"300.*300.*--ctx-size"):
        engine.generate(prompt(300))


@pytest.mark.parametrize(
    ("given", "options", "named"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, 99999], {}, "99999"),
        ([-1], {}, "-1"),
        ([1.5], {}, "token ids"),
        (None, {}, "token ids"),
        ([[1], [2, 3]], {}, "token ids"),
        ([{"content": "x"}], {}, "role"),
        ([{"role": "user", "content": 3}], {}, "content"),
        ([{"role": "user", "content": [{"type": "image", "image": b""}]}], {}, "--mmproj"),
        ("x", {"temperature": "warm"}, "temperature.*warm"),
        ("x", {"top_p": 2}, "top_p.*at most 1"),
        ("x", {"max_tokens": 1.5}, "whole number"),
        ("x", {"temprature": 1}, "Did you mean temperature"),
        ("x", {"logit_bias": {99999: 1}}, "99999"),
        ("x", {"top_logprobs": -1}, "top_logprobs"),
    ],
)
def test_bad_requests_are_named_and_do_no_harm(load, given, options, named):
    engine = load()
    with pytest.raises(RequestError, match=named):
        engine.generate(given, **options)
    assert len(engine.generate("x", max_tokens=2).tokens) == 2


def test_logprobs_are_the_models_own(load, prompt):
    engine, ids = load(), prompt(10)
    pieces = list(engine.stream(ids, max_tokens=5, seed=1, top_logprobs=3, repeat_penalty=1.5))
    logits = engine.logits(ids + [piece.token for piece in pieces])[9:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for piece, row in zip(pieces, expected, strict=True):
        assert piece.logprob == pytest.approx(row[piece.token], abs=1e-5)
        assert [token for token, _ in piece.top_logprobs] == np.argsort(-row)[:3].tolist()


def test_timings_count_what_happened(load, prompt):
    timings = load().generate(prompt(40), max_tokens=9).timings
    counts = {
        name: timings[name] for name in ("cache_n", "prompt_n", "predicted_n", "verify_steps")
    }
    assert counts == {"cache_n": 0, "prompt_n": 40, "predicted_n": 9, "verify_steps": 8}
    assert timings["predicted_per_second"] == pytest.approx(8000 / timings["predicted_ms"])
    assert "draft_n" not in timings


def test_leaving_a_stream_frees_its_slot(load):
    engine = load()
    for _ in engine.stream("x"):
        break
    engine.stream("never read")
    assert engine.generate("y", max_tokens=3).timings["predicted_n"] == 3
    assert not engine.step()


def test_threads_share_an_engine(load, prompt):
    engine = load(parallel=3)
    prompts = [prompt(30 + 40 * seed, seed) for seed in range(6)]

    def answer(ids):
        return engine.generate(ids, max_tokens=40, seed=1).tokens, engine.logits(ids)[-1].tolist()

    alone = [answer(ids) for ids in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, prompts)) == alone


def test_a_request_that_arrives_while_the_engine_closes_is_refused(load, monkeypatch):
    engine, make = load(), Generation.__init__

    def closed_meanwhile(*arguments, **keywords):
        engine.close()
        make(*arguments, **keywords)

    monkeypatch.setattr(Generation, "__init__", closed_meanwhile)
    with pytest.raises(BeeError, match="closed"):
        engine.submit("x")


def test_closing_ends_a_reply_on_another_thread(load):
    engine, started = load(ctx_size=4096), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.generate, "x", listener=lambda generation: started.set())
        started.wait()
        engine.close()
        assert reply.result().stop_type == "cancelled"
    with pytest.raises(BeeError, match="closed"):
        engine.generate("x")


def test_the_library_prints_nothing(load, capfd, caplog):
    with caplog.at_level(logging.INFO, "bee"):
        load(ctx_size=8192).generate("x", max_tokens=2)
    assert capfd.readouterr() == ("", "")
    assert "beyond the trained 4096" in caplog.text


def test_an_option_of_the_engine_is_not_a_requests(load):
    with pytest.raises(RequestError, match=r"ctx_size.*Engine\.load"):
        load().generate("Hi", ctx_size=64)


def test_a_prompt_that_another_model_prepared_is_refused(load, tiny):
    prompt = load(tiny(vocabulary=1000)).prepare([999])
    with pytest.raises(RequestError, match="another model"):
        load().generate(prompt)


def test_an_overflow_survives_the_way_back_from_a_worker_process():
    copy = pickle.loads(pickle.dumps(ContextOverflowError(900, 512)))
    assert (copy.prompt_tokens, copy.context_tokens) == (900, 512)
    assert "900 tokens" in str(copy)


def test_a_guard_that_forces_an_unknown_token_fails_its_own_request_alone(load):
    engine = load(parallel=2)
    faulty = engine.submit("a", guards={"script": Script([1, 2, 3, 10**6, 4])})
    assert len(engine.generate("b", max_tokens=12).tokens) == 12
    assert "unknown tokens" in str(faulty.error)
