"""The routes for vectors, scores and the middle of a file."""

import numpy as np
import pytest

from bee_core.testing.tiny_models import write_tiny_model

TEXTS = ["one bee", "the other", "and a third"]
ROLES = ("pre", "suf", "mid", "rep", "sep")
FIM = {
    f"tokenizer.ggml.fim_{role}_token_id": ord(mark)
    for role, mark in zip(ROLES, "[]@#%", strict=True)
}


@pytest.fixture
def serve(start, tmp_path):
    return lambda *flags, **options: start(
        *flags, model=write_tiny_model(tmp_path / "m.gguf", "qwen3", width=64, **options)
    )


def test_vectors_in_every_shape(serve):
    client = serve(metadata={"qwen3.pooling_type": 3})
    expected, raw = client.engine.embed(TEXTS), client.engine.embed(TEXTS, normalize=False)
    reply = client.openai.embeddings.create(model="m", input=TEXTS)  # It asks for base64.
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    tokens = [client.engine.tokenize(text) for text in TEXTS]
    assert reply.usage.prompt_tokens == sum(map(len, tokens))
    parts = {"content": [{"type": "text", "text": text} for text in ("one", " bee")]}
    for given in (TEXTS[0], tokens[0], [tokens[0]], [tokens[0][0], "e bee"], parts):
        [one] = client.ask("/embedding", content=given)
        np.testing.assert_allclose(one["embedding"], expected[:1], atol=1e-6)
    for body, wanted in (
        ({"embd_normalize": -1}, raw[0]),
        ({"embd_normalize": 1}, raw[0] / np.abs(raw[0]).sum()),
        ({"dimensions": 8}, raw[0, :8] / np.linalg.norm(raw[0, :8])),
    ):
        [one] = client.ask("/v1/embeddings", input=TEXTS[0], **body)["data"]
        np.testing.assert_allclose(one["embedding"], wanted, atol=1e-6)
    for bad in ("", [], [""], None, 5, [[1.5]], {"content": "a"}, [-1], "ab" * 3000):
        client.refusal("/v1/embeddings", input=bad)
    assert "--reranking" in client.refusal("/rerank", 501, query="a", documents=["b"])
    assert "embeds" in client.refusal("/v1/chat/completions", messages=[{"role": "user"}])
    assert client.openai.models.retrieve("m.gguf").id == "m.gguf"
    assert client.get("/v1/models/other").status_code == 404
    assert client.get("/props").json()["pooling"] == "last"
    assert all(client.get(path).is_success for path in ("/slots", "/v1/models", "/health"))


def test_without_pooling_each_token_has_a_row(serve):
    client = serve("--embeddings")
    rows = [len(each["embedding"]) for each in client.ask("/embeddings", input=TEXTS)]
    assert rows == [len(client.engine.tokenize(text)) for text in TEXTS]
    assert "--pooling" in client.refusal("/v1/embeddings", input="a")


def test_scores_come_best_first(serve):
    client = serve(tensors={"cls.output.weight": np.random.default_rng(0).normal(0, 0.1, (2, 64))})
    scores = client.engine.rerank("bee", TEXTS).tolist()
    best = sorted(range(3), key=lambda index: -scores[index])
    results = client.ask("/v1/rerank", query="bee", documents=TEXTS, top_n=2)["results"]
    assert results == [{"index": n, "relevance_score": scores[n]} for n in best[:2]]
    texts = client.ask("/rerank", query="bee", texts=TEXTS, return_text=True)
    assert texts == [{"index": n, "score": scores[n], "text": TEXTS[n]} for n in best]
    for bad in ([], [1], "a", None):
        client.refusal("/rerank", query="bee", documents=bad)


def test_a_chat_model_offers_none_of_them(start):
    client = start()
    assert "--embeddings" in client.refusal("/v1/embeddings", 501, input="a")
    assert "middle" in client.refusal("/infill", 501, input_prefix="a", input_suffix="b")
    assert "middle" in client.refusal("/v1/completions", 501, prompt="a", suffix="b")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), "#myproject\n%a.py\nx = 1%filename\n[0123456789X]<|im_end|>abcdefgh@"),
        (("--spm-infill", "-c", 64, "-b", 58), "e\n]<|im_end|>a[0123456789X@"),
        (("-b", 8), "#myproject\n%a.py\nx = 1%filename\n[456789X]@"),
    ],
)
def test_infill_lays_out_the_prompt_as_llama_cpp_does(serve, flags, expected):
    client = serve(*flags, metadata=FIM)
    body = {"input_prefix": "0123456789", "prompt": "X", "input_suffix": "<|im_end|>abcdefgh"}
    reply = client.ask(
        "/infill", **body, input_extra=[{"filename": "a.py", "text": "x = 1"}], n_predict=2
    )
    assert reply["prompt"] == expected
    assert reply["tokens_evaluated"] == len(expected)  # The control token's text stayed text.
    assert "input_suffix" in client.refusal("/infill", input_prefix="a")
