"""What other implementations have recorded: each NAME.gguf of a folder, beside its NAME.npz."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ...contracts.arrays import Floats
from ...contracts.ops import Graph, Linear
from ...contracts.weights import Weight
from ...loading.gguf_file import open_gguf
from ...models.builder import GraphBuilder
from ...plugins.negotiation import describe
from ..driver import Feed
from .subject import Subject
from .tolerances import HALF, INT8, expect, expect_close

# The largest difference in logits of deviation 2.5, given a float16 cache and activations.
GOLDEN = 0.05


def logits(subject: Subject, model: Path, recording: Path) -> None:
    with np.load(recording) as recorded:
        tokens, wanted = recorded["tokens"], recorded["logits"]
    with subject.drive(_graph(subject, model)) as driver:
        for way, feed in {
            "in one pass": partial(driver.prefill, tokens),
            "in chunks": partial(driver.prefill, tokens, chunk=23),
            "token by token": partial(driver.decode, tokens),
        }.items():
            driver.reset()
            _expect_logits(feed(), wanted, way)


def image_logits(subject: Subject, model: Path, recording: Path) -> None:
    """Rows of image embeddings, at coordinates that differ on each axis."""
    with np.load(recording) as recorded:
        tokens, wanted = recorded["tokens"], recorded["logits"]
        coordinates, embeddings = recorded["positions"].T, recorded["image_embeds"]
    placeholders = tokens == np.bincount(tokens).argmax()
    feed = Feed(np.where(placeholders, -1, tokens), coordinates=coordinates)
    with subject.drive(_graph(subject, model)) as driver:
        got = driver.run(feed, role="prefill", embeddings=embeddings).result
    _expect_logits(got, wanted, "with an image")


def blocks(subject: Subject, weight: Weight, recording: Path) -> None:
    """A quantiser's own blocks, against ggml's values for them."""
    with np.load(recording) as recorded:
        values = recorded[weight.name].reshape(weight.shape)
    graph = GraphBuilder()
    graph.tap(rows := graph.embed(weight))
    with subject.drive(graph.finish(graph.linear(rows, Linear(weight)))) as driver:
        got = driver.run(Feed(range(weight.rows)))
    expect_close(got.taps, values, HALF, "rows looked up")
    expect_close(got.result, values @ values.T, INT8, "products")


def _graph(subject: Subject, model: Path) -> Graph:
    return describe(subject.registry, open_gguf(model), subject.settings).graph


def _expect_logits(got: Floats, wanted: Floats, way: str) -> None:
    difference = np.abs(got - wanted).max()
    expect(difference <= GOLDEN, f"{way}, a logit is off by {difference:.3g}")


def checks(subject: Subject, folder: Path) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    """A file NAME-split.gguf is another layout of NAME.gguf, with the same logits."""
    for model in sorted(folder.glob("*.gguf")):
        recording = folder / f"{model.stem.removesuffix('-split')}.npz"
        if recording.exists():
            with np.load(recording) as recorded:
                is_language_model = {"tokens", "logits"} <= set(recorded)
            if is_language_model:
                yield f"golden/{model.stem}", partial(logits, model=model, recording=recording)
        if (vision := folder / f"{model.stem}-vision.npz").exists():
            yield f"golden/{vision.stem}", partial(image_logits, model=model, recording=vision)
    for path in sorted(folder.glob("quant-blocks*.gguf")):
        for weight in open_gguf(path).weights.values():
            if weight.type in subject.backend.weight_types - {"F32", "F16"}:  # Unrecorded.
                check = partial(blocks, weight=weight, recording=folder / "quant-blocks.npz")
                yield f"golden/{weight.name}", check
