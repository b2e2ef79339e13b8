"""Models whose logits another implementation has recorded: NAME.gguf beside NAME.npz."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ...contracts.arrays import Floats
from ...contracts.ops import Graph
from ...loading.gguf_file import open_gguf
from ...plugins.negotiation import describe
from ..driver import Feed
from .subject import Subject
from .tolerances import expect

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


def _graph(subject: Subject, model: Path) -> Graph:
    return describe(subject.registry, open_gguf(model), subject.settings).graph


def _expect_logits(got: Floats, wanted: Floats, way: str) -> None:
    difference = np.abs(got - wanted).max()
    expect(difference <= GOLDEN, f"{way}, a logit is off by {difference:.3g}")


def checks(folder: Path) -> Iterator[tuple[str, Callable[[Subject], None]]]:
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
