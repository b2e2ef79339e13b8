"""Each family's golden files, on every backend: logits, greedy runs, token ids and trees."""

import json
from itertools import cycle

import numpy as np
import pytest

from bee_core import Engine
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.negotiation import describe
from bee_core.plugins.registry import Registry
from bee_core.testing.driver import drive, installed
from bee_core.testing.reference import REFERENCE
from bee_core.text.tokenizer import Tokenizer

# Each file, and the tokens that end its replies.
QWEN_ENDS = "<|im_end|> <|endoftext|>"
FAMILIES = {
    "gemma3": "<eos> <end_of_turn>",
    "gemma4": "<eos> <turn|> <|tool_response>",
    "gemma4-moe": "<eos> <turn|> <|tool_response>",
    "gemma4-e2b": "<eos> <turn|> <|tool_response>",
    "glm4moe": "<|endoftext|> <|user|> <|observation|>",
    "gpt-oss": "<|return|> <|call|> <|endoftext|>",
    "granite": "<|end_of_text|>",
    "mistral3": "</s>",
    "phi3": "<|end|> <|endoftext|>",
    "smollm3": "<|im_end|> <|end_of_text|>",
    "qwen35-hadamard": QWEN_ENDS,
    "qwen35-hadamard-pq2_0": QWEN_ENDS,
    "qwen35-hadamard-ptq1_0": QWEN_ENDS,
}
# On logits of deviation 2.5, with float16 activations and cache.
TOLERANCE = 0.05
# Quantised weights meet 8-bit activations. With its inputs rounded so, the NumPy reference is
# itself 0.33 off on the ternary files.
QUANTISED_TOLERANCE = {"MXFP4": 0.2, "PQ2_0": 0.5, "PTQ1_0": 0.5}
WINDOW = 24  # Of every sliding layer in these files.
TREE = [-1, 0, 0, 2, 1, 3, 5, 5, 7]  # Each row's parent.
PATH = [0, 2, 3, 5, 7, 8]


class Golden:
    def __init__(self, shared, name):
        folder = shared / "fixtures/families"
        self.path = folder / f"{name}.gguf"
        self.file = open_gguf(self.path)
        self.arrays = dict(np.load(folder / f"{name.split('-p')[0]}.npz"))
        types = {weight.type for weight in self.file.weights.values()}
        self.tolerance = max(QUANTISED_TOLERANCE.get(name, TOLERANCE) for name in types)

    def graph(self, context=1024):
        return describe(installed(), self.file, installed().settings(ctx_size=context)).graph


class Runner:
    """One backend, for a driver or for a whole engine."""

    def __init__(self, backend):
        self.backend = backend
        self.registry = Registry.discover()
        self.registry.backends[backend.name] = backend

    def drive(self, graph, **options):
        settings = self.registry.settings(threads=1)
        return drive(self.backend, graph, settings=settings, prefill_rows=256, **options)

    def engine(self, path, **options):
        options = {"ctx_size": 1024, "threads": 1, "backend": self.backend.name, **options}
        return Engine(self.registry.settings(model=str(path), **options), self.registry)


@pytest.fixture(params=FAMILIES)
def golden(request, shared):
    return Golden(shared, request.param)


@pytest.fixture
def runner(each_backend):
    return Runner(each_backend)


@pytest.mark.parametrize("name", FAMILIES)
def test_token_ids_and_stop_tokens(shared, name):
    golden = Golden(shared, name)
    tokenizer = Tokenizer(golden.file, installed())
    for text, tokens in json.loads(str(golden.arrays["tokenizer_cases"])):
        assert tokenizer.encode(text, add_special=False) == tokens, text
    assert tokenizer.encode(str(golden.arrays["prompt"])) == golden.arrays["prompt_tokens"].tolist()
    chat = tokenizer.encode(str(golden.arrays["chat_text"]), add_special=False)
    assert chat == golden.arrays["tokens"][: golden.arrays["chat_len"]].tolist()
    ends = {tokenizer.decode([token], special=True) for token in tokenizer.end_tokens}
    assert ends == set(FAMILIES[name].split())


