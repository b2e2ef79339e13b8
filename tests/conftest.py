"""Tiny models, and engines that close with their test."""

import contextlib
import functools

import pytest

from bee_core import Engine
from bee_core.testing import reference
from bee_core.testing.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, **options) is the path of a random model, written once."""

    @functools.cache
    def write(architecture="llama", **options):
        path = tmp_path_factory.mktemp("model") / f"{architecture}.gguf"
        return write_tiny_model(path, architecture, **options)

    return write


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
