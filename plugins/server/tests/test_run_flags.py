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


@pytest.mark.parametrize(
    ("flag", "text", "named"),
    [
        ("-j", "{}", "--json-schema-file"),
        ("--grammar", 'root ::= "a"', "--grammar-file"),
        ("--grammar-file", "\n", "is empty"),
        ("-jf", "{,}", "is not JSON"),
        ("--tools", "7", "list of tools"),
    ],
)
def test_a_mistake_with_a_file_names_it(run, tmp_path, flag, text, named):
    (file := tmp_path / "mine").write_text(text)
    said = run(flag, file, status=2)
    assert named in said
    assert str(file) in said


def test_a_schema_in_openais_wrappers_still_binds(run):
    named = {"name": "size", "schema": SIZE}
    for wrapped in (named, {"type": "json_schema", "json_schema": named}):
        assert json.loads(run("-j", json.dumps(wrapped), "-n", 200)) == {"size": "s"}


@pytest.mark.parametrize(
    "tools",
    [
        {"type": "function", "function": {"name": "tea", "parameters": SIZE}},
        [{"name": "tea", "input_schema": SIZE}],
        {"tools": [{"name": "tea", "inputSchema": SIZE}]},
    ],
)
def test_tools_keep_their_parameters_in_other_peoples_forms(run, tools):
    result = json.loads(run("--tools", json.dumps(tools), "--tool-choice", "tea", "--json"))
    assert result["tool_calls"] == [{"name": "tea", "arguments": {"size": "s"}}]
