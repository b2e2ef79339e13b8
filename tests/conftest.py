"""Tiny models, and engines that close with their test."""

import contextlib
import functools

import pytest

from bee_core import Engine
from bee_core.testing import reference
from bee_core.testing.tiny_models import tiny_model, write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, **options) is the path of a random model, written once."""

    @functools.cache
    def write(architecture="llama", **options):
        path = tmp_path_factory.mktemp("model") / f"{architecture}.gguf"
        return write_tiny_model(path, architecture, **options)

    return write


@pytest.fixture(scope="session")
def random_dflash(tmp_path_factory):
    """random_dflash(architecture) is the path of an untrained drafter for that tiny model."""
    blueprint = pytest.importorskip("bee_spec_dflash.train.blueprint")
    path = tmp_path_factory.mktemp("models") / "dflash.gguf"

    @functools.cache
    def write(layers):
        file = blueprint.blank(tiny_model("qwen3", layers=layers), 2, 8, None, seed=0)
        weights = {name: weight.floats() for name, weight in file.weights.items()}
        blueprint.write(path.with_stem(f"dflash{layers}"), file, weights, "q8_0")
        return path.with_stem(f"dflash{layers}")

    return lambda architecture: write(4 if architecture == "qwen35" else 2)


@pytest.fixture
def load(tiny):
    """load(architecture or path, **options) is an engine, on the CPU unless told otherwise.

    The backend "reference" is slower, and raises if the engine breaks a backend's contract.
    """
    with contextlib.ExitStack() as stack:

        def load(model="llama", plugins=(), **options):
            path = tiny(model) if isinstance(model, str) else model
            options = {"backend": "cpu", "ctx_size": 1024, "threads": 1, **options}
            return stack.enter_context(Engine.load(path, plugins=[reference, *plugins], **options))

        yield load
