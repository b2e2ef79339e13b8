"""Command lines, help, and the streams that the program is started with."""

import os
import shlex
import subprocess
import sys

import gguf
import pytest

from bee_core import ConfigError
from bee_core.cli.arguments import Arguments
from bee_core.cli.llama_flags import FOREIGN, VARIABLES
from bee_core.cli.main import main
from bee_core.plugins.registry import Registry

REGISTRY = Registry.discover()


def parse(line, command="run", **environment):
    return Arguments(REGISTRY, REGISTRY.commands[command]).parse(shlex.split(line), environment)


@pytest.mark.parametrize("value", ["--", "-x", "--help", "a=b", "--top_k", "-"])
def test_a_value_is_whatever_follows_its_flag(value):
    assert parse(f"-p {value}")["prompt"] == parse(f"--prompt={value}")["prompt"] == value


@pytest.mark.parametrize(
    "off", ["--mlock off", "--mlock=0", "--mlock false", "--mlock --mlock=false"]
)
def test_a_switch_that_is_turned_off_wins_over_its_variable(off):
    assert parse("", LLAMA_ARG_MLOCK="1")["mlock"] is True
    assert parse(off, LLAMA_ARG_MLOCK="1")["mlock"] is False


def test_a_bare_flash_attn_leaves_the_next_flag_alone():
    assert parse("-fa --mlock")["mlock"]
    assert parse("-fa -ngl 9 --keep -1 -fa")["gpu_layers"] == 9


def test_a_source_may_begin_with_a_dash_after_two():
    assert parse("-o out.gguf -- -odd", "convert")["source"] == "-odd"


@pytest.mark.parametrize("name", REGISTRY.commands)
def test_help_names_every_flag(name, capsys):
    command = REGISTRY.commands[name]
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help-all"])
    words = capsys.readouterr().out.replace(",", " ").split()
    for option in (*command.options, *(REGISTRY.options.values() if command.loads_engine else ())):
        flags = [option.name.upper()] if option.positional else option.flags + option.negations
        assert set(flags) <= set(words)


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("$RUN <&-", 0, ""),
        ("$RUN -p x >&- 2>&-", 0, ""),
        (r"printf 'caf\351\n' | $RUN", 0, "reply 2 tokens"),
        ("$RUN -p x --log-file /dev/full", 0, "Cannot write to /dev/full"),
        ("$BEE plugins --json >/dev/full", 2, "error: No space left"),
    ],
)
def test_closed_full_and_garbled_streams_leave_no_traceback(tiny, line, status, said):
    if "/dev/full" in line and sys.platform != "linux":
        pytest.skip("only Linux has /dev/full")
    bee = f"{sys.executable} -m bee_core"
    variables = {"BEE": bee, "RUN": f"{bee} run -m {tiny()} -n 2 -t 1"}
    variables |= {"PYTHONUNBUFFERED": "", "PYTHONIOENCODING": "utf-8:strict"}
    done = subprocess.run(["sh", "-c", line], env=os.environ | variables, capture_output=True)
    complaints = done.stderr.decode()
    assert done.returncode == status, complaints
    assert said in complaints
    assert "Traceback" not in complaints


@pytest.mark.parametrize("name", ["run", "serve", "plan"])
def test_plain_help_is_one_screen(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    with pytest.raises(SystemExit, match="0"):
        main(["help", name])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 28
    assert any(line.lstrip().startswith("--model, -m") for line in lines)
    assert "--help-all" in lines[-1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("model.gguf 'Hi there'", {"model": "model.gguf", "prompt": "Hi there"}),
        ("models/a.gguf Hi there", {"model": "models/a.gguf", "prompt": "Hi there"}),
        ("-m M hello", {"model": "M", "prompt": "hello"}),
        ("owner/repo:Q8_0", {"hf_repo": "owner/repo:Q8_0", "model": None, "prompt": None}),
        ("hf.co/owner/repo --temp 0 Hi", {"hf_repo": "hf.co/owner/repo", "prompt": "Hi"}),
        ("-c 32k --ngl 9", {"ctx_size": 32768, "gpu_layers": 9}),
        ("--load-mode mlock", {"mmap": False, "mlock": True}),
    ],
)
def test_lines_as_people_type_them(line, expected):
    settings = parse(line)
    assert {name: settings[name] for name in expected} == expected


def test_half_a_flag_suggests_the_whole():
    with pytest.raises(ConfigError, match=r"Did you mean --ctx-size\?"):
        parse("--ctx 4096")


def test_the_words_of_settings_state_them_again():
    first = parse("M -l 5+1 -l 6-inf --fit off --no-mmap --stop -x", LLAMA_ARG_MLOCK="1")
    again = parse(shlex.join(word for words in first.words.values() for word in words))
    assert dict(again) == dict(first)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_SETTINGS", str(tmp_path / "settings.toml"))
    return (tmp_path / "settings.toml").write_bytes


