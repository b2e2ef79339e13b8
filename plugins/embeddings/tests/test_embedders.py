"""Vectors and scores against transformers', through conversion and `Engine`."""

import contextlib
import functools
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from bee_core import Engine, ModelError, RequestError
from bee_core.cli.main import main
from bee_core.loading.convert import convert
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.registry import Registry
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import write_tiny_model

cases = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("encoder_cases.py"))))
RECORDED = dict(np.load(cases.RECORDING))
TEXTS, QUERY = cases.TEXTS, cases.QUERY


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def write(case):
        folder = cases.write_checkpoint(tmp_path_factory.mktemp(case) / "checkpoint", case)
        convert(folder, folder / "model.gguf", "F32")
        return folder / "model.gguf"

    return write


@pytest.fixture
def load():
    with contextlib.ExitStack() as stack:
        yield lambda path=None, **options: stack.enter_context(
            Engine.load(path, **{"backend": "cpu", "threads": 1} | options)
        )


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def ids_of(engine):
    return [token for text in TEXTS for token in engine.tokenize(text)]


@pytest.mark.parametrize("case", cases.CASES)
def test_an_encoder_answers_as_in_transformers(converted, case, each_backend):
    registry = Registry.discover()
    for backend in (each_backend, REFERENCE):
        registry.backends[backend.name] = backend
        settings = registry.settings(model=converted(case), backend=backend.name, threads=1)
        with Engine(settings, registry) as engine:
            check_against_recording(engine, case)


def check_against_recording(engine, case):
    assert ids_of(engine) == RECORDED[f"{case}.ids"].tolist()
    if case == "bert":
        got = engine.embed(TEXTS, normalize=False)
        np.testing.assert_allclose(engine.embed(TEXTS), unit(got), atol=1e-6)
    else:
        got = engine.rerank(QUERY, TEXTS)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, RECORDED[case], atol=0.01)  # Keys and values are float16.


@pytest.mark.slow
@pytest.mark.parametrize("repository", cases.PUBLISHED)
def test_a_published_model_answers_as_in_transformers(load, repository):
    engine, name = load(hf_repo=f"{repository}:F16"), repository.rpartition("/")[2]
    assert ids_of(engine) == RECORDED[f"{name}.ids"].tolist()
    if engine.embedder.pooling == "rank":
        np.testing.assert_allclose(engine.rerank(QUERY, TEXTS), RECORDED[name], atol=0.05)
    else:
        assert (engine.embed(TEXTS) * unit(RECORDED[name])).sum(1).min() >= 0.9999


def test_a_vector_does_not_depend_on_its_batch(converted, load):
    engine = load(converted("bert"))
    texts = [" ".join("honey bee"[: 1 + n % 9] for _ in range(1 + n % 13)) for n in range(50)]
    alone = np.concatenate([engine.embed([text]) for text in texts])
    np.testing.assert_array_equal(engine.embed(texts), alone)
    np.testing.assert_array_equal(engine.embed([engine.tokenize(texts[3])]), alone[3:4])
    assert engine.embed([]).shape == (0, cases.WIDTH)


def test_each_pooling_is_taken_from_the_same_states(converted, load):
    def embed(pooling):
        return load(converted("bert"), pooling=pooling).embed(TEXTS[:1], normalize=False)

    states = embed("none")
    for pooling, expected in {"cls": states[0], "last": states[-1], "mean": states.mean(0)}.items():
        np.testing.assert_allclose(embed(pooling)[0], expected, atol=1e-6)


def test_a_long_text_is_cut_only_on_request(converted, load):
    engine, long = load(converted("bert"), ctx_size=32768), "x " * 500
    with pytest.raises(RequestError, match=r"502 tokens.*160.*truncate"):
        engine.embed([long])
    np.testing.assert_array_equal(engine.embed([long], truncate=True), engine.embed(["x " * 158]))


def test_a_separator_in_a_query_is_text(converted, load):
    reranker = load(converted("bert-reranker")).embedder
    assert reranker.pair("a [SEP] b", "c", False).count(3) == 2


