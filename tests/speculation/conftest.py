"""Tiny targets that speak four letters, so that even a random drafter is often right."""

import functools

import numpy as np
import pytest

from bee_core.testing.tiny_models import tiny_model, write_tiny_model

LETTERS = slice(ord("a"), ord("e"))


def four_letter_head(noise=0.0):
    rng = np.random.default_rng(0)
    head = np.zeros(tiny_model().head.shape, np.float32)
    pair = rng.normal(0, 0.35, (2, head.shape[1]))
    head[LETTERS] = np.concatenate([pair, -pair]) + noise * rng.normal(0, 0.35, (4, head.shape[1]))
    return head


@pytest.fixture(scope="session")
def four_letters(tmp_path_factory):
    """The path of a target or, with `noise`, of a draft model that mostly agrees with it."""

    @functools.cache
    def write(architecture, noise=0.0):
        path = tmp_path_factory.mktemp("models") / f"{architecture}.gguf"
        tensors = {"output.weight": four_letter_head(noise)}
        return write_tiny_model(path, architecture, tensors=tensors, delta_dim=32, context=1024)

    return write


@pytest.fixture(scope="session")
def random_dflash(tmp_path_factory):
    blueprint = pytest.importorskip("bee_spec_dflash.train.blueprint")
    path = tmp_path_factory.mktemp("models") / "dflash.gguf"

    @functools.cache
    def write(layers):
        file = blueprint.blank(tiny_model("qwen3", layers=layers), 2, 8, None, seed=0)
        weights = {name: weight.floats() for name, weight in file.weights.items()}
        blueprint.write(path.with_stem(f"dflash{layers}"), file, weights, "q8_0")
        return path.with_stem(f"dflash{layers}")

    return lambda architecture: write(4 if architecture == "qwen35" else 2)
