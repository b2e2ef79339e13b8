import json
import signal
import subprocess
import sys

import pytest

from bee_core.testing.tiny_models import write_tiny_model


@pytest.fixture
def escapes(bee, tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf")
    return lambda *flags: bee("run", "-m", model, "-t", 1, "-p", "Hi", "-n", 2, *flags)


def test_a_reply_cannot_steer_a_terminal_and_reaches_a_pipe_exactly(escapes, monkeypatch):
    assert escapes("-l", "27+100").out == "\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert escapes("-l", "27+100").out == "\\x1b\\x1b\n"


def test_json_holds_no_raw_control_character(escapes):
    out = escapes("-l", "127+100", "--json").out
    assert out.strip().isprintable()
    assert json.loads(out)["text"] == "\x7f\x7f"


def test_errors_and_logs_cannot_steer_it_either(bee, tmp_path):
    path = tmp_path / "\x1b[2J\x9b.gguf"
    assert "\\x1b[2J\\x9b.gguf does not exist" in bee("run", "-m", path, "-p", "Hi").err
    write_tiny_model(path, metadata={"general.sampling.mirostat": 7})
    assert "warning: \\x1b[2J\\x9b.gguf" in bee("plan", "-m", path).err


@pytest.mark.parametrize("module", ["numpy", "attrs", "bee_core.cli.run"])
def test_ctrl_c_during_the_imports_prints_no_traceback(module):
    script = (
        "import os, runpy, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"wanted = lambda event, args: event == 'import' and args[0] == {module!r};"
        "sys.addaudithook(lambda *call: wanted(*call) and os.kill(os.getpid(), signal.SIGINT));"
        "runpy.run_module('bee_core', run_name='__main__')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode in (130, -signal.SIGINT), run.stderr.strip()) == (True, "")
