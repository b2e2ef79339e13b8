"""Embeddings and reranking, in OpenAI's shapes, llama-server's and those of Jina and TEI."""

from __future__ import annotations

import base64
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bee_core import RequestError
from bee_core.contracts.arrays import Floats
from bee_core.contracts.embedding import Embedder, Text

from ..fields import Fields, Json
from ..service import Service
from ..web.errors import HttpError
from ..workers import stop_if_abandoned

MOST_TEXTS = 2048
TEXTS_AT_ONCE = 64  # Between such batches other requests get their turn, and a hang-up is seen.
_LARGEST_INT16 = 32760  # llama.cpp's scale for `embd_normalize: 0`.


def native(service: Service, body: Fields) -> list[Json]:
    embedder = _embedder(service, reranks=False)
    texts = _texts(service, embedder, body)
    if embedder.pooling == "none":
        began = time.perf_counter()
        rows = [service.engine.embed([text], normalize=False) for text in texts]
        service.metrics.record_embedding(texts, time.perf_counter() - began)
    else:
        rows = list(_vectors(service, texts, body)[:, None])
    return [{"index": index, "embedding": each.tolist()} for index, each in enumerate(rows)]


def openai(service: Service, body: Fields) -> Json:
    embedder = _embedder(service, reranks=False)
    if embedder.pooling == "none":
        raise RequestError("This route needs one vector for a text. Serve with --pooling.")
    encoding = body.word("encoding_format", ("float", "base64"), "float")
    texts = _texts(service, embedder, body)
    data = [
        {"object": "embedding", "index": index, "embedding": vector.tolist()}
        if encoding == "float"
        else {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode(),
            "encoding_format": encoding,
        }
        for index, vector in enumerate(_vectors(service, texts, body))
    ]
    return _envelope(service, texts) | {"data": data}


def rerank(service: Service, body: Fields) -> Json | list[Json]:
    embedder = _embedder(service, reranks=True)
    name = "texts" if "texts" in body else "documents"
    query, truncate = body.need("query", str), body.get("truncate", False)
    given: list[Any] = body.need(name, list)
    documents: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
    if not 0 < len(documents) <= MOST_TEXTS or not all(type(each) is str for each in documents):
        raise body.fault(name, f"an array of 1 to {MOST_TEXTS} strings")
    count = body.count("top_n", 0)
    began = time.perf_counter()
    scores = _in_batches(partial(service.engine.rerank, query, truncate=truncate), documents)
    seconds = time.perf_counter() - began
    pairs = [embedder.pair(query, document, truncate) for document in documents]
    service.metrics.record_embedding(pairs, seconds)
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    if name == "texts":
        shown = body.get("return_text", False)
        return [
            {"index": index, "score": float(scores[index])}
            | ({"text": documents[index]} if shown else {})
            for index in best
        ]
    results = [{"index": index, "relevance_score": float(scores[index])} for index in best]
    return _envelope(service, pairs) | {"results": results}


def _embedder(service: Service, *, reranks: bool) -> Embedder:
    embedder = service.engine.embedder
    if embedder is None or (embedder.pooling == "rank") != reranks:
        job, flag = ("reranking", "--reranking") if reranks else ("embeddings", "--embeddings")
        raise HttpError(
            501, f"This server does not support {job}. Serve a model made for that, or add {flag}."
        )
    return embedder


def _texts(service: Service, embedder: Embedder, body: Fields) -> list[list[int]]:
    """One input, or an array of them."""
    name = "content" if "content" in body and "input" not in body else "input"
    given = body.raw(name)
    several = isinstance(given, list) and not any(type(each) is int for each in given)
    texts = [_text(service, each) for each in (given if several else [given])]
    if not 0 < len(texts) <= MOST_TEXTS or None in texts:
        raise body.fault(name, f"a text, token ids, or from 1 to {MOST_TEXTS} of those")
    truncate = body.get("truncate", False)
    return [embedder.tokens(text, truncate) for text in texts if text is not None]


def _text(service: Service, given: object) -> Text | None:
    """A string, ids with strings among them, or an object with `prompt_string` or text parts."""
    if isinstance(given, dict):
        fields = Fields(given, "input")
        if "prompt_string" in fields:
            return fields.need("prompt_string", str)
        return "".join(part.need("text", str) for part in fields.children("content", required=True))
    if not isinstance(given, list):
        return given if isinstance(given, str) else None
    tokens: list[int] = []
    for part in given:
        is_text = isinstance(part, str)
        tokens += service.engine.tokenize(part, add_special=not tokens) if is_text else [part]
    return tokens


def _vectors(service: Service, texts: list[list[int]], body: Fields) -> Floats:
    order, dimensions = body.count("embd_normalize", -1, 64), body.count("dimensions", 1)
    order = service.engine.settings["embd_normalize"] if order is None else order
    began = time.perf_counter()
    vectors = _in_batches(partial(service.engine.embed, normalize=False), texts)
    service.metrics.record_embedding(texts, time.perf_counter() - began)
    if dimensions and dimensions > vectors.shape[1]:
        raise body.fault("dimensions", f"at most {vectors.shape[1]}")
    vectors = vectors[:, :dimensions]
    if order < 0:
        return vectors
    norms = np.linalg.norm(vectors.astype(np.float64), order or np.inf, axis=1, keepdims=True)
    scaled = vectors / np.maximum(norms, 1e-12) * (1 if order else _LARGEST_INT16)
    return np.asarray(scaled, np.float32)


def _in_batches(run: Callable[[list[Any]], Floats], texts: list[Any]) -> Floats:
    results = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        stop_if_abandoned()
        results.append(run(texts[start : start + TEXTS_AT_ONCE]))
    return np.concatenate(results)


def _envelope(service: Service, texts: list[list[int]]) -> Json:
    count = sum(map(len, texts))
    usage = {"prompt_tokens": count, "total_tokens": count}
    return {"model": service.names[0], "object": "list", "usage": usage}
