"""A reply's tokens as reasoning, text and tool calls. It alone knows where a thought ends."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import attrs

from ..contracts.model import Vocabulary
from ..contracts.replies import CallFinder, Delta, DeltaKind, ThoughtMarkers
from ..contracts.scanner import GAP, Reading, Scanner
from .detokenizer import Detokenizer, StopStrings

_PROMPT_TAIL = 4096  # Tokens searched for a thought that the prompt left open.
_WORD = r"(?=\S)"


class ReplyParser:
    """Any text is accepted: what is not a thought or a call stays text.

    A thought is opened by the prompt, or by the reply before it has said anything else. A call
    ends it too, since models often make one without closing their thought. Markers are matched
    as text, so it does not matter how the vocabulary spells them.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        thought: ThoughtMarkers = ThoughtMarkers(),  # noqa: B008 - frozen.
        markers: Iterable[str] = (),
        *,
        stop: Iterable[str] = (),
        answer_stop: Iterable[str] = (),
        special: bool = False,
        split_reasoning: bool = True,
        answer_only: bool = False,
    ) -> None:
        """`markers` are shown even where they are control tokens. `stop` strings end the reply
        anywhere, and those of `answer_stop` only in its answer.
        """
        self.scanner = Scanner()
        self.calls: CallFinder | None = None
        self.warnings: list[str] = []
        self.reading = True  # Until `flush`.
        self._vocabulary = vocabulary
        self._thought = thought
        shown = {token for marker in markers for token in self._encode(marker)}
        self._detokenizer = Detokenizer(vocabulary, stop, special, shown)
        self._stops = StopStrings(answer_stop)
        self._split_reasoning = split_reasoning
        self._answer_only = answer_only
        self._unsent = ""  # Of the text as the model wrote it.
        self._deltas: list[Delta] = []
        self._sending: DeltaKind | None = None
        self._prose: list[str] = []
        self._answered = False
        self._after_call: list[str] = []  # White space, which counts only between two texts.
        turn = self._last_turn(prompt, shown)
        self.inside = turn.rfind(self._thought.open) > turn.rfind(self._thought.close)
        self.may_think = not self.inside and not turn.rstrip().endswith(self._thought.close)
        self._reader = self._read()

    @property
    def stopped_on(self) -> str | None:
        return self._stops.found or self._detokenizer.stopped_on

    def push(self, token: int) -> None:
        if text := self._detokenizer.push(token):
            self.feed(text)

    def flush(self) -> None:
        """The reply has ended, so nothing is held back any longer."""
        self.reading = False
        self.feed(self._detokenizer.flush(), last=True)

    def feed(self, text: str, *, last: bool = False) -> None:
        if self._stops.found is not None:
            return
        self._unsent += text
        self.scanner.feed(text, last=last)
        next(self._reader, None)
        if last:
            self._send("text", self._stops.release("", final=True))

    def take(self) -> tuple[str, tuple[Delta, ...]]:
        """What has become certain since the last call, as text and by parts.

        The text is all that the model wrote, unless `answer_only`.
        """
        text, held = self._unsent, 0
        if self._stops.found is not None:
            text = text.partition(self._stops.found)[0]
        elif self._stops.stops:
            held = len(self._stops.held) + len(self.scanner.rest)
        certain = max(0, len(text) - held)
        deltas, self._deltas, self._unsent = tuple(self._deltas), [], text[certain:]
        if self._answer_only:
            return "".join(delta.text for delta in deltas if delta.kind == "text"), deltas
        return text[:certain], deltas

    def closing(self, last_words: str = "") -> tuple[int, ...]:
        return tuple(self._encode(f"{last_words}\n{self._thought.close}"))

    def text(self) -> str:
        return "".join(self._prose)

    def begin_call(self, name: str) -> None:
        self._send("text", self._stops.release("", final=True))
        self.inside, self._prose = False, []
        if self._stops.found is None:
            self._sending = "call"
            self._deltas.append(Delta("call", "", True, name))

    def write_call(self, text: str) -> None:
        if self._stops.found is None:
            self._send("call", text)

    def _read(self) -> Reading[None]:
        scanner, thought = self.scanner, self._thought
        unclosed = self.inside
        if unclosed:
            yield from scanner.copy_until(_WORD, self._markup)
        while True:
            may_open = not unclosed and (thought.framing or not self._answered)
            if may_open and (opened := (yield from scanner.match(GAP + re.escape(thought.open)))):
                self._markup(opened[0])
                self.inside = unclosed = True
                yield from scanner.copy_until(_WORD, self._markup)
            if not (mark := (yield from scanner.copy_until(self._next_mark(unclosed), self._say))):
                return
            if mark["close"]:
                self._markup(mark[0])
                self.inside, unclosed, self._prose = False, False, []
                yield from scanner.copy_until(_WORD, self._markup)
            elif mark["framing"]:
                pass
            elif self.calls and (yield from self.calls.read(mark["gap"])):
                self._after_call = []
                yield from scanner.copy_until(_WORD, self._after_call.append)
            elif first := (yield from scanner.match("(?s:.)")):
                self._say(mark[0] + first[0])

    def _next_mark(self, unclosed: bool) -> str:
        """A pattern for whatever ends the prose that is being read."""
        never = "(?!)"
        close = re.escape(self._thought.close) if unclosed else never
        framing = self._thought.framing or never
        call = f"(?={self.calls.opening})" if self.calls else never
        gap = GAP if unclosed or self.calls else ""
        return f"(?P<gap>{gap})(?:(?P<close>{close})|{call}|(?P<framing>{framing}))"

    def _say(self, text: str) -> None:
        self._prose.append(text)
        if self.inside:
            self._send("reasoning" if self._split_reasoning else "text", text)
        else:
            space = "".join(self._after_call) if self._answered else ""
            self._answered, self._after_call = True, []
            self._send("text", self._stops.release(space + text))

    def _markup(self, text: str) -> None:
        """A thought's markers, and the white space beside them."""
        if not self._split_reasoning:
            self._send("text", text)

    def _send(self, kind: DeltaKind, text: str) -> None:
        if not text:
            return
        if self._deltas and kind == self._sending:
            self._deltas[-1] = attrs.evolve(self._deltas[-1], text=self._deltas[-1].text + text)
        else:
            self._deltas.append(Delta(kind, text, kind != self._sending))
        self._sending = kind

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special=False)

    def _last_turn(self, prompt: Sequence[int], shown: set[int]) -> str:
        """The text after the prompt's last control token or picture."""
        pieces, size = [], len(self._vocabulary)
        for token in reversed(prompt[-_PROMPT_TAIL:]):
            known = 0 <= token < size
            if not (piece := known and self._vocabulary.piece(token, special=token in shown)):
                break
            pieces.append(piece)
        return b"".join(reversed(pieces)).decode(errors="replace")
