"""A model's reply, read into thoughts, text and calls. The first byte picks the layout."""

import json
from collections.abc import Iterable, Iterator
from random import Random

from bee_replies import bee_reply_formats
from bee_replies.calls import Calls

from bee_core.contracts.replies import Tool
from bee_core.testing.tiny_models import tiny_file
from bee_core.text.reply_parser import ReplyParser
from bee_core.text.tokenizer import Tokenizer

from .documents import RawMutator

SCHEMA = {"properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}
VOCABULARY = Tokenizer(tiny_file())
FORMATS = {each.name: each for each in bee_reply_formats()}
LAYOUTS = [(name, thinking) for name in FORMATS for thinking in (False, True)]
CALL = '{"name": "write", "arguments": {"text": "a\\n\\u00e9", "line": [1, {"b": null}]}}'
REPLIES = (
    f"<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{CALL}\n</tool_call>",
    '<tool_call>{"arguments": "{\\"line\\": 1}", "name": "write"}</tool_call>',
    "<tool_call>\n<function=write>\n<parameter=text>\né\n</parameter>\n"
    "<parameter=line>\n12\n</parameter>\n</function>\n</tool_call>",
    f"{CALL}; {CALL}",
    "<tool_call>write<arg_key>line</arg_key><arg_value>1</arg_value></tool_call>",
    '<|tool_call>call:write{text:<|"|>a<|"|>,line:[1]}<tool_call|>',
    '[TOOL_CALLS]write[ARGS]{"line": 1}',
    '<|channel|>commentary to=functions.write json<|message|>{"line": 1}',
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


def _read(layout: tuple[str, bool], pieces: Iterable[str]) -> list[list[str]]:
    """The blocks, rebuilt from the deltas as a client would."""
    own, blocks = FORMATS[layout[0]], []
    parser = ReplyParser(VOCABULARY, VOCABULARY.encode(own.thought.open * layout[1]), own.thought)
    formats = [own, *(FORMATS[name] for name in own.also_reads)]
    parser.calls = Calls(formats, [Tool("write", SCHEMA)], parser)
    for piece in (*pieces, None):
        parser.feed(piece or "", last=piece is None)
        for delta in parser.take()[1]:
            if delta.opens:
                blocks.append([delta.kind, delta.name, ""])
            blocks[-1][2] += delta.text
    return blocks


def check(data: bytes) -> bool:
    layout, text = LAYOUTS[sum(data[:1]) % len(LAYOUTS)], data[1:].decode(errors="replace")
    size = 1 + len(text) % 5 + len(text) // 200
    whole = _read(layout, [text])
    assert whole == _read(layout, (text[at : at + size] for at in range(0, len(text), size)))
    calls = [arguments for kind, _, arguments in whole if kind == "call"]
    if "<" not in text and "THINK" not in text and not calls:
        assert "".join(words for *_, words in whole).strip() == text.strip(), "text was lost"
    if "{" not in text and "[" not in text:  # Bee writes an XML call's JSON, so it must be sound.
        for arguments in calls[:-1]:
            json.loads(arguments)
    return True
