"""A short run of each fuzzer: its seeds are still accepted, and nothing near them is a fault."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
RUNS = 500


@pytest.mark.slow
@pytest.mark.parametrize("name", runpy.run_path(ROOT / "fuzz" / "__init__.py")["HARNESSES"])
def test_a_short_run_finds_no_fault(tmp_path, name):
    pytest.importorskip("atheris", reason="atheris is built for Linux on x86-64 only")
    command = [
        sys.executable,
        "-m",
        "fuzz",
        name,
        f"--runs={RUNS}",
        "--seed=1",
        f"--out={tmp_path}",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + (tmp_path / name / "log").read_text()[-4000:]
    runs, edges = map(int, re.search(r"(\d+) executions, (\d+) edges", done.stdout).groups())
    assert runs >= RUNS
    assert edges > 50  # Or Bee was imported before it could be instrumented.