def test_the_wrong_job_is_refused_by_name(converted, load, tmp_path):
    embedder, chat = load(converted("bert")), load(write_tiny_model(tmp_path / "chat.gguf"))
    for call, named in (
        (lambda: embedder.generate("Hi"), "embeds or reranks"),
        (lambda: embedder.rerank("a", ["b"]), "reranker"),
        (lambda: embedder.embed("one text"), "list"),
        (lambda: embedder.embed([[10**6]]), "token ids"),
        (lambda: load(converted("bert-reranker")).embed(["a"]), "reranker"),
        (lambda: chat.embed(["a"]), "pooling"),
    ):
        with pytest.raises(RequestError, match=named):
            call()
    with pytest.raises(ModelError, match="no classifier"):
        load(converted("bert"), reranking=True)


@pytest.mark.parametrize(("backend", "memory"), [("cuda", "24G"), ("metal", "16G")])
def test_every_backend_plans_an_encoder(converted, capsys, backend, memory):
    pytest.importorskip(f"bee_backend_{backend}")
    words = ["plan", str(converted("bert")), "--backend", backend, "--memory", memory, "--json"]
    assert main(words) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["fits"], plan["ctx_size"]) == (True, cases.CONTEXT)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_decoders_vector_is_what_its_head_would_read(load, tmp_path, architecture):
    chat = write_tiny_model(tmp_path / "chat.gguf", architecture)
    keys = {f"{architecture}.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    engine = load(write_tiny_model(tmp_path / "embedder.gguf", architecture, metadata=keys))
    tokens = [engine.tokenize(text) for text in TEXTS]
    assert {each[-1] for each in tokens} == {engine.vocabulary.eos}
    logits = [load(chat).logits(each)[-1] for each in tokens]
    head = open_gguf(chat).weight("output.weight").floats()
    np.testing.assert_allclose(engine.embed(TEXTS, normalize=False) @ head.T, logits, atol=0.02)


def test_a_decoder_reranks_by_the_odds_of_yes(load, tmp_path):
    chat = write_tiny_model(tmp_path / "chat.gguf", "qwen3")
    answers, template = [ord("y"), ord("n")], "<|im_start|>Q: {query}\nD: {document}<|im_end|>"
    head = {"cls.output.weight": open_gguf(chat).weight("output.weight").floats()[answers]}
    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": template}
    engine = load(write_tiny_model(tmp_path / "rank.gguf", "qwen3", metadata=keys, tensors=head))
    prompts = [template.format(query="the bee", document=text) for text in TEXTS]
    yes, no = np.array([load(chat).logits(prompt)[-1, answers] for prompt in prompts]).T
    np.testing.assert_allclose(
        engine.rerank("the bee", TEXTS), 1 / (1 + np.exp(no - yes)), atol=0.01
    )


def write_nomic(source, path):
    """The tiny BERT with stacked projections, a gate and no biases or learned positions."""
    file, writer = open_gguf(source), gguf.GGUFWriter(path, "nomic-bert")
    for field in gguf.GGUFReader(source).fields.values():
        if field.name.startswith(("bert.", "tokenizer.")):
            writer.add_key_value(
                field.name.replace("bert", "nomic-bert"), field.contents(), *field.types
            )
    writer.add_rope_freq_base(1000.0)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    tensors = {name: weight.floats() for name, weight in file.weights.items()}
    for block in (f"blk.{number}" for number in range(cases.LAYERS)):
        parts = [tensors.pop(f"{block}.attn_{x}.weight") for x in "qkv"]
        tensors[f"{block}.attn_qkv.weight"] = np.concatenate(parts)
        tensors[f"{block}.ffn_gate.weight"] = tensors[f"{block}.ffn_up.weight"][::-1].copy()
    for name, values in tensors.items():
        if "position" not in name and ("norm" in name or "bias" not in name):
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_nomic_bert_answers_as_in_llama_cpp(converted, load, tmp_path):
    # From llama-server at f5e6915.
    expected = [0.0023, 0.1376, 0.1505, 0.1331, -0.0263, 0.0836, -0.0154, -0.3378]
    vector = load(write_nomic(converted("bert"), tmp_path / "nomic.gguf")).embed(TEXTS[:1])[0]
    np.testing.assert_allclose(vector[:8], expected, atol=0.002)
