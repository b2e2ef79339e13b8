"""What reads and steers each reply: core's parser, and a plugin's chat handler if there is one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..contracts.errors import RequestError
from ..contracts.model import Vocabulary
from ..contracts.replies import (
    ChatContext,
    ChatHandler,
    Conversation,
    ReplyOptions,
    Steering,
    ThoughtMarkers,
)
from ..plugins.registry import Registry
from ..text.chat_format import ChatFormat
from ..text.reply_parser import ReplyParser
from .prompt import Prompt


class Replies:
    def __init__(self, registry: Registry, vocabulary: Vocabulary, chat: ChatFormat) -> None:
        self._registry = registry
        self._vocabulary = vocabulary
        self._chat = chat

    @functools.cached_property
    def handler(self) -> ChatHandler | None:
        """The last that was registered, so that one passed to `Engine.load` wins."""
        if not (kinds := list(self._registry.chat_handlers.values())):
            return None
        chat = self._chat  # Not `self`, which the handler would then keep in a cycle.

        def render(given: Conversation) -> str:
            template = chat.template_for(given.tools)
            return template.render(given.messages, tools=given.tools, **given.variables)

        formats = self._registry.reply_formats
        context = ChatContext(self._vocabulary, formats, lambda: chat.tool_template.source, render)
        return kinds[-1].open(context)

    def fit(self, conversation: Conversation) -> Conversation:
        return self.handler.fit(conversation) if self.handler else conversation

    def start(
        self, prompt: Prompt, settings: Mapping[str, Any], options: ReplyOptions, split: bool
    ) -> tuple[ReplyParser, Steering]:
        constrained = options.json_schema is not None or bool(options.grammar)
        handler = self.handler if prompt.is_chat or options != ReplyOptions() else None
        reply_format = handler.format if handler and prompt.is_chat else None
        thought = reply_format.thought if reply_format else ThoughtMarkers()
        markers = (thought.open, thought.close, *(reply_format.markers if reply_format else ()))
        # A chat's stop strings are for its answer, but for one that names a marker.
        stops = settings["stop"]
        anywhere = [s for s in stops if not prompt.is_chat or any(each in s for each in markers)]
        parser = ReplyParser(
            self._vocabulary,
            prompt.tokens.tolist(),
            thought,
            markers if prompt.is_chat else (),
            stop=anywhere,
            answer_stop=[stop for stop in stops if stop not in anywhere],
            special=settings["special"],
            split_reasoning=split,
            answer_only=prompt.is_chat and constrained,
        )
        if handler:
            steering = handler.steer(options, parser, prompt.is_chat)
            parser.calls = steering.calls
            return parser, steering
        advice = self._registry.way_out("replies", ())
        if constrained or options.tool_choice not in (None, "auto", "none"):
            raise RequestError(f"Schemas, grammars and tool_choice need a chat handler. {advice}")
        if options.tools:
            parser.warnings.append(f"Tool calls stay text without a chat handler. {advice}")
        return parser, Steering()
