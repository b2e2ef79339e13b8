"""SmolLM3 calls as Qwen3 does, but its template leaves earlier calls out."""

import attrs

from bee_core.contracts.replies import ToolCall

from ..json_text import dump
from . import qwen_json


def _write(call: ToolCall) -> str:
    return f"<tool_call>\n{dump({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


FORMAT = attrs.evolve(
    qwen_json.FORMAT,
    name="smollm3",
    detect=lambda source: "Reasoning Mode: " in source and "/no_think" in source,
    write=_write,
)