def test_a_flag_beats_a_variable_which_beats_the_settings_file(saved):
    saved(
        b'\xef\xbb\xbfc = "8k"\r\ntop_k = 5\r\ntemp = 0.1\r\nmmap = false\r\nport = 9\r\n'
        b'hf-repo = "a/b"\r\nchat-template-kwargs = {a = true}\r\n'
        b'[run]\r\ntop-k = 6\r\nstop = ["x", "y"]\r\n'
    )
    settings = parse("-m M --temp 0.3", LLAMA_ARG_TEMP="0.2", LLAMA_ARG_CTX_SIZE="512")
    names = ("temperature", "ctx_size", "top_k", "mmap", "stop", "hf_repo", "chat_template_kwargs")
    assert [settings[name] for name in names] == [0.3, 512, 6, False, ("x", "y"), None, {"a": True}]
    serving = parse("", "serve")
    assert [serving[name] for name in ("port", "top_k", "ctx_size")] == [9, 5, 8192]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"ctk = q8_0", "not TOML"),
        (b"tempp = 1", "--temp"),
        (b'[run]\nc = "x"', "--ctx-size"),
        (b"[server]\nport = 1", r"\[server\].*\[serve\]"),
    ],
)
def test_a_fault_in_the_settings_file_names_the_file(saved, text, named):
    saved(text)
    with pytest.raises(ConfigError, match=rf"settings\.toml.*{named}"):
        parse("")


def test_a_list_in_the_settings_file_keeps_every_item(saved):
    saved(
        b'spec-type = ["copyspec", "draft"]\nsamplers = ["top_k", "temp"]\ntools = [{name = "a"}]'
    )
    settings = parse("")
    assert settings["spec_type"] == ("copyspec", "draft")
    assert settings["samplers"] == ("top_k", "temperature")
    assert settings["tools"] == '[{"name": "a"}]'


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("system_prompt", "-sysf F"),
        ("system_prompt", "--raw"),
        ("chat_template_file", "--chat-template chatml"),
        ("grammar_file", "-j {}"),
        ("spec_draft_hf", "-md D"),
    ],
)
def test_a_flag_beats_the_settings_files_other_way_to_say_it(saved, name, line):
    saved(f'{name} = "saved"'.encode())
    assert (parse("")[name], parse(line)[name]) == ("saved", None)


def test_a_question_may_stand_alone_when_the_model_is_saved(saved):
    saved(b'model = "M"')
    settings = parse("'Why is that?'")
    assert (settings["model"], settings["prompt"]) == ("M", "Why is that?")
    assert parse("'my model.gguf'")["model"] == "my model.gguf"


@pytest.mark.parametrize(("word", "flag"), [("\u2014temp", "--temp"), ("\u2013ngl", "-ngl")])
def test_a_flag_with_a_typeset_dash_is_not_taken_for_the_prompt(word, flag):
    with pytest.raises(ConfigError, match=f"dash.* as {flag}"):
        parse(f"M {word} 0 Hello")


def test_a_pasted_address_is_a_repository():
    address = "https://huggingface.co/a/b/blob/main/m.gguf"
    assert parse(address)["hf_repo"] == address


def test_half_of_a_commands_name_finds_it(bee):
    assert "Did you mean models pull?" in bee("pull", "a/b").err


def test_a_foreign_flag_takes_its_values_with_it_or_is_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for flag, foreign in FOREIGN.items():
        arguments = Arguments(REGISTRY, REGISTRY.commands["bench"])
        if flag in arguments._by_flag:  # A plugin may have made it work.
            continue
        try:
            settings = arguments.parse([flag, *["7"] * foreign.values, "-c", "99"], {})
        except ConfigError as fault:
            said = str(fault)
        else:
            assert settings.stated == {"ctx_size"}
            said = "".join(arguments.notices)
        assert (flag in said and foreign.reason in said) or foreign.flags[0] in VARIABLES
    assert (os.environ["HF_HUB_OFFLINE"], os.environ["HF_TOKEN"]) == ("1", "7")


def test_a_flag_of_the_other_command_says_so():
    with pytest.raises(ConfigError, match="bee serve"):
        parse("--port 1")


@pytest.mark.parametrize(("architecture", "flag"), [("clip", "--mmproj"), ("dflash", "-md")])
def test_a_companion_given_as_the_model_names_its_flag(bee, tmp_path, architecture, flag):
    writer = gguf.GGUFWriter(tmp_path / "part.gguf", architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert f"with {flag}," in bee("run", tmp_path / "part.gguf", "Hi").err


def test_run_cuts_a_thought_at_its_budget(bee, tiny):
    template = "{{ messages[0].content }}<|im_start|>assistant\n<think>\n"
    words = ("run", tiny("qwen3"), "Hi", "-t", 1, "-n", 12, "--chat-template", template, "--json")
    assert "</think>" not in bee(*words).json()["text"]
    cut = bee(*words, "--reasoning-budget", 3, "--reasoning-budget-message", "Ok").json()
    assert bytes(cut["tokens"][3:5]) == b"Ok"
    assert "</think>" in cut["text"]
