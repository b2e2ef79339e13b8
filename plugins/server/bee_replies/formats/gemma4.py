"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

import re

from bee_core.contracts.replies import CallReader, ReplyFormat, ThoughtMarkers
from bee_core.contracts.scanner import Reading, spaced

from ..json_text import dump, escaped, parse_word

_QUOTE, _END = '<|"|>', "<tool_call|>"
_HEAD = spaced(r"<\|tool_call> call:([^\s<>{]{1,128}) (?=\{)")
_PUNCTUATION = rf"{re.escape(_QUOTE)}|[{{}}\[\],:]"


def _read(call: CallReader) -> Reading[None]:
    scanner = call.scanner
    if not ((head := (yield from scanner.match(_HEAD))) and call.begin(head[1])):
        return
    depth, bare = 0, list[str]()
    while mark := (yield from scanner.copy_until(_PUNCTUATION, bare.append)):
        if word := "".join(bare).strip():
            call.write(dump(word.strip('"') if mark[0] == ":" else parse_word(word)))
        bare.clear()
        if mark[0] == _QUOTE:
            call.write('"')
            if (yield from scanner.copy_until(re.escape(_QUOTE), lambda s: call.write(escaped(s)))):
                call.write('"')
            continue
        call.write(mark[0])
        depth += (mark[0] in "{[") - (mark[0] in "}]")
        if not depth:
            break
    yield from scanner.match(spaced(f" {re.escape(_END)}"))


FORMAT = ReplyFormat(
    name="gemma4",
    detect=lambda source: "<|tool_call>" in source,
    thought=ThoughtMarkers("<|channel>thought", "<channel|>"),
    markers=("<|tool_call>", _END, _QUOTE),
    opening=r"<\|tool_call>",
    read=_read,
    arguments=lambda rules: rules.json(quote=_QUOTE),
    call='"<|tool_call>call:" {name} {arguments} "<tool_call|>"',
    between_calls=r"/\n/?",
)
