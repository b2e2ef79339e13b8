"""A model's reply, read into thoughts, text and calls. The first byte picks the layout."""

import json
from collections.abc import Iterable, Iterator
from random import Random

from bee_server.reading.calls import CallForm
from bee_server.reading.parser import Layout, ReplyParser
from bee_server.task import Tool

from .documents import RawMutator

SCHEMA = {"properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}
TOOLS = [Tool("write", "", SCHEMA, False)]
LAYOUTS = (
    Layout(thoughts=True, tools=TOOLS),
    Layout(thoughts=True, in_thought=True, tools=TOOLS),
    Layout(thoughts=True, tools=TOOLS, form=CallForm.BARE),
    Layout(thoughts=True),
)
CALL = '{"name": "write", "arguments": {"text": "a\\n\\u00e9", "line": [1, {"b": null}]}}'
REPLIES = (
    f"<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{CALL}\n</tool_call>",
    '<tool_call>{"arguments": "{\\"line\\": 1}", "name": "write"}</tool_call>',
    "<tool_call>\n<function=write>\n<parameter=text>\né\n</parameter>\n"
    "<parameter=line>\n12\n</parameter>\n</function>\n</tool_call>",
    f"{CALL}; {CALL}",
)
# The parser finds these with regular expressions, which give a fuzzer no hints.
MARKS = (
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "</function>",
    "<parameter=text>", "<parameter=line>", "</parameter>", '"name": "write"', '"arguments": {',
    "\\ud800", "\\u", "NaN", "1e999", "True", " " * 17, "[" * 1200, *'{}[]",:;\\\n',
)  # fmt: skip


def seeds() -> Iterator[bytes]:
    return (bytes([n]) + reply.encode() for n in range(len(LAYOUTS)) for reply in REPLIES)


def mutate(data: bytes, random: Random, raw: RawMutator) -> bytes:
    if random.random() < 0.5:
        return raw(data)
    at = random.randint(0, len(data))
    return data[:at] + random.choice(MARKS).encode() + data[at + random.choice([0, 0, 1, 9]) :]


def _read(layout: Layout, pieces: Iterable[str]) -> list[list[str]]:
    """The blocks, rebuilt from the deltas as a client would."""
    parser, blocks = ReplyParser(layout), []
    for deltas in [*map(parser.feed, pieces), parser.feed("", last=True)]:
        for delta in deltas:
            if delta.opens:
                blocks.append([delta.block.kind, delta.block.name, ""])
            blocks[-1][2] += delta.text
    assert [text for *_, text in blocks] == [block.text for block in parser.blocks]
    return blocks


def check(data: bytes) -> bool:
    layout, text = LAYOUTS[sum(data[:1]) % len(LAYOUTS)], data[1:].decode(errors="replace")
    size = 1 + len(text) % 5 + len(text) // 200
    whole = _read(layout, [text])
    assert whole == _read(layout, (text[at : at + size] for at in range(0, len(text), size)))
    calls = [arguments for kind, _, arguments in whole if kind == "call"]
    if "<" not in text and not calls:
        assert "".join(words for *_, words in whole).strip() == text.strip(), "text was lost"
    if "{" not in text and "[" not in text:  # Bee writes an XML call's JSON, so it must be sound.
        for arguments in calls[:-1]:
            json.loads(arguments)
    return True
