"""Model text to reasoning, text and calls, however it is cut into pieces."""

import json

import pytest
from bee_replies import bee_reply_formats
from bee_replies.calls import Calls
from hypothesis import given, settings
from hypothesis import strategies as st

from bee_core.contracts.replies import Tool
from bee_core.testing.tiny_models import tiny_file
from bee_core.text.reply_parser import ReplyParser
from bee_core.text.tokenizer import Tokenizer

VOCABULARY = Tokenizer(tiny_file())
FORMATS = {each.name: each for each in bee_reply_formats()}
MORE = {"text": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "tags": {"type": "array"}}
TOOLS = [Tool("read", {"properties": {"limit": {"type": "integer"}} | MORE})]


def xml(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=read>\n{body}</function>\n</tool_call>"


def tagged(arguments):
    return f'<tool_call>\n{{"name": "read", "arguments": {arguments}}}\n</tool_call>'


def start(name, prompt="", **options):
    own = FORMATS[name]
    parser = ReplyParser(VOCABULARY, VOCABULARY.encode(prompt), own.thought, **options)
    parser.calls = Calls([own, *(FORMATS[other] for other in own.also_reads)], TOOLS, parser)
    return parser


def parse(parser, *pieces):
    """The text, and the blocks rebuilt from the deltas as a client would."""
    text, blocks = "", []
    for number, piece in enumerate([*pieces, ""]):
        parser.feed(piece, last=number == len(pieces))
        more, deltas = parser.take()
        text += more
        for delta in deltas:
            if delta.opens:
                blocks.append([delta.name or delta.kind, ""])
            blocks[-1][1] += delta.text
    return text, blocks


def decoded(parsed):
    prose = ("text", "reasoning")
    return [(name, text if name in prose else json.loads(text)) for name, text in parsed[1]]


# What a grammar would have prevented is still read as well as it can be.
# fmt: off
UNGUIDED = [
    ("", " Hello 🐝\n", [("text", " Hello 🐝\n")]),
    ("", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
    ("<think>", "Hm</think>Yes </think>", [("reasoning", "Hm"), ("text", "Yes </think>")]),
    ("<think>", "never closed </thi", [("reasoning", "never closed </thi")]),
    ("", "The tag <think> opens", [("text", "The tag <think> opens")]),
    ("", '<tool_call>{"name": "read"}</tool_call>', [("read", {})]),
    ("", tagged('{"tags": [1').replace("1}", "1"), [("read", {"tags": [1]})]),
    ("", '<tool_call>{"no": 1}</tool_call>', [("text", '<tool_call>{"no": 1}</tool_call>')]),
    ("", '<tool_call>\n{"na', [("text", '<tool_call>\n{"na')]),
    ("", xml(tags='["a"]', more="x y", limit="1e999"),
     [("read", {"tags": ["a"], "more": "x y", "limit": "1e999"})]),
    ("", xml(text='  "a"\n\n</parameter> or </function> b\n'),
     [("read", {"text": '  "a"\n\n</parameter> or </function> b\n'})]),
    ("", xml(), [("read", {})]),
]
# fmt: on


@pytest.mark.parametrize(("prompt", "text", "expected"), UNGUIDED)
def test_odd_replies_are_read_as_they_were_meant(prompt, text, expected):
    whole = parse(start("qwen-json", prompt), text)
    assert decoded(whole) == expected
    assert parse(start("qwen-json", prompt), *text) == whole
    for cut in range(len(text)):
        assert parse(start("qwen-json", prompt), text[:cut], text[cut:]) == whole


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("qwen-json", tagged('{"text": "@')),
        ("qwen-xml", xml(text="@")),
        ("glm", "<tool_call>read<arg_key>text</arg_key><arg_value>@"),
        ("gemma4", '<|tool_call>call:read{text:<|"|>@'),
    ],
)
def test_long_arguments_are_sent_as_they_come_and_not_kept(name, head):
    parser = start(name)
    parser.feed(head.partition("@")[0] + "First,")
    parser.take()
    parser.feed("one line")
    assert [delta.text for delta in parser.take()[1]] == ["one line"]
    assert parser.scanner.rest == ""


FRAGMENTS = st.sampled_from([
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<function=read>", "</function>",
    "<parameter=text>", "<parameter=limit>", "</parameter>", '{"name": "read"', ', "arguments": {',
    '<tool_call>{"name": "read", "arguments": {', "<tool_call>read<arg_key>text</arg_key>",
    "<arg_value>", "</arg_value>", "<|tool_call>call:read{", '<|"|>', "[TOOL_CALLS]", "read[ARGS]{",
    "<|channel|>", "analysis<|message|>", "commentary", " to=functions.read",
    "<|message|>", "<|end|>", *'{}[]",:;\\<`\n a1é', " " * 9, "\\u00", "null",
])  # fmt: skip


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.lists(FRAGMENTS, min_size=4, max_size=30), st.booleans())
def test_any_text_reads_the_same_whole_and_streamed(name, fragments, opened):
    text, prompt = "".join(fragments), FORMATS[name].thought.open * opened
    whole = parse(start(name, prompt), text)
    assert whole == parse(start(name, prompt), *text) == parse(start(name, prompt), *fragments)
    assert whole[0] == text
