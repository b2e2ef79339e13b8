"""gpt-oss's Harmony: a reply is a series of messages, and a call is one with a recipient.

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}
"""

from bee_core.contracts.replies import CallReader, Json, ReplyFormat, ThoughtMarkers
from bee_core.contracts.scanner import Reading, spaced

_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_TYPE = r" (?:<\|constrain\|>)? (?:json|code)?"
# The recipient may come before the channel or after it.
_OPENING = spaced(rf"(?:{_CHANNEL} )?to=functions\.")
_HEAD = _OPENING + spaced(rf"([^\s<>]{{1,128}}) (?:{_CHANNEL})?{_TYPE}<\|message\|> (?=\{{)")
_FRAMING = spaced(
    rf"<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final|commentary){_TYPE}<\|message\|>"
)


def _read(call: CallReader) -> Reading[None]:
    if (head := (yield from call.scanner.match(_HEAD))) and call.begin(head[1]):
        yield from call.copy_json(call.write)


def _adapt(message: Json) -> Json:
    """The template takes a thought as `thinking`, and refuses one beside a call's own text."""
    thought = message.get("reasoning_content")
    if not thought or (message.get("tool_calls") and message["content"]):
        return message
    return message | {"thinking": thought}


FORMAT = ReplyFormat(
    name="harmony",
    detect=lambda source: "<|channel|>" in source,
    thought=ThoughtMarkers("<|channel|>analysis<|message|>", "<|end|>", _FRAMING),
    markers=("<|start|>", "<|constrain|>"),
    opening=_OPENING,
    read=_read,
    arguments=lambda rules: rules.json(),
    call=r""""<|start|>assistant"? ("<|channel|>commentary to=functions." {name} """
    r"""| " to=functions." {name} "<|channel|>commentary") """
    r"""/( ?<\|constrain\|>json| json)?<\|message\|>/ {arguments}""",
    between_calls='"<|end|>"',
    before_answer=r""""<|start|>assistant"? "<|channel|>final" """
    r"""/( ?<\|constrain\|>json)?<\|message\|>/""",
    adapt=_adapt,
)
