import io
import signal
import subprocess
import sys

import pytest

from bee_core.testing.tiny_models import write_tiny_model

GREEDY = ("--backend", "cpu", "-t", 1, "-n", 12, "--temp", 0)


def test_the_reply_goes_to_stdout_and_the_figures_to_stderr(bee, tiny, load):
    expected = load().generate([{"role": "user", "content": "Hi"}], max_tokens=12, temperature=0)
    run = bee("run", "-m", tiny(), "-p", "Hi", *GREEDY)
    assert (run.status, run.out.rstrip("\n")) == (0, expected.text.rstrip("\n"))
    assert "reply 12 tokens" in run.err
    assert "cache" in run.err
    reply = bee("run", "-m", tiny(), "-p", "Hi", "--json", *GREEDY).json()
    assert (reply["text"], reply["tokens"]) == (expected.text, expected.tokens)
    assert reply["timings"].keys() == expected.timings.keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_prompt_files_as_people_save_them(bee, tiny, tmp_path, encoding, newline):
    text = "- café\n- second line"
    (tmp_path / "prompt").write_bytes(f"{text}\n".replace("\n", newline).encode(encoding))
    raw = ("run", "-m", tiny(), "--raw", "--json", *GREEDY)
    assert (
        bee(*raw, "-f", tmp_path / "prompt").json()["tokens"]
        == bee(*raw, "-p", text).json()["tokens"]
    )


def test_chat_remembers_its_turns_until_cleared(bee, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one \\\ntwo\n\nthree\n/clear\none \\\ntwo\n"))
    run = bee("run", "-m", tiny(), "--json", *GREEDY)
    first, second, third = (run._replace(out=line).json() for line in run.out.split("\n")[:-1])
    assert second["timings"]["cache_n"] > first["timings"]["prompt_n"] / 2
    assert third["tokens"] == first["tokens"]


def test_a_mistyped_chat_command_does_not_reach_the_model(bee, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("/help\n/claer\n/image\n"))
    run = bee("run", "-m", tiny(), "--log-disable", *GREEDY)
    assert (run.status, run.out, run.err.count("/clear starts over")) == (0, "", 3)


def test_variables_set_options_and_flags_win(bee, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_MODEL", str(tiny()))
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "3")
    monkeypatch.setenv("LLAMA_ARG_FLASH_ATTN", "on")
    run = bee("run", "-p", "x", "--json")
    assert len(run.json()["tokens"]) == 3
    assert "LLAMA_ARG_FLASH_ATTN has no effect" in run.err
    assert len(bee("run", "-p", "x", "--json", "--n_predict=5").json()["tokens"]) == 5
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "big")
    assert "LLAMA_ARG_CTX_SIZE" in bee("run", "-p", "x").err


def test_idle_flags_are_reported_once(bee, tiny):
    run = bee("run", "-m", tiny(), "-p", "-x", "-fa", "on", "-fa", "on", "--jinja", *GREEDY)
    assert (run.status, run.err.count("-fa has no effect"), run.err.count("--jinja has no")) == (
        0,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["-c", "lots"], "--ctx-size got 'lots'"),
        (["-c", "-5"], "at least 0"),
        (["--temp", "nan"], "expected a number"),
        (["-ctk", "turbo33"], "Did you mean turbo3?"),
        (["--spec-type", "copy-spec"], "Did you mean copyspec?"),
        (["--backend", "tpu"], "Choose from: cpu"),
        (["--ctx-sise", "5"], "Did you mean --ctx-size?"),
        (["-nxyz"], "Unknown flag '-nxyz'"),
        (["stray"], "'stray' follows no flag"),
        (["other.gguf"], "Name a model with -m"),
        (["--mlock=maybe"], "expected on or off"),
        (["--spec-type", "ngram-mod"], "Use --spec-type copyspec"),
        (["--seed"], "--seed needs a value"),
        (["--adaptive-target", "0.5"], "--top-k"),
        (["-ts", "1,1"], "--device"),
        (["-f", "other.txt"], "other.txt"),
        (["-hf", "a/b"], "--model and --hf-repo"),
        (["-md", "absent.gguf"], "absent.gguf"),
        (["-sys", "a", "-sysf", "b"], "-sys and -sysf"),
        (["-p", " \n"], "The prompt is empty"),
        (["--chat-template-file", "/dev/null"], "/dev/null holds no chat template"),
        (["--chat-template", "llama9"], "--chat-template-file"),
        (["--chat-template", "{% if %}"], "--chat-template-file"),
        (["--log-file", "/no/such/folder/log"], "--log-file"),
        (["-c", "16", "-lv", "2"], "--ctx-size"),
    ],
)
def test_bad_input_is_one_line_and_status_2(bee, tiny, words, named):
    run = bee("run", "-m", tiny(), "-p", "a prompt that is longer than sixteen tokens", *words)
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert named in run.err


def test_bad_models_are_one_line_and_status_2(bee, tiny, tmp_path):
    whole = tiny().read_bytes()
    damaged = {
        "truncated": whole[:-100],
        "not a GGUF": b"<html>" + whole,
        "llamb": whole.replace(b"\x05\0\0\0\0\0\0\0llama", b"\x05\0\0\0\0\0\0\0llamb"),
    }
    for named, data in damaged.items():
        (tmp_path / "model.gguf").write_bytes(data)
        run = bee("run", "-m", tmp_path / "model.gguf", "-p", "x")
        assert (run.status, run.err.count("\n")) == (2, 1)
        assert named in run.err


def test_unknown_commands(bee):
    assert bee("rum").status == 2
    assert "Did you mean run?" in bee("runn").err
    assert "bench" in bee().out
    assert "command comes first" in bee("-m", "model.gguf").err
    assert "Did you mean dflash train?" in bee("dflash").err


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_stopping_a_reply_leaves_no_traceback(tmp_path, ending):
    model = write_tiny_model(tmp_path / "long.gguf", context=1 << 20)
    command = [sys.executable, "-m", "bee_core", "run", "-m", model, "-p", "x", "-t", "1"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run that was started in the background would pass on its deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert b"Traceback" not in process.communicate(timeout=30)[1]
        assert process.returncode == (130 if ending == "interrupt" else 141)
    finally:
        process.kill()