def test_logits_in_one_pass_in_chunks_and_token_by_token(golden, runner):
    tokens, wanted = golden.arrays["tokens"], golden.arrays["logits"]
    with runner.drive(golden.graph()) as driver:
        np.testing.assert_allclose(driver.prefill(tokens), wanted, atol=golden.tolerance, rtol=0)
        driver.reset()
        chunks = driver.prefill(tokens, chunk=23)
        np.testing.assert_allclose(chunks, wanted, atol=golden.tolerance, rtol=0)
        driver.reset()
        single = driver.decode(tokens[: 2 * WINDOW])
        np.testing.assert_allclose(single, wanted[: 2 * WINDOW], atol=golden.tolerance, rtol=0)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35-hadamard-pq2_0", "qwen35-hadamard-ptq1_0"])
def test_quantised_files_are_close_with_unrounded_activations(shared, name):
    golden = Golden(shared, name)
    with drive(REFERENCE, golden.graph()) as driver:
        logits = driver.prefill(golden.arrays["tokens"])
    np.testing.assert_allclose(logits, golden.arrays["logits"], atol=0.02, rtol=0)


def test_greedy_run(golden, runner):
    wanted = golden.arrays["greedy_tokens"].tolist()
    with runner.engine(golden.path) as engine:
        prompt = str(golden.arrays["prompt"])
        result = engine.generate(prompt, max_tokens=len(wanted), temperature=0)
    assert list(result.tokens) == wanted


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4-vl"])
def test_logits_after_an_image(shared, runner, name):
    golden = Golden(shared, name)
    chat = json.loads(str(golden.arrays["chat_messages"]))
    chat[0]["content"][1]["image"] = shared / "fixtures/image.png"
    projector = {"mmproj": str(golden.path.with_stem(f"{name}-mmproj")), "image_max_tokens": 70}
    thinking = "off" if name == "gemma4-vl" else "on"  # As it was when each was recorded.
    with runner.engine(golden.path, reasoning=thinking, **projector) as engine:
        logits = engine.logits(chat, first=len(golden.arrays["tokens"]) - 16)
    np.testing.assert_allclose(logits, golden.arrays["logits"][-16:], atol=TOLERANCE, rtol=0)


def test_trees_equal_plain_decoding(golden, runner):
    """Across the window's edge; then, after a restored checkpoint, across that of a page."""
    tokens = np.resize(golden.arrays["tokens"], 160)

    def compare(driver):
        start, checkpoint = driver.length(), driver.save()
        rows = tokens[start : start + len(TREE)]
        plain = driver.decode([*rows[PATH], 7])
        driver.restore(checkpoint)
        np.testing.assert_array_equal(driver.draft(rows, TREE)[PATH], plain[:-1])
        driver.commit({0: PATH})
        np.testing.assert_array_equal(driver.decode([7]), plain[-1:])

    with runner.drive(golden.graph(), keys="q8_0", values="q8_0", tail=8) as driver:
        driver.prefill(tokens[: WINDOW - 3])
        compare(driver)
        driver.prefill(tokens[driver.length() : 133])
        compare(driver)


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "name"), list(zip(installed().codecs, cycle(FAMILIES))))
def test_speculation_and_prompt_reuse_keep_the_text(shared, codec, name):
    """The cache types take the families in turn."""
    golden, runner = Golden(shared, name), Runner(installed().backends["cpu"])
    prompt = np.resize(golden.arrays["tokens"], 160).tolist()
    request = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    cache = {"cache_type_k": codec, "cache_type_v": codec, "kv_tail_tokens": 8}
    with runner.engine(golden.path, **cache) as engine:
        plain = engine.generate(prompt, **request).tokens
    drafting = {"spec_draft_model": str(golden.path), "spec_dm_adaptive": False}
    with runner.engine(golden.path, **cache, **drafting) as engine:
        drafted, again = engine.generate(prompt, **request), engine.generate(prompt, **request)
    assert drafted.tokens == again.tokens == plain
    assert drafted.timings["draft_n_accepted"] > 0 and again.timings["cache_n"] > 0


def test_phi_takes_its_long_factors_in_a_long_context(shared):
    golden = Golden(shared, "phi3")
    with Runner(installed().backends["cpu"]).drive(golden.graph(context=8192)) as driver:
        logits = driver.prefill(golden.arrays["tokens"])
    np.testing.assert_allclose(logits, golden.arrays["logits_long"], atol=TOLERANCE, rtol=0)
