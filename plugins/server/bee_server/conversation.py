"""From the messages that a client sent to a prompt."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from bee_core import Engine, Prompt, RequestError

from .fields import Json
from .task import Chat, Task

T = TypeVar("T")

# Claude Code opens its system prompt with this line, and changes it in every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\n]*;?)*\s*")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def note_part(what: str) -> Json:
    """Stands for a block that the model cannot be shown. A refusal would fail every later turn."""
    return text_part(f"[{what}, which cannot be shown here]")


def reference_part(name: str) -> Json:
    """What a search for tools found. Every tool is in the prompt already."""
    return text_part(f"[The tool {name} can now be called]")


def image_part(load: Callable[[str], Json], source: str) -> Json:
    """An image that cannot be had is refused only later, if it is in the newest message."""
    try:
        return load(source)
    except RequestError as fault:
        return {"type": "image", "fault": str(fault)}


def call_record(identifier: str, name: str, arguments: object) -> Json:
    """An earlier tool call. Its arguments may be an object or JSON text."""
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def whole_arguments(text: str) -> Json:
    """Arguments that were cut off must not pass for whole ones: half a file would be written."""
    try:
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False)  # 1e999 parses, but cannot be sent on.
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def chat_text(engine: Engine, task: Task) -> str:
    return _through(engine.render, engine, task)


def chat_prompt(engine: Engine, task: Task) -> Prompt:
    assert task.chat is not None
    return _through(engine.prepare, engine, task)


def _through(make: Callable[..., T], engine: Engine, task: Task) -> T:
    """An image that fails is refused in the user's newest message, and elsewhere becomes a note."""
    assert task.chat is not None
    messages = _with_one_opening(task.chat.messages)
    arguments = task.options | _template_arguments(engine, task.chat)
    newest = len(messages) - (messages[-1]["role"] == "user")
    try:
        return make(_checked(messages), **arguments)
    except RequestError as fault:
        if (earlier := [*map(_without_images, messages[:newest])]) == messages[:newest]:
            raise
        task.warnings.append(f"Earlier images were left out of the prompt. {fault}")
    return make(_checked(earlier + messages[newest:]), **arguments)


def _template_arguments(engine: Engine, chat: Chat) -> dict[str, Any]:
    last = chat.messages[-1]
    prefills = chat.add_generation_prompt and engine.settings["prefill_assistant"]
    unfinished = last["role"] == "assistant" and not last.get("tool_calls")
    continues = chat.continue_final_message or (prefills and unfinished)
    if continues and len(chat.messages) == 1:
        raise _empty()
    if continues:
        _plain(last)
    return {
        "tools": [tool.definition() for tool in chat.tools] or None,
        "tool_choice": chat.tool_choice,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": continues,
    }


def _with_one_opening(messages: list[Json]) -> list[Json]:
    """Leading system messages become one. Later ones stay put, so the prefix can be reused."""
    count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    texts = [_BILLING_LINE.sub("", _plain(message)) for message in messages[:count]]
    if opening := "\n\n".join(filter(None, texts)):
        return [{"role": "system", "content": [text_part(opening)]}, *messages[count:]]
    if count == len(messages):
        raise _empty()
    return messages[count:]


def _checked(messages: list[Json]) -> list[Json]:
    for part in (part for message in messages for part in message["content"]):
        if "fault" in part:
            raise RequestError(part["fault"])
    return messages


def _without_images(message: Json) -> Json:
    parts = [note_part("An image") if p["type"] == "image" else p for p in message["content"]]
    return message | {"content": parts}


def _plain(message: Json) -> str:
    if any(part["type"] != "text" for part in message["content"]):
        raise RequestError(f"A {message['role']} message takes no image. Put it in the user's.")
    return "\n".join(part["text"] for part in message["content"])


def _empty() -> RequestError:
    return RequestError("The conversation is empty. Give it a message from the user.")
