"""Lists of prompts, as people publish and save them."""

import gzip
import json

import pytest

from bee_core import RequestError
from bee_core.files import read_prompts

RECORDS = [{"instruction": "Café?", "category": "a"}, {"turns": ["Two\nlines", "Next"]}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + " \n  \n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["set.json", "set.JSONL", "set.txt", "set.JSON.GZ"])
@pytest.mark.parametrize("text", [LINES, json.dumps(RECORDS), json.dumps(RECORDS, indent=2)])
def test_lines_and_arrays_give_the_same_prompts_however_they_are_saved(read, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        data = text.replace("\n", "\r\n").encode(encoding)
        data = gzip.compress(data) if name.endswith("GZ") else data
        assert read(name, data) == [("Café?", "a"), ("Two\nlines", "set")]


def test_strings_are_prompts_and_brackets_alone_do_not_make_json(read):
    assert read("a.json", b'["One", "Two"]') == [("One", "a"), ("Two", "a")]
    assert read("a.txt", b"[INST] One\n[1, 2]") == [("[INST] One", "a"), ("[1, 2]", "a")]


def test_half_a_character_in_a_category_can_be_printed(read):
    assert read("a.jsonl", rb'{"text": "a", "category": "b\ud800"}')[0].category == "b?"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b'[\n"a",\n]', "not valid JSON.*line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b",}', "Line 2.*not valid JSON"),
        ("a.jsonl", b'```json\n{"text": "a"}\n```', "Line 1.*not valid JSON"),
        ("a.json", b'[{"text": "a"}, 7]', "Item 2.*no prompt"),
        ("a.json", b"[]", "no prompts"),
    ],
)
def test_broken_json_is_never_taken_for_plain_lines(read, name, data, cause):
    with pytest.raises(RequestError, match=cause):
        read(name, data)
