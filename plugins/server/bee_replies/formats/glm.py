"""GLM 4.5 on: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"""

from bee_core.contracts.replies import CallReader, ReplyFormat, Tags
from bee_core.contracts.scanner import Reading, spaced

_TAGS = Tags(
    key="<arg_key>",
    value=r"</arg_key>\n?<arg_value>",
    value_end="</arg_value>",
    end="</tool_call>",
    call_end="</tool_call>",
)
_HEAD = spaced(r"<tool_call> ([^\s<>]{1,128})(?= (?:<arg_key>|</tool_call>))")


def _read(call: CallReader) -> Reading[None]:
    if (head := (yield from call.scanner.match(_HEAD))) and call.begin(head[1]):
        yield from call.copy_tagged(_TAGS)


FORMAT = ReplyFormat(
    name="glm",
    detect=lambda source: "<arg_key>" in source,
    markers=(
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ),
    opening="<tool_call>",
    read=_read,
    arguments=lambda rules: rules.tagged(_TAGS),
    call='"<tool_call>" {name} {arguments}',
    between_calls=r"/\n/?",
)
