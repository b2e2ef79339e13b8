"""What a chat template can show, and which reply format is its own: both found by trying it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

import attrs

from bee_core import RequestError
from bee_core.contracts.replies import (
    ChatContext,
    Conversation,
    Json,
    ReplyFormat,
    ThoughtMarkers,
    Tool,
)
from bee_core.contracts.scanner import Scanner

from .calls import Calls
from .formats import smollm3
from .json_text import parse_json

GENERIC = attrs.evolve(smollm3.FORMAT, name="generic")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "probe", "description": "@tool", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_USER: Json = {"role": "user", "content": "Hi"}
_ANSWER: Json = {"role": "assistant", "content": "Yes"}
_SYSTEM: Json = {"role": "system", "content": "@system"}


class Template:
    """Each trait is tried when it is first needed."""

    def __init__(self, context: ChatContext) -> None:
        self._context = context

    @functools.cached_property
    def format(self) -> ReplyFormat:
        source = self._context.template()
        likely = [each for each in self._context.formats.values() if each.detect(source)]
        chosen = next((each for each in likely if each.write or self._reads_back(each)), GENERIC)
        # A fine-tune may keep its family's calls, or lose them, and think in tags of its own.
        candidates = [chosen.thought, *(each.thought for each in likely), ThoughtMarkers()]
        thought = next((each for each in candidates if each.close in source), chosen.thought)
        return attrs.evolve(chosen, thought=thought)

    @property
    def thinks(self) -> bool:
        return self.format.thought.close in self._context.template()

    @functools.cached_property
    def lists_tools(self) -> bool:
        return "@tool" in self._render(_USER, tools=_TOOLS)

    def left_alone(self, tools: object, tool_choice: object) -> bool:
        """A program may read a form that no format here knows, unless it asks Bee to choose."""
        unknown = tool_choice is None and self.format.name == GENERIC.name
        return unknown and (not tools or self.lists_tools)

    @functools.cached_property
    def parallel_calls(self) -> bool:
        if self.format.write:
            return self.format.name != GENERIC.name
        return "@second" in self._calling(self.format, "@first", "@second")

    @functools.cached_property
    def system(self) -> bool:
        return "@system" in self._render(_SYSTEM, _USER)

    @functools.cached_property
    def late_system(self) -> bool:
        return "@system" in self._render(_USER, _ANSWER, _SYSTEM, _USER)

    @functools.cached_property
    def alternates(self) -> bool:
        """Whether it refuses two messages in a row from one side."""
        return bool(self._render(_USER)) and not self._render(_USER, _USER)

    @functools.cached_property
    def needs_tool_list(self) -> bool:
        """Whether it fails unless `tools` is a list, though an empty one will do."""
        return not self._attempt([_USER], None, {}) and bool(self._attempt([_USER], [], {}))

    @functools.cached_property
    def needs_functions(self) -> bool:
        """Whether it fails without `functions` and `datetime` as text, as FireFunction's does."""
        given = {"functions": "", "datetime": ""}
        return not self._attempt([_USER], [], {}) and bool(self._attempt([_USER], [], given))

    @functools.cached_property
    def needs_thoughts(self) -> bool:
        """Whether it refuses an earlier answer that comes without its thought."""
        return not self._render(_USER, _ANSWER, _USER) and self.keeps_thoughts

    @functools.cached_property
    def keeps_thoughts(self) -> bool:
        return "@idea" in self._render(_USER, _ANSWER | {"reasoning_content": "@idea"}, _USER)

    @functools.cached_property
    def efforts(self) -> list[str]:
        """The levels of `reasoning_effort` that it knows."""
        source = self._context.template()
        taken = [level for level in EFFORTS if self._render(_USER, reasoning_effort=level)]
        named = [level for level in taken if re.search(f"['\"]{level}['\"]", source)]
        return named if len(named) > 1 else taken

    def _reads_back(self, candidate: ReplyFormat) -> bool:
        prompt, whole = self._render(_USER, tools=_TOOLS), self._calling(candidate, "@first")
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - text, not paths.
        shared = re.sub("<[^<>]*$", "", shared)  # Two markers may begin alike.
        reply = _WrittenReply(whole.removeprefix(shared))
        return "@result" in whole and reply.read(candidate) == [("probe", {"key": "@first"})]

    def _calling(self, candidate: ReplyFormat, *values: str) -> str:
        ids = [f"call0000{number}" for number in range(len(values))]
        calls = [
            {"id": id_, "type": "function", "function": {"name": "probe", "arguments": {"key": v}}}
            for id_, v in zip(ids, values, strict=True)
        ]
        messages: list[Json] = [{"role": "assistant", "content": "", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": id_, "content": "@result"} for id_ in ids]
        return self._render(_USER, *map(candidate.adapt, messages), tools=_TOOLS)

    def _render(self, *messages: Json, tools: Sequence[Json] | None = None, **switches: str) -> str:
        return self._attempt(messages, tools or ([] if self.needs_tool_list else None), switches)

    def _attempt(self, messages: Sequence[Json], tools: Sequence[Json] | None, more: Json) -> str:
        """Empty if the template refuses."""
        try:
            return self._context.render(
                Conversation(messages, tools, {"enable_thinking": True, **more})
            )
        except RequestError:
            return ""


class _WrittenReply:
    """The `ReplyState` of a reply that is all there."""

    inside = may_think = False

    def __init__(self, text: str) -> None:
        self.scanner = Scanner()
        self.scanner.feed(text, last=True)
        self.warnings: list[str] = []
        self._prose: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []

    def read(self, candidate: ReplyFormat) -> list[tuple[str, object]]:
        """The first call, if there is one."""
        calls = Calls([candidate], [Tool("probe", _SCHEMA)], self)
        list(self.scanner.copy_until(f"(?={calls.opening})", self._prose.append))
        list(calls.read(""))
        return [(name, parse_json("".join(parts))) for name, parts in self._calls]

    def text(self) -> str:
        return "".join(self._prose)

    def begin_call(self, name: str) -> None:
        self._calls.append((name, []))

    def write_call(self, text: str) -> None:
        self._calls[-1][1].append(text)

    def closing(self, last_words: str = "") -> tuple[int, ...]:
        return ()
