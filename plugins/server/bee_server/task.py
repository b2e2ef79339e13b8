"""What a request asks for, in one form for every dialect."""

from __future__ import annotations

import re
from typing import Literal

import attrs

from .fields import Fields, Json

_TOOL_NAME = re.compile(r'[^\s<>"\\]{1,128}')

ToolChoice = Literal["auto", "required", "none"]


@attrs.frozen
class Tool:
    name: str
    description: str
    schema: Json
    strict: bool  # Refuse the schema unless all of it can be enforced.
    # As a Responses client knows it: its group, its name there, and whether it takes bare text.
    namespace: str = ""
    own_name: str = ""
    custom: bool = False

    @classmethod
    def read(cls, fields: Fields, schema_name: str = "parameters") -> Tool:
        if not _TOOL_NAME.fullmatch(name := fields.need("name", str)):
            raise fields.fault("name", "1 to 128 characters without spaces, quotes or <>")
        schema: Json = fields.get(schema_name, {}) or {"type": "object", "properties": {}}
        return cls(name, fields.get("description", ""), schema, fields.get("strict", False))

    def definition(self) -> Json:
        """As chat templates expect it."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}


@attrs.define
class Chat:
    messages: list[Json]  # In OpenAI's roles, with content as `Engine` takes it.
    tools: list[Tool] = attrs.field(factory=list)
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None
    parallel_calls: bool | None = None  # None: if the template can show them.
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@attrs.define(kw_only=True)
class Task:
    chat: Chat | None = None
    prompts: list[list[int]] = attrs.field(factory=list)  # Without a chat.
    options: Json  # The engine's per-request options.
    stream: bool
    choices: int  # For each prompt.
    schema: Json | None
    strict: bool = False
    gbnf: str
    top_logprobs: int | None
    max_branches: int | None
    slot: int | None  # For the first completion.
    reasoning_format: str
    reasoning_budget: int
    budget_message: str
    time_limit_ms: int
    progress: bool
    body: Fields  # For the fields that shape only the dialect's reply.
    warnings: list[str] = attrs.field(factory=list)  # For the client, beside the engine's.
    streams_overflow: bool = False  # A prompt that is too long fails in the stream, not before it.

    def submit_options(self) -> Json:
        """All that `Engine.submit` takes of the request, beside the prompt."""
        options = self.options | {
            "json_schema": self.schema,
            "strict": self.strict,
            "grammar": self.gbnf or None,
            "split_reasoning": self.reasoning_format != "none",
            "top_logprobs": self.top_logprobs,
            "max_branches": self.max_branches,
        }
        if chat := self.chat:
            named = {"name": chat.named_tool} if chat.named_tool else None
            options |= {
                "tools": [
                    {"name": tool.name, "parameters": tool.schema, "strict": tool.strict}
                    for tool in chat.tools
                ],
                "tool_choice": named or chat.tool_choice,
                "parallel_tool_calls": chat.parallel_calls,
            }
        return options

    def think(self, on: bool) -> None:
        self.options["chat_template_kwargs"]["enable_thinking"] = on

    def set_effort(self, effort: str) -> None:
        self.options["chat_template_kwargs"]["reasoning_effort"] = effort
        if effort == "none":
            self.think(False)
