"""A whole reply: any thinking, then text and tool calls."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import regex

from bee_core.text.thinking import CLOSE, OPEN

from ..task import Tool
from .blocks import Block, Blocks, Delta, Kind
from .calls import CallForm, CallReader
from .scanner import GAP, Reading, Scanner

_OPEN = regex.compile(GAP + OPEN)
_SEMICOLON = regex.compile(";")


@attrs.frozen
class Layout:
    """What to look for in a reply. By default nothing: it is all text."""

    thoughts: bool = False
    in_thought: bool = False  # The prompt has opened one.
    tools: Sequence[Tool] = ()
    form: CallForm = CallForm.JSON


class ReplyParser:
    """Any text is accepted: what is not a thought or a call stays text."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scanner = Scanner()
        self._blocks = Blocks()
        self._calls = CallReader(self._scanner, self._blocks, layout.tools)
        self._reader = self._read()

    @property
    def blocks(self) -> list[Block]:
        return self._blocks.all

    def feed(self, text: str, *, last: bool = False) -> list[Delta]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reader, None)
        return self._blocks.take_deltas()

    def _read(self) -> Reading[None]:
        scanner, layout = self._scanner, self._layout
        opened = layout.in_thought
        while layout.thoughts and (opened or (yield from scanner.match(_OPEN))):
            opened = False
            yield from scanner.skip_space()
            yield from self._prose("reasoning")
            yield from scanner.skip_space()
        # Nothing marks a bare call but its place and a name that is on offer.
        while layout.form is CallForm.BARE and layout.tools:
            if not (yield from self._calls.json_call(known_only=True)):
                break
            yield from scanner.match(_SEMICOLON)
            yield from scanner.skip_space()
        yield from self._prose("text")

    def _prose(self, kind: Kind) -> Reading[None]:
        """Up to the end of the thought or of the reply, with any calls on the way."""
        marks = [CLOSE] * (kind == "reasoning") + ["<tool_call>"] * bool(self._layout.tools)
        pattern = regex.compile(f"{GAP}({'|'.join(marks)})" if marks else "(?!)")
        write = functools.partial(self._blocks.write, kind)
        while (mark := (yield from self._scanner.copy_until(pattern, write))) and mark[1] != CLOSE:
            if (yield from self._calls.tagged()):
                yield from self._scanner.skip_space()
            else:
                write(mark[0])
