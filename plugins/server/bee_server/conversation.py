"""Fitting what clients send to what the model's chat template can show."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from bee_core import Engine, Prompt, RequestError
from bee_core.text import thinking

from .fields import Json
from .reading.calls import CallForm
from .task import Chat, Tool, check_length

# Claude Code opens its system prompt with this line, and changes it in every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\n]*;?)*\s*")
_TOOL_GUIDE = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def call_record(identifier: str, name: str, arguments: Json) -> Json:
    """An earlier tool call, as templates expect it."""
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


@attrs.frozen
class Traits:
    """What a template can show, found by trying it."""

    system: bool
    late_system: bool
    form: CallForm | None  # None: it knows no tools, so Bee describes them.
    parallel_calls: bool
    keeps_thoughts: bool
    thinks: bool

    @classmethod
    def probe(cls, engine: Engine) -> Traits:
        def render(*messages: Json, tools: Sequence[Json] | None = None) -> str:
            try:
                return engine.render(messages, tools=tools)
            except RequestError:
                return ""

        def calling(*values: str) -> str:
            calls = [call_record("call00001", "f", {"key": value}) for value in values]
            tool = Tool("f", "@tool", {"type": "object", "properties": {"key": {}}}, False)
            result = {"role": "tool", "tool_call_id": "call00001", "content": "@result"}
            return render(user, answer | {"tool_calls": calls}, result, tools=[tool.definition()])

        user: Json = {"role": "user", "content": "Hi"}
        answer: Json = {"role": "assistant", "content": ""}
        system = {"role": "system", "content": "@system"}
        form = _call_form(calling("@first"))
        return cls(
            system="@system" in render(system, user),
            late_system="@system" in render(user, answer, system, user),
            form=form,
            parallel_calls=form is not None and "@second" in calling("@first", "@second"),
            keeps_thoughts="@idea" in render(user, answer | {"reasoning_content": "@idea"}, user),
            thinks=thinking.CLOSE in engine.chat_template,
        )


def _call_form(text: str) -> CallForm | None:
    if not all(part in text for part in ("@tool", "@first", "@result")):
        return None
    if "<parameter=key>" in text:
        return CallForm.XML
    if "<tool_call>" in text:
        return CallForm.JSON
    return CallForm.BARE if '{"name": "f", "parameters"' in text else None


class Conversations:
    def __init__(self, engine: Engine) -> None:
        self.traits = Traits.probe(engine)
        self._engine = engine

    def text(self, chat: Chat, options: Json) -> str:
        messages, arguments, begun = self._fit(chat, options)
        return self._engine.render(messages, **arguments) + begun

    def prompt(self, chat: Chat, options: Json) -> Prompt:
        parts = (part for message in chat.messages for part in message["content"])
        check_length(sum(len(part.get("text", "")) for part in parts), self._engine.context_size)
        messages, arguments, begun = self._fit(chat, options)
        prompt = self._engine.prepare(messages, **arguments)
        return _extended(prompt, self._engine.tokenize(begun, add_special=False))

    def _fit(self, chat: Chat, options: Json) -> tuple[list[Json], Json, str]:
        """The messages, the template's arguments, and the words that the reply goes on from."""
        messages, begun = list(chat.messages), ""
        last = messages[-1]
        continues = chat.add_generation_prompt and self._engine.settings["prefill_assistant"]
        if continues and last["role"] == "assistant" and not last.get("tool_calls"):
            begun = _plain(messages.pop())
        if begun:  # An answer that has begun is past its thinking.
            variables = options["chat_template_kwargs"] | {"enable_thinking": False}
            options = options | {"chat_template_kwargs": variables}
        tools = [tool.definition() for tool in chat.tools if chat.tool_choice != "none"]
        guide = ""
        if self.traits.form is None:
            messages = [_calls_as_text(message) for message in messages]
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            guide, tools = _TOOL_GUIDE.format(tools=listing) if tools else "", []
        elif not self.traits.parallel_calls:
            messages = [each for message in messages for each in _one_call_each(message)]
        if not (messages := self._place_system(messages, guide)):
            raise RequestError("The conversation is empty. Give it a message from the user.")
        chat_arguments = {
            "tools": tools or None,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        return messages, options | chat_arguments, begun

    def _place_system(self, messages: list[Json], guide: str) -> list[Json]:
        """Leading system messages become one. Later ones stay put, so the prefix can be reused."""
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        texts = [_BILLING_LINE.sub("", _plain(message)) for message in messages[:count]]
        opening = "\n\n".join(filter(None, [*texts, guide]))
        rest = [
            each | {"role": "user"} if each["role"] == "system" and not self.traits.late_system
            else each
            for each in messages[count:]
        ]  # fmt: skip
        if not opening:
            return rest
        if self.traits.system:
            return [{"role": "system", "content": opening}, *rest]
        first = rest[0] if rest else {"role": "user", "content": []}
        return [first | {"content": [text_part(opening + "\n"), *first["content"]]}, *rest[1:]]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _plain(message: Json) -> str:
    if any(part["type"] != "text" for part in message["content"]):
        raise RequestError(f"A {message['role']} message takes no image. Put it in the user's.")
    return "\n".join(part["text"] for part in message["content"])


def _calls_as_text(message: Json) -> Json:
    parts = message["content"]
    if message["role"] == "tool":
        wrapped = [text_part("<tool_response>"), *parts, text_part("</tool_response>")]
        return {"role": "user", "content": wrapped}
    calls = [
        text_part(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
        for call in message.get("tool_calls", ())
    ]
    return {"role": message["role"], "content": parts + calls} if calls else message


def _one_call_each(message: Json) -> Iterator[Json]:
    calls = message.get("tool_calls", [])
    yield message | {"tool_calls": calls[:1]} if calls else message
    for call in calls[1:]:
        yield {"role": "assistant", "content": [], "tool_calls": [call]}


def _extended(prompt: Prompt, tokens: list[int]) -> Prompt:
    more = Prompt.join([tokens])
    return Prompt(
        np.concatenate([prompt.tokens, more.tokens]),
        np.concatenate([prompt.keys, more.keys]),
        np.concatenate([prompt.coordinates, more.coordinates + len(prompt) + prompt.shift]),
        prompt.pictures,
    )
