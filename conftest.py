"""Fixtures for the tests of core and of every plugin."""

import functools
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from bee_core import progress
from bee_core.testing.driver import installed
from bee_core.testing.tiny_models import tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of golden models and public data, which lies beside the checkout."""
    folder = Path(__file__).resolve().parent.parent / "shared"
    if not (folder / "fixtures").is_dir():
        pytest.skip("golden fixtures are not distributed with Bee; ../shared/fixtures is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache folder, and the user's settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BEE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("BEE_SETTINGS", os.devnull)
        for name in [name for name in os.environ if name.startswith("LLAMA_")]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def silent_again():
    """Undo what running the command line in this process does to logs and progress bars."""
    logger = logging.getLogger("bee")
    handlers, level = logger.handlers[:], logger.level
    yield
    logger.handlers[:] = handlers
    logger.setLevel(level)
    progress.enable(False)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("metal", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("metal-on_nvidia-scalar", marks=pytest.mark.cuda),
        pytest.param("metal-on_nvidia-matrix", marks=pytest.mark.cuda),
    ]
)
def each_backend(request, monkeypatch):
    """The CPU; Metal, under the emulator unless this is a Mac; and CUDA and Metal, on a card."""
    name, _, matvec = request.param.partition("-on_nvidia-")
    backend = installed().backends[name]
    if name == "metal" and (matvec or not backend.probe(installed().settings()).available):
        monkeypatch.syspath_prepend(Path(__file__).parent / "plugins/backend_metal/tests")
        emulator = pytest.importorskip("metal_emulator")
        backend = emulator.on_nvidia(matvec) if matvec else emulator.emulated()
    if not (probe := backend.probe(installed().settings())).available:
        pytest.skip(probe.description)
    return backend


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
