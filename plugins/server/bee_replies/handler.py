"""The chat handler: from a request's options to what reads and constrains its reply."""

from __future__ import annotations

import functools
from collections.abc import Callable

from bee_core import RequestError
from bee_core.contracts.replies import (
    ChatContext,
    ChatTraits,
    Conversation,
    ReplyFormat,
    ReplyOptions,
    ReplyState,
    Steering,
)
from bee_core.logs import get_logger

from . import conversation
from .calls import Calls
from .grammar import constraint, replies
from .grammar.matchers import GRAMMARS_KEPT, Matchers
from .template import GENERIC, Template
from .tools import callable_tools

log = get_logger("replies")

_FALLBACK = (
    "No reply format reads this chat template's tool calls, so the tools are described in the "
    "system prompt, in Qwen's form. The model may follow it less well than its own."
)
_UNREAD = (
    "No reply format reads this chat template's tool calls, so they stay text. With tool_choice, "
    "the tools are described in Qwen's form instead, which Bee reads."
)


class Handler:
    def __init__(self, context: ChatContext) -> None:
        self._context = context
        self._template = Template(context)
        self._by_shown: dict[frozenset[int], Matchers] = {}
        build = functools.partial(replies.build, context.vocabulary)
        self._grammars = functools.lru_cache(GRAMMARS_KEPT)(build)
        self._log_once = functools.lru_cache(64)(log.warning)

    @property
    def format(self) -> ReplyFormat:
        return self._template.format

    @property
    def traits(self) -> ChatTraits:
        template = self._template
        return ChatTraits(
            reply_format=self.format.name,
            system=template.system,
            tools=self.format.name != GENERIC.name,
            parallel_calls=template.parallel_calls,
            keeps_thoughts=template.keeps_thoughts,
            thinks=template.thinks,
        )

    def fit(self, given: Conversation) -> Conversation:
        return conversation.fit(self._template, given)

    def steer(self, options: ReplyOptions, reply: ReplyState, is_chat: bool) -> Steering:
        def warn(message: str) -> None:
            reply.warnings.append(message)
            self._log_once(message)

        try:
            return self._steer(options, reply, is_chat, warn)
        except RequestError as fault:
            if options != ReplyOptions(tools=options.tools):
                raise
            # Tools alone may be meant for the template only, in any shape that it takes.
            warn(f"Tool calls stay text. {fault}")
            return Steering()

    def _steer(
        self, options: ReplyOptions, reply: ReplyState, is_chat: bool, warn: Callable[[str], None]
    ) -> Steering:
        tools, required = callable_tools(options)
        if options.grammar and (tools or options.json_schema is not None):
            raise RequestError("'grammar' cannot be used with tools or a schema. Leave one out.")
        if required and not is_chat:
            raise RequestError("'tool_choice' needs chat messages, not a raw prompt.")
        tools = tools if is_chat else []
        if not (tools or options.grammar or options.json_schema is not None):
            return Steering()
        form = self.format if is_chat else GENERIC
        if tools and form.name == GENERIC.name:
            warn(_UNREAD if self._template.left_alone(tools, options.tool_choice) else _FALLBACK)
        several = options.parallel_tool_calls
        if several is None:
            several = not required or (
                options.tool_choice == "required" and self._template.parallel_calls
            )
        wanted = replies.Wanted(
            form, tools, required, several, options.json_schema, options.strict, options.grammar
        )
        grammars = self._grammars(wanted)
        for message in grammars.warnings:
            warn(message)
        formats = [form, *(self._context.formats[name] for name in form.also_reads)]
        calls = Calls(formats, tools, reply, options.json_schema is not None) if tools else None
        markers = (form.thought.open, form.thought.close, *form.markers) if is_chat else ()
        may_think = is_chat and reply.may_think and self._template.thinks
        held = constraint.GrammarConstraint(
            self._matchers(markers),
            grammars,
            reply if is_chat else None,
            calls,
            opener=form.thought.open if may_think else "",
            warn=warn,
        )
        ends = self._context.vocabulary.end_tokens
        guard = constraint.AnswerGuard(reply, ends) if is_chat and grammars.answer else None
        return Steering(calls, held, guard)

    def _matchers(self, markers: tuple[str, ...]) -> Matchers:
        """One for each set of control tokens that count as text; mostly there are none."""
        vocabulary = self._context.vocabulary
        tokens = (token for each in markers for token in vocabulary.encode(each, add_special=False))
        shown = frozenset(token for token in tokens if not vocabulary.piece(token))
        return self._by_shown.setdefault(shown, Matchers(vocabulary, shown))
