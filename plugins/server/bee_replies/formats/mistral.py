"""Mistral: [TOOL_CALLS]f[ARGS]{"a": 1}, or in Nemo [TOOL_CALLS][{"name": "f", "arguments": ...}]"""

import hashlib
import re

import attrs

from bee_core.contracts.replies import CallReader, Json, ReplyFormat, ThoughtMarkers
from bee_core.contracts.scanner import Reading, spaced

from .qwen_json import BARE_OPENING, HEAD

_NAMED = spaced(r"\[TOOL_CALLS\] ([^\s\[]{1,128})(?:\[CALL_ID\]\w{0,32})?\[ARGS\] (?=\{)")
_AFTER_ARGUMENTS = spaced(r' (?:, "id" : "[^"]{0,64}" )?\}')


def _read(call: CallReader) -> Reading[None]:
    scanner = call.scanner
    if head := (yield from scanner.match(_NAMED)):
        if call.begin(head[1]):
            yield from call.copy_json(call.write)
        return
    tagged = bool((yield from scanner.match(spaced(r"\[TOOL_CALLS\] \["))))
    head = yield from scanner.match(HEAD)
    if head and call.begin(head[1], tagged=tagged, leading=not tagged):
        yield from call.copy_json(call.write)
        yield from scanner.match(_AFTER_ARGUMENTS)
        yield from scanner.match(spaced(r" [,\]]"))


def _short_id(identifier: str) -> str:
    """These templates refuse an id that is not nine letters and digits."""
    if re.fullmatch("[A-Za-z0-9]{9}", identifier):
        return identifier
    return hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:9]


def _adapt(message: Json) -> Json:
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(str(message.get("tool_call_id")))}
    calls = [
        {**call, "id": _short_id(str(call.get("id")))} for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


FORMAT = ReplyFormat(
    name="mistral",
    detect=lambda source: "[TOOL_CALLS]" in source and "[ARGS]" in source,
    thought=ThoughtMarkers("[THINK]", "[/THINK]"),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening=rf"\[TOOL_CALLS\]|{BARE_OPENING}",
    read=_read,
    arguments=lambda rules: rules.json(),
    call='"[TOOL_CALLS]" {name} ("[CALL_ID]" /[A-Za-z0-9]{9}/)? "[ARGS]" {arguments}',
    between_calls=r"/\n/?",
    adapt=_adapt,
)
LIST_FORMAT = attrs.evolve(
    FORMAT,
    name="mistral-list",
    detect=lambda source: "[TOOL_CALLS]" in source,
    call=r"""/\{"name": ?"/ {name} /", ?"arguments": ?/ {arguments} """
    r"""/(, ?"id": ?"[A-Za-z0-9]{9}")?\}/""",
    between_calls="/, ?/",
    around_calls=(r'"[TOOL_CALLS]" / ?\[/', '"]"'),
)
