"""Qwen3-Coder and Qwen 3.5 on: <tool_call><function=f><parameter=a>1</parameter></function>..."""

from bee_core.contracts.replies import CallReader, ReplyFormat, Tags
from bee_core.contracts.scanner import Reading, spaced

_TAGS = Tags(
    key="<parameter=",
    value=">",
    value_end="</parameter>",
    end="</function>",
    call_end="</tool_call>",
    padded=True,
)
# After a sentence, these models often leave out the opening tag.
_HEAD = spaced(
    r"(<tool_call> )?<function=([^\s<>]{1,128})>(?= (?:<parameter=|</function>|</tool_call>))"
)


def _read(call: CallReader) -> Reading[None]:
    head = yield from call.scanner.match(_HEAD)
    if head and call.begin(head[2], tagged=bool(head[1])):
        yield from call.copy_tagged(_TAGS)
        yield from call.scanner.match(spaced(" </tool_call>"))


FORMAT = ReplyFormat(
    name="qwen-xml",
    detect=lambda source: "<parameter=" in source,
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>|<function=",
    read=_read,
    also_reads=("qwen-json",),
    arguments=lambda rules: rules.tagged(_TAGS),
    call=r""""<tool_call>" /[ \n]{0,2}<function=/ {name} ">" {arguments} /\n?<\/tool_call>/""",
)
