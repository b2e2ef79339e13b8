"""`bee run` with tools, a schema or a grammar."""

import json

import pytest

from bee_core.cli.main import main

SIZE = {"type": "object", "properties": {"size": {"enum": ["s"]}}, "required": ["size"]}


@pytest.fixture
def run(tiny_path, capsys):
    def run(*flags, status=0):
        words = [
            "run",
            "-m",
            tiny_path("json"),
            "-t",
            1,
            "-p",
            "Hi",
            "-rea",
            "off",
            "-s",
            1,
            *flags,
        ]
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_the_answer_follows_a_schema_or_a_grammar(run, tmp_path):
    (file := tmp_path / "yes.gbnf").write_text('root ::= "Yes"\r\n', encoding="utf-8-sig")
    assert run("--grammar-file", file) == "Yes\n"
    assert json.loads(run("-j", json.dumps(SIZE))) == {"size": "s"}


def test_calls_come_in_the_json_result(run, tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps([{"name": "tea", "parameters": SIZE}]))
    result = json.loads(run("--tools", file, "--tool-choice", "tea", "--json"))
    assert result["tool_calls"] == [{"name": "tea", "arguments": {"size": "s"}}]


def test_a_mistake_names_its_flag(run):
    assert "--json-schema is not JSON" in run("-j", "{", status=2)
    assert "--grammar-file" in run("--grammar", "a", "--grammar-file", "b", status=2)
