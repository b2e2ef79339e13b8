import os
import shutil
import subprocess
import sys

import pytest

from bee_core import Engine, ModelError
from bee_core.testing.tiny_models import write_tiny_model


@pytest.fixture
def files(tmp_path):
    return [write_tiny_model(tmp_path / f"{seed}.gguf", seed=seed) for seed in range(2)]


def load(path, **options):
    return Engine.load(path, backend="cpu", threads=1, max_tokens=8, temperature=0, **options)


def test_a_reply_ends_with_an_error_once_its_model_is_overwritten(files):
    with load(files[0]) as engine:
        stream = engine.stream("Hi")
        next(stream)
        shutil.copyfile(files[1], files[0])
        with pytest.raises(ModelError, match=r"0\.gguf was overwritten.*mv"):
            list(stream)


def test_a_drafter_is_watched_too(files):
    with load(files[0], spec_draft_model=files[1]) as engine:
        os.truncate(files[1], 0)
        with pytest.raises(ModelError, match=r"1\.gguf was overwritten"):
            engine.generate("Hi")


@pytest.mark.parametrize(("replace", "mmap"), [(os.replace, True), (shutil.copyfile, False)])
def test_the_safe_ways_to_replace_a_model_change_nothing(files, replace, mmap):
    with load(files[0], mmap=mmap, cache_prompt=False) as engine:
        before = engine.generate("Hi").tokens
        replace(files[1], files[0])
        assert engine.generate("Hi").tokens == before


def test_a_file_that_shrinks_inside_a_pass_gets_a_last_word(files):
    script = (
        "import os, sys; from bee_core.cli.main import main;"
        "from bee_core.loading.gguf_file import open_gguf;"
        "path = sys.argv[1]; sys.argv[1:] = ['--version']; main();"
        "weight = open_gguf(path).weights['output.weight']; os.truncate(path, 0); weight.floats()"
    )
    run = subprocess.run([sys.executable, "-c", script, files[0]], capture_output=True, text=True)
    assert (run.returncode, "the model was overwritten" in run.stderr) == (2, True)
