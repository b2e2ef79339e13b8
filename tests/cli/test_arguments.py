"""Command lines, help, and the streams that the program is started with."""

import os
import shlex
import subprocess
import sys

import pytest

from bee_core.cli.arguments import Arguments
from bee_core.cli.main import main
from bee_core.plugins.registry import Registry

REGISTRY = Registry.discover()


def parse(line, command="run", **environment):
    return Arguments(REGISTRY, REGISTRY.commands[command]).parse(shlex.split(line), environment)


@pytest.mark.parametrize("value", ["--", "-x", "--help", "a=b", "--top_k", "-"])
def test_a_value_is_whatever_follows_its_flag(value):
    assert parse(f"-p {value}")["prompt"] == parse(f"--prompt={value}")["prompt"] == value


@pytest.mark.parametrize("off", ["--mlock off", "--mlock=0", "--mlock --mlock=false"])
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
        main(["help", *name.split()])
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
