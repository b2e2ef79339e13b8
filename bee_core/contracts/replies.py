"""Reply formats, which say how a model family writes thoughts and calls, and their handler.

Core splits a reply into reasoning and text. A `ChatHandler` does the rest: it chooses a format
for the chat template, reads tool calls, and holds the reply to a grammar.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs

from .model import Vocabulary
from .scanner import Reading, Scanner
from .steering import Constraint, Guard, Thinking

Json = dict[str, Any]
DeltaKind = Literal["reasoning", "text", "call"]


@attrs.frozen
class Tool:
    name: str
    schema: Json
    strict: bool = False  # Refuse the schema unless all of it can be enforced.


@attrs.frozen
class ToolCall:
    name: str
    arguments: Json


@attrs.frozen
class Delta:
    """What a token adds to one part of a reply. A call's text is its arguments, as JSON."""

    kind: DeltaKind
    text: str
    opens: bool = False  # It begins a new part, so the one before is finished.
    name: str = ""  # Of the tool that is called.


@attrs.frozen
class ThoughtMarkers:
    open: str = "<think>"
    close: str = "</think>"
    # For a reply that is a series of messages: a regex for their headers, which are dropped.
    framing: str = ""


@attrs.frozen(kw_only=True)
class Tags:
    """Arguments written as bare text between tags. Each field but `padded` is a regex."""

    key: str  # Before an argument's name.
    value: str  # Between its name and its value.
    value_end: str
    end: str  # After the last argument.
    call_end: str  # It ends the arguments too, where a model leaves out the tags before it.
    padded: bool = False  # A value has a newline on each side.


class CallReader(Protocol):
    """What a format reads one call with."""

    @property
    def scanner(self) -> Scanner: ...

    def begin(self, name: str, *, tagged: bool = True, leading: bool = False) -> bool:
        """Begin a call, with the scanner at its arguments. False if this is only talk of one.

        `tagged`: the format's opening tag was there. `leading`: it counts only before any text.
        """

    def write(self, text: str) -> None:
        """Add to the JSON of the call's arguments."""

    def copy_json(self, write: Callable[[str], object]) -> Reading[None]:
        """Copy the JSON object that comes next, and mend the usual slips."""

    def copy_tagged(self, tags: Tags) -> Reading[None]:
        """Write tagged arguments as JSON, with the types that the tool's schema gives."""


class GrammarRules(Protocol):
    """Makes rules for a tool's arguments, in any order. Each method returns a Lark expression."""

    def json(self, quote: str = "") -> str:
        """An object. With `quote`, keys are bare and strings stand unescaped between two."""

    def tagged(self, tags: Tags) -> str: ...


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """A format is trusted with a template only if `read` gets back a call that it wrote."""

    name: str
    detect: Callable[[str], bool]  # From a template's source: is this format worth trying?
    thought: ThoughtMarkers = ThoughtMarkers()
    markers: tuple[str, ...] = ()  # Control tokens that `read` must see.
    opening: str  # A regex for where a call may begin.
    read: Callable[[CallReader], Reading[None]]  # From there. Unless it begins a call, it is text.
    also_reads: tuple[str, ...] = ()  # Formats that these models slip into.
    # The grammar, in llguidance's Lark. `arguments` holds from `begin`; the rest spell the whole
    # reply when a call is required. In `call`, {name} and {arguments} stand for the tool's.
    arguments: Callable[[GrammarRules], str]
    call: str
    between_calls: str = r"/\n{1,2}/"
    around_calls: tuple[str, str] = ("", "")
    before_answer: str = ""
    # A call as text, for templates that leave earlier calls out.
    write: Callable[[ToolCall], str] | None = None
    # Changes a message of the history into what the family's templates expect.
    adapt: Callable[[Json], Json] = lambda message: message


@attrs.frozen
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None  # As templates take them.
    variables: Mapping[str, Any]  # The template's own switches.
    tool_choice: str | Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(kw_only=True)
class ChatTraits:
    """What a chat template can show, found by trying it."""

    reply_format: str
    system: bool
    tools: bool  # False: the handler describes them, and writes the calls, itself.
    parallel_calls: bool
    keeps_thoughts: bool
    thinks: bool


@attrs.frozen(kw_only=True)
class ReplyOptions:
    """What a request asks of its reply, as the caller of `Engine.submit` gave it."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    json_schema: Mapping[str, Any] | None = None
    strict: bool = False
    grammar: str | None = None


class ReplyState(Thinking, Protocol):
    """A reply as it is being read."""

    scanner: Scanner
    warnings: list[str]  # For the result.

    @property
    def may_think(self) -> bool:
        """Whether the prompt leaves it to the model to open a thought."""

    def text(self) -> str:
        """The thought or the answer so far, whichever is being written."""

    def begin_call(self, name: str) -> None: ...

    def write_call(self, text: str) -> None: ...


class CallFinder(Protocol):
    @property
    def opening(self) -> str: ...

    def read(self, gap: str) -> Reading[bool]:
        """Read a call, which follows the white space `gap`. If there is none, read nothing."""


@attrs.frozen
class Steering:
    calls: CallFinder | None = None
    constraint: Constraint | None = None
    guard: Guard | None = None


class ChatHandler(Protocol):
    """Serves one engine, from any thread."""

    @property
    def format(self) -> ReplyFormat: ...

    @property
    def traits(self) -> ChatTraits: ...

    def fit(self, conversation: Conversation) -> Conversation:
        """The conversation, changed only where the template would refuse or drop some of it."""

    def steer(self, options: ReplyOptions, reply: ReplyState, is_chat: bool) -> Steering:
        """Raises RequestError for options that cannot be followed."""


@attrs.frozen(eq=False)
class ChatContext:
    vocabulary: Vocabulary
    formats: Mapping[str, ReplyFormat]
    template: Callable[[], str]  # The source of the template that serves requests with tools.
    render: Callable[[Conversation], str]


@attrs.frozen
class ChatHandlerType:
    name: str
    open: Callable[[ChatContext], ChatHandler]
