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
