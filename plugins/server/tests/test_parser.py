"""Model text to reasoning, text and calls."""

import json

import pytest
from bee_server.reading.calls import CallForm
from bee_server.reading.parser import Layout, ReplyParser
from bee_server.task import Tool
from hypothesis import given, settings
from hypothesis import strategies as st

SCHEMA = {
    "$defs": {"Name": {"type": "string"}},
    "properties": {
        "path": {"$ref": "#/$defs/Name"},
        "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "line": {"type": "integer"},
        "force": {"type": "boolean"},
        "tags": {"type": "array"},
    },
}
TOOLS = [Tool("write", "", SCHEMA, False)]
TAGGED = Layout(thoughts=True, tools=TOOLS)
OPENED = Layout(thoughts=True, in_thought=True, tools=TOOLS)
BARE = Layout(thoughts=True, tools=TOOLS, form=CallForm.BARE)
CALL = '<tool_call>\n{"name": "write", "arguments": {"path": "a"}}\n</tool_call>'
WRITE_A = ("write", {"path": "a"})


def xml(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=write>\n{body}</function>\n</tool_call>"


def tagged(inner):
    return f"<tool_call>{inner}</tool_call>"


def parse(layout, *pieces):
    """The blocks, rebuilt from the deltas as a client would."""
    parser, blocks = ReplyParser(layout), []
    for deltas in [*map(parser.feed, pieces), parser.feed("", last=True)]:
        for delta in deltas:
            if delta.opens:
                blocks.append([delta.block.name or delta.block.kind, ""])
            blocks[-1][1] += delta.text
    assert [text for _, text in blocks] == [block.text for block in parser.blocks]
    return blocks


def decoded(blocks):
    prose = ("text", "reasoning")
    return [(name, text if name in prose else json.loads(text)) for name, text in blocks]


# fmt: off
CASES = [
    (TAGGED, " Hello 🐝\n", [("text", " Hello 🐝\n")]),
    (TAGGED, "<think>\nHm.\n</think>\n\nYes", [("reasoning", "Hm."), ("text", "Yes")]),
    (TAGGED, "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
    (OPENED, "Hm</think>Yes </think>", [("reasoning", "Hm"), ("text", "Yes </think>")]),
    (OPENED, "never closed </thi", [("reasoning", "never closed </thi")]),
    (TAGGED, "The tag <think> opens", [("text", "The tag <think> opens")]),
    (Layout(), f"<think>a</think>{CALL}", [("text", f"<think>a</think>{CALL}")]),
    (TAGGED, f"Sure.\n\n{CALL}\n{CALL}\n", [("text", "Sure."), WRITE_A, WRITE_A]),
    (OPENED, f"I will.\n{CALL}", [("reasoning", "I will."), WRITE_A]),
    (OPENED, f"a{xml(path='a')}\n</think>\nb", [("reasoning", "a"), WRITE_A, ("text", "b")]),
    (OPENED, "A <tool_call> tag</think>b", [("reasoning", "A <tool_call> tag"), ("text", "b")]),
    (TAGGED, tagged('{"arguments": {"path": "a"}, "name": "write"}'), [WRITE_A]),
    (TAGGED, tagged(r'{"name": "write", "arguments": "{\"path\": \"a\"}"}'), [WRITE_A]),
    (TAGGED, tagged('{"name": "write"}'), [("write", {})]),
    (TAGGED, tagged('{"name": "other", "arguments": {}}'), [("other", {})]),
    (TAGGED, tagged('{"name": "write", "arguments": {"tags": [1'), [("write", {"tags": [1]})]),
    (TAGGED, tagged('{"name": "write", "arguments": {"text": "a\nb \\d \\u00e9}</tool_call>"}}'),
     [("write", {"text": "a\nb \\d é}</tool_call>"})]),
    (TAGGED, tagged('{"no": "name"}'), [("text", tagged('{"no": "name"}'))]),
    (TAGGED, '<tool_call>\n{"na', [("text", '<tool_call>\n{"na')]),
    (TAGGED, xml(path=12, text="null", line=12, force=True, tags='["a"]', more="x y"),
     [("write", {"path": "12", "text": "null", "line": 12, "force": True, "tags": ["a"],
                 "more": "x y"})]),
    (TAGGED, xml(text='  "a"\n\n</parameter> or </function> b\n', line="1e999"),
     [("write", {"text": '  "a"\n\n</parameter> or </function> b\n', "line": "1e999"})]),
    (TAGGED, xml(text=""), [("write", {"text": ""})]),
    (TAGGED, xml(), [("write", {})]),
    (TAGGED, xml(path="a").replace("</parameter>\n", ""), [WRITE_A]),
    (TAGGED, xml(path="a").removesuffix("\n</tool_call>"), [WRITE_A]),
    (BARE, '{"name": "write", "parameters": {"path": "a"}}', [WRITE_A]),
    (BARE, '; '.join(['{"type": "function", "name": "write", "parameters": {"path": "a"}}'] * 2),
     [WRITE_A, WRITE_A]),
    (BARE, '{"name": "Ann", "parameters": {}}', [("text", '{"name": "Ann", "parameters": {}}')]),
]
# fmt: on


@pytest.mark.parametrize(("layout", "text", "expected"), CASES)
def test_a_reply_reads_the_same_at_every_split(layout, text, expected):
    whole = parse(layout, text)
    assert decoded(whole) == expected
    assert parse(layout, *text) == whole
    for cut in range(len(text)):
        assert parse(layout, text[:cut], text[cut:]) == whole


@pytest.mark.parametrize("head", [CALL[: CALL.index('a"}')], xml(text="@").partition("@")[0]])
def test_long_arguments_are_sent_as_they_come(head):
    parser = ReplyParser(TAGGED)
    parser.feed(head)
    assert [delta.text for delta in parser.feed("one line")] == ["one line"]


FRAGMENTS = st.sampled_from([
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "</function>",
    "<parameter=text>", "<parameter=line>", "</parameter>", '{"name": "write"', ', "arguments": {',
    ', "parameters": {', '<tool_call>{"name": "write", "arguments": {', "<tool_call><function=f>",
    *'{}[]",:;\\<\n a1é', " " * 9, "\\u00", "NaN",
])  # fmt: skip


@settings(max_examples=150)
@given(st.sampled_from([TAGGED, OPENED, BARE]), st.lists(FRAGMENTS, min_size=4, max_size=30))
def test_any_text_reads_the_same_whole_and_streamed(layout, fragments):
    text = "".join(fragments)
    assert parse(layout, text) == parse(layout, *text) == parse(layout, *fragments)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.text(), st.lists(VALUES, max_size=3))
def test_arguments_survive_either_form(text, tags):
    arguments = {"text": text, "tags": tags}
    as_json = tagged(json.dumps({"name": "write", "arguments": arguments}))
    for call in (as_json, xml(text=text, tags=json.dumps(tags))):
        assert decoded(parse(TAGGED, *call)) == [("write", arguments)]
