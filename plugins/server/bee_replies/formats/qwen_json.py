"""Qwen 2.5 and 3, Hermes, Granite 4: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

from bee_core.contracts.replies import CallReader, ReplyFormat
from bee_core.contracts.scanner import Reading, spaced

from ..json_text import arguments_object, dump, parse_json

BARE_OPENING = spaced(r'\{ "(?:name|type)"')
HEAD = spaced(
    r' \{ (?:"type" : "function" , )?"name" : "([^\s"\\]{1,128})" , '
    r'"(?:arguments|parameters)" : (?=\{)'
)
_END = spaced(" </tool_call>")


def _read(call: CallReader) -> Reading[None]:
    scanner = call.scanner
    tagged = bool((yield from scanner.match("<tool_call>")))
    if head := (yield from scanner.match(HEAD)):
        if not call.begin(head[1], tagged=tagged, leading=not tagged):
            return
        yield from call.copy_json(call.write)
        yield from scanner.match(spaced(r" \}"))
        yield from scanner.match(_END)
    elif tagged and (yield from scanner.match(spaced(r" (?=\{)"))):
        # The name comes late or the arguments are no object, so nothing can be streamed.
        parts: list[str] = []
        yield from call.copy_json(parts.append)
        yield from scanner.match(_END)
        match parse_json("".join(parts)):
            case {"name": str(name), **rest} if call.begin(name):
                call.write(dump(arguments_object(rest.get("arguments", rest.get("parameters")))))


FORMAT = ReplyFormat(
    name="qwen-json",
    detect=lambda source: "<tool_call>" in source,
    markers=("<tool_call>", "</tool_call>"),
    opening=f"<tool_call>|{BARE_OPENING}",
    read=_read,
    also_reads=("qwen-xml",),
    arguments=lambda rules: rules.json(),
    call=r""""<tool_call>" /[ \n]{0,2}\{\s{0,8}"name": ?"/ {name} /",\s{0,8}"arguments": ?/ """
    r"""{arguments} /\s{0,4}\}[ \n]{0,2}/ "</tool_call>" """,
)
