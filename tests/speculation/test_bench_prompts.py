import gzip
import json

import pytest

from bee_core import BeeError
from bee_core.cli import bench_prompts
from bee_core.files import ListedPrompt, read_prompts
from bee_core.plugins.registry import Registry

RECORDS = [
    {"category": "maths", "turns": ["Two\nlines", "A second turn"]},
    {"task_id": "7", "prompt": "def f():"},
    {"category": "maths", "question": "Café?"},
]
JSON_LINES = "\n".join(map(json.dumps, RECORDS)) + "\n\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("set.jsonl", JSON_LINES.encode()),
        ("set.txt", JSON_LINES.encode("utf-16")),
        ("set.jsonl.gz", gzip.compress(JSON_LINES.encode())),
    ],
)
def test_json_lines_are_read_however_they_are_stored(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    expected = [("Two\nlines", "maths"), ("def f():", "set"), ("Café?", "maths")]
    assert read_prompts(tmp_path / name) == expected


def test_plain_lines_are_prompts(tmp_path):
    (tmp_path / "mine.txt").write_bytes(b"\xef\xbb\xbf42\r\n\r\n{x} squared\r\n")
    assert read_prompts(tmp_path / "mine.txt") == [("42", "mine"), ("{x} squared", "mine")]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "Line 2"),
        ("a.jsonl", b'{"answer": "a"}', "Line 1.*turns, prompt"),
        ("a.txt", b" \n", "no prompts"),
        ("a.gz", gzip.compress(b"prompt", mtime=0)[:-9], "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BeeError, match=named):
        read_prompts(tmp_path / name)


def test_a_sample_spans_each_category():
    prompts = [ListedPrompt(str(n), "many") for n in range(10)] + [ListedPrompt("one", "few")]
    assert [prompt.text for prompt in bench_prompts.sample(prompts, 2)] == ["0", "5", "one"]


def test_each_strategy_is_measured_alone_and_together(four_letters, tmp_path, capsys):
    pytest.importorskip("bee_spec_copyspec")
    pytest.importorskip("bee_spec_ddtree")
    (tmp_path / "set.jsonl").write_text(JSON_LINES)
    model = four_letters("qwen3")
    settings = Registry.discover().settings(
        model=model, model_draft=model, spec_type="copyspec", spec_branch_budget=2, draft_max=4,
        max_tokens=21, spec_dm_adaptive=False, threads=1, backend="cpu",
    )  # fmt: skip
    assert bench_prompts.run(settings.replace(prompts=tmp_path / "set.jsonl", json=True)) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["category"] for row in rows] == ["maths", "set", "all"] * 4
    assert all(row["same_text"] == row["prompts"] for row in rows)
    whole = {row["strategy"]: row for row in rows[2::3]}
    assert list(whole) == ["none", "copyspec", "draft", "copyspec,draft,ddtree"]
    assert whole["none"]["tokens_per_step"] == whole["none"]["speed_up"] == 1
    assert (whole["draft"]["tokens_per_step"], whole["draft"]["acceptance"]) == (5, 1)
    bench_prompts.print_table(rows)
    assert "100%" in capsys.readouterr().out
