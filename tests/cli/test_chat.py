"""What reaches the model from `bee run`: by keyboard, by pipe and from files."""

import json
import os
import re
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from bee_core import Engine
from bee_core.cli import run_input

PASTE, END_PASTE = "\x1b[200~", "\x1b[201~"
ALT_ENTER, CTRL_C, CTRL_D = "\x1b\r", "\x03", "\x04"


@pytest.fixture
def asked(monkeypatch):
    """The prompt of each request."""
    prompts, stream = [], Engine.stream

    def noting(engine, prompt, **options):
        prompts.append(prompt)
        return stream(engine, prompt, **options)

    monkeypatch.setattr(Engine, "stream", noting)
    return prompts


@pytest.fixture
def run(bee, tiny, tmp_path, monkeypatch):
    model = tiny()
    monkeypatch.chdir(tmp_path)
    return lambda *words: bee("run", "-m", model, "--backend", "cpu", "-t", 1, "-n", 4, *words)


@pytest.fixture
def type_keys(run, monkeypatch):
    def type_keys(keys, *words):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        with create_pipe_input() as keyboard, create_app_session(input=keyboard):
            keyboard.send_text(keys + CTRL_D)
            return run(*words)

    return type_keys


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb") as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def questions(messages):
    return [each["content"][-1]["text"] for each in messages if each["role"] == "user"]


def test_a_pipe_and_files_come_before_the_question(run, pipe, asked, tmp_path):
    (tmp_path / "a").write_text("one\n")
    (tmp_path / "b").write_text("two\r\n", encoding="utf-16")
    pipe.write(b"piped\n")
    pipe.close()
    assert run("-f", "a", "-f", "b", "-p", "Why?", "-sysf", "a").status == 0
    assert questions(asked[0]) == ["piped\n\na:\none\n\nb:\ntwo\n\nWhy?"]
    assert asked[0][0] == {"role": "system", "content": "one"}
    run("-f", "a", "-f", "b", "--raw")
    assert asked[1] == "one\n\ntwo"


def test_a_pipe_that_stays_silent_is_left_out_with_a_warning(run, pipe, asked, monkeypatch):
    monkeypatch.setattr(run_input, "PIPE_WAIT_SECONDS", 0.01)
    assert "`-f -`" in run("-p", "Why?").err
    assert questions(asked[0]) == ["Why?"]


def test_a_paste_is_one_message_and_ctrl_c_drops_only_the_line(type_keys, asked):
    paste = f"{PASTE}    one\r\n/clear\rthree{END_PASTE}\r"
    assert type_keys(f"{paste}half a li{CTRL_C}{CTRL_C}a{ALT_ENTER}b\\\rc\r").status == 0
    assert len(asked) == 2
    assert questions(asked[1]) == ["    one\n/clear\nthree", "a\nb\nc"]


def test_history_reaches_the_disk_only_when_asked(type_keys, tmp_path):
    type_keys("secret\r")
    assert not list(tmp_path.iterdir())
    type_keys("kept\r", "--history", "lines")
    assert "kept" in (tmp_path / "lines").read_text()
    assert (tmp_path / "lines").stat().st_mode & 0o077 == 0


def test_a_saved_chat_goes_on_as_it_would_have(type_keys, asked):
    opening = "/set temp 0\r/set system Be brief\r/set -n 7\rone\r/save chat.json\r"
    straight = type_keys(f"{opening}two\r", "--json").out.split("\n")[1]
    resumed = type_keys("/load 'chat.json'\rtwo\r", "--json").json()
    assert asked[2] == asked[1]
    assert asked[2][0]["content"] == "Be brief"
    assert resumed["tokens"] == json.loads(straight)["tokens"]
    assert len(resumed["tokens"]) == 7


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("/set temp hot", "expected a number"),
        ("/set ctx-size 9", "temperature"),
        ("/load absent", "absent"),
        ("/image absent", "absent"),
        ("/load notes", "not a chat"),
        ("/load newer", "newer Bee"),
        ("/load edited", "damaged"),
        ("/save notes", "Choose another name"),
        ("/save notes/chat", "Cannot write"),
    ],
)
def test_a_bad_command_is_explained_and_loses_nothing(type_keys, asked, tmp_path, line, named):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "newer").write_text('{"format": "bee-run-chat", "version": 2}')
    edited = {"format": "bee-run-chat", "version": 1, "system": None, "settings": {}}
    turns = [{"role": "user", "content": [{"text": "It has no type"}]}]
    (tmp_path / "edited").write_text(json.dumps(edited | {"messages": turns}))
    assert named in type_keys(f"one\r{line}\rtwo\r").err
    assert questions(asked[-1]) == ["one", "two"]
    assert (tmp_path / "notes").read_text() == "mine"


def test_single_turn_leaves_after_one_reply(type_keys, asked):
    type_keys("/help\rone\rtwo\r", "-st")
    assert len(asked) == 1


def test_the_input_of_a_read_loop_is_left_to_the_loop(run, asked, tmp_path, monkeypatch):
    (tmp_path / "questions").write_text("one\ntwo\n")
    with (tmp_path / "questions").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        os.read(stdin.fileno(), 4)  # As the shell's `read` does.
        run("-p", "one")
        assert os.read(stdin.fileno(), 99) == b"two\n"
        stdin.seek(0)
        run("-p", "Why?")
    assert [*map(questions, asked)] == [["one"], ["one\ntwo\n\nWhy?"]]


def test_a_pipe_that_is_taken_unasked_is_announced(run, pipe):
    pipe.write(b"two\n")
    pipe.close()
    assert "</dev/null" in run("-p", "one").err
    assert "</dev/null" not in run("-p", "one").err


def test_a_pipe_can_be_the_system_prompt(run, pipe, asked):
    pipe.write(b"Be brief")
    pipe.close()
    run("-sysf", "-", "-p", "Why?")
    assert (asked[0][0]["content"], questions(asked[0])) == ("Be brief", ["Why?"])


def test_no_file_is_silently_missing_from_the_prompt(run, asked, tmp_path):
    for name, text in (("a", "one"), ("b", "two"), ("c", "")):
        (tmp_path / name).write_text(text)
    run("-f", "a", "b", "Why?")  # What the shell makes of a pattern.
    assert questions(asked[0]) == ["a:\none\n\nb:\ntwo\n\nWhy?"]
    assert "c is empty" in run("-f", "c", "Why?").err
    assert "use -f b" in run("explain", "b").err


def test_commands_as_people_type_them(type_keys, tmp_path):
    type_keys("/set temp=0.2\r/set system a = b\r/save my\\ chat.json\r")
    saved = json.loads((tmp_path / "my chat.json").read_text())
    assert (saved["settings"], saved["system"]) == ({"temperature": "0.2"}, "a = b")


def test_a_warning_about_a_flags_value_is_shown(run):
    err = run("-p", "Hi", "--samplers", "top_k;tfs", "--log-timestamps").err
    assert re.search(r"\d warning: Bee has no sampler.*tfs", err)


@pytest.mark.parametrize(("encoding", "end"), [("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_chat_from_a_file_as_people_save_it(run, asked, tmp_path, monkeypatch, encoding, end):
    (tmp_path / "lines").write_bytes(f"café{end}two{end}".encode(encoding))
    with (tmp_path / "lines").open(newline="\n") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        run()
    assert questions(asked[-1]) == ["café", "two"]
