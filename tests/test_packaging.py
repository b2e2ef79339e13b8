"""Wheels built from the sdists, installed into a clean environment outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
UNTRACKED = (".*", "build", "*.egg-info", "*.so", "__pycache__")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, status=0):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, cwd="/")
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_core_runs_alone_and_each_plugin_adds_its_feature(tiny, tmp_path):
    source, wheels, venv = tmp_path / "source", tmp_path / "wheels", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*UNTRACKED))
    for project in (source, *(source / "plugins" / name for name in PLUGINS)):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, project)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", venv)
    pip, bee = (venv / "bin/python", "-m", "pip"), venv / "bin/bee"
    install = (*pip, "install", "--constraint", ROOT / "constraints.txt")
    answer = (bee, "run", "-m", tiny(), "--backend", "cpu", "-p", "ab ab ab", "-n", 9, "--json")
    turbo = ("-ctk", "turbo3", "-ctv", "turbo3_tcq")

    run(*install, *wheels.glob("bee_core-*.whl"))
    assert len(json.loads(run(*answer, "-ctk", "q8_0").stdout)["tokens"]) == 9
    assert "bee-kvquant-turbo" in run(*answer, *turbo, status=2).stderr

    run(*install, *wheels.glob("*.whl"))
    found = json.loads(run(bee, "plugins", "--json").stdout)["plugins"]
    assert {plugin["name"]: plugin["fault"] for plugin in found} == dict.fromkeys(PLUGINS, "")
    assert len(json.loads(run(*answer, *turbo, "--spec-type", "copyspec").stdout)["tokens"]) == 9
    # Kernel sources, pages and tables are read at run time, so each must have been packed.
    installed = next(venv.glob("lib/*/site-packages"))
    for name in PLUGINS:
        project = ROOT / "plugins" / name
        for path in (project / f"bee_{name}").rglob("*.*"):
            if path.suffix not in (".pyc", ".so", ".pyx", ".pxi", ".c", ".h"):
                assert (installed / path.relative_to(project)).exists()

    run(*pip, "uninstall", "--yes", "bee-spec-copyspec")
    assert "bee-spec-copyspec" in run(*answer, "--spec-type", "copyspec", status=2).stderr
