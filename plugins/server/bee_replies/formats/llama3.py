"""Llama 3: {"name": "f", "parameters": {"a": 1}}, marked by nothing but its place and its name."""

from bee_core.contracts.replies import CallReader, ReplyFormat
from bee_core.contracts.scanner import Reading, spaced

from .qwen_json import BARE_OPENING, HEAD


def _read(call: CallReader) -> Reading[None]:
    scanner = call.scanner
    tagged = bool((yield from scanner.match(r"<\|python_tag\|>")))
    head = yield from scanner.match(HEAD)
    if head and call.begin(head[1], tagged=tagged, leading=not tagged):
        yield from call.copy_json(call.write)
        yield from scanner.match(spaced(r" \}"))
        yield from scanner.match(";")


FORMAT = ReplyFormat(
    name="llama3",
    detect=lambda source: "parameters" in source,
    markers=("<|python_tag|>",),
    opening=rf"<\|python_tag\|>|{BARE_OPENING}",
    read=_read,
    arguments=lambda rules: rules.json(),
    call=r""""<|python_tag|>"? /\{\s{0,8}("type": ?"function", ?)?"name": ?"/ {name} """
    r"""/",\s{0,8}"parameters": ?/ {arguments} /\s{0,4}\}/""",
    between_calls=r"/; ?|\n/",
)
