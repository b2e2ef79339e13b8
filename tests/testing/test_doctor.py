"""`bee doctor`: its table, its JSON and its exit status."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from bee_core.builtin.codecs.floats import BF16Format
from bee_core.cli import doctor_report
from bee_core.cli.main import main


def doctor(capsys, *words):
    status = main(["doctor", "--backend", "cpu", "-t", "1", *words])
    return status, *capsys.readouterr()


def test_a_table_of_groups_needs_no_pytest():
    script = "import sys; sys.modules['pytest'] = None; from bee_core.cli.main import main; "
    script += "sys.exit(main(['doctor', '--backend', 'cpu', '-t', '1', '--only', 'rope/,Q5_K']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines()[1:3]]
    assert rows == [["cpu/weights", "1"], ["cpu/rope", "4"]]
    assert done.stdout.endswith("5 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_codec_that_returns_zeros_fails(capsys, monkeypatch, form):
    def zeros(self, page):
        return np.zeros((128, self.head_dim), np.float32)

    monkeypatch.setattr(BF16Format, "decode", zeros)
    status, out, _ = doctor(capsys, "--only", "reference/*f16/round-trip", *form)
    assert status == 1
    if form:
        assert {check["name"]: check["status"] for check in json.loads(out)["checks"]} == {
            "reference/f16/round-trip": "passed",
            "reference/bf16/round-trip": "failed",
        }
    else:
        assert "FAILED reference/bf16/round-trip" in out


def test_a_report_has_checks_and_timings_and_no_path(capsys, monkeypatch):
    def fail(self, page):
        raise OSError("cannot read /Users/Ann Lee/bee/kernels.so")

    monkeypatch.setattr(BF16Format, "decode", fail)
    sizes = {"MATRIX": (256, 256), "WEIGHT_BYTES": 1, "DEPTH": 512, "LAYERS": 1, "KV_HEADS": 1}
    types = {"WEIGHT_TYPES": ("F16", "Q4_K"), "CACHE_TYPES": ("f16", "q8_0")}
    for name, value in (sizes | types).items():
        monkeypatch.setattr(doctor_report, name, value)
    # Each reading of the clock is a microsecond after the last.
    clock = SimpleNamespace(perf_counter=itertools.count(0, 1e-6).__next__)
    monkeypatch.setattr(doctor_report, "time", clock)
    status, out, _ = doctor(capsys, "--only", "reference/*f16/round-trip", "--report")
    assert status == 1 and out.startswith("# Bee ") and "1 passed, 1 failed, 0 skipped" in out
    assert "reference/bf16/round-trip" in out and "kernels.so" in out and "Lee" not in out
    assert "| matmul, Q4_K | 36.9 | 14% | 1.00 | 1.00 | 1.00 |" in out  # 256 blocks of 144 bytes.
    assert "| attention, f16 | 262.1 | 100% |" in out and "| attention, q8_0 |" in out


def test_listing_runs_nothing(capsys):
    status, out, _ = doctor(capsys, "--list", "--only", "cpu/q8_0/values", "--only", "rewind")
    assert status == 0
    assert {"cpu/recent/rewind", "cpu/q8_0/values-256"} < set(out.split())
    assert "passed" not in out


@pytest.mark.parametrize("words", [("--only", "nothing-like-it"), ("--backend", "abacus")])
def test_a_mistyped_name_is_refused(capsys, words):
    status, out, error = doctor(capsys, *words)
    assert (status, out) == (2, "")
    assert words[1] in error.splitlines()[-1]
