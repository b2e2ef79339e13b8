import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import bee_core
from bee_core.contracts.steering import GuardType, Intervention
from bee_core.testing.tiny_models import write_tiny_model

SCRIPT = Path(__file__).parent.parent / "edit_files.py"


class Renamer:
    """A guard that makes a random model answer as a good one would."""

    def __init__(self, context):
        request = context.vocabulary.decode(context.prompt)
        reply = request.split("````\n")[1].replace("total", "sum") + "````"
        self.reply = tuple(context.vocabulary.encode(reply, add_special=False))

    def review(self, token):
        return Intervention(force=self.reply)

    def advance(self, token, forced):
        pass

    def report(self):
        return {}


class Renaming:
    @bee_core.hookimpl
    def bee_guards(self):
        return [GuardType("renamer", "dictates the reply", Renamer)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tiny_model("tiny.gguf")


def test_git_applies_the_patch_and_a_bad_file_is_skipped(model, capsysbinary):
    files = {
        "plain.py": b"total = 1\nprint(total)\n\n",
        "windows.py": b"total = 1\r\nx = 2\r\n",
        "unended.py": "é = 1\n\fprint(total)".encode(),
        "same.md": b"```\nx\n```\n",
    }
    bad = {"binary": b"\xff total", "long.py": b"x" * 2000}
    for name, content in (bad | files).items():
        Path(name).write_bytes(content)
    engine = bee_core.Engine.load(model, plugins=[Renaming()], parallel=3, ctx_size=1024)
    paths = [Path(name) for name in ("absent.py", *bad, *files)]

    assert runpy.run_path(SCRIPT)["print_patches"](engine, "Rename it.", paths) == 1

    patch, complaints = capsysbinary.readouterr()
    skipped = [line.split()[1] for line in complaints.decode().splitlines()]
    assert skipped == ["absent.py.", "binary.", "long.py."]
    subprocess.run(["git", "apply"], input=patch, check=True)
    for name, content in files.items():
        assert Path(name).read_bytes() == content.replace(b"total", b"sum")


def test_a_reply_that_is_cut_short_changes_nothing(model):
    Path("a.py").write_text("total = 1\n")
    command = [sys.executable, SCRIPT, model, "Rename it.", "a.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "a.py" in done.stderr
    assert "whole file" in done.stderr
