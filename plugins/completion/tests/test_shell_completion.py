"""Candidates, and the script for bash in a real bash."""

import os
import subprocess
import sys

import pytest
from bee_completion import candidates

from bee_core.contracts.stores import ModelStore, StoredModel
from bee_core.plugins.registry import Registry


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pl", ["plan", "plugins"]),
        ("run --mlo", ["--mlock"]),
        ("run -ctk q8", ["q8_0"]),
        ("run qw", ["qwen3:8b", ""]),
        ("run --mlock -m ", ["qwen3:8b", ""]),
        ("run -p --ctx", [""]),
        ("nothing ", []),
    ],
)
def test_a_word_is_completed_by_its_place(line, expected, tmp_path):
    registry = Registry.discover()
    registry.stores = {"s": ModelStore("s", lambda: [StoredModel("qwen3:8b", tmp_path, 0, "s")])}
    assert candidates(registry, line.split(" ")) == expected


def test_bash_completes_a_name_after_its_colon(tmp_path):
    pytest.importorskip("bee_library")
    (tmp_path / "models/o--r").mkdir(parents=True)
    (tmp_path / "models/o--r/r-Q8_0.gguf").touch()
    script = f"""
        bee() {{ {sys.executable} -m bee_core "$@"; }}
        eval "$(bee completion bash)"
        COMP_LINE="bee run o/r:Q" COMP_POINT=13 _bee
        echo "${{COMPREPLY[@]}}"
    """
    environment = os.environ | {"BEE_CACHE": str(tmp_path)}
    assert subprocess.check_output(["bash", "-c", script], env=environment) == b"Q8_0\n"
