"""One request, from its prompt to its result: it turns rows of logits into pieces of text."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.errors import ContextOverflowError
from ..contracts.model import Vocabulary
from ..contracts.prompt_store import Keys
from ..contracts.replies import Delta
from ..contracts.steering import Constraint, Guard
from ..contracts.strategy import Budget, Controller
from ..logs import get_logger
from ..text.reply_parser import ReplyParser
from .prompt import Prompt
from .results import Counters, Piece, Result, StopType, whole_calls
from .sampler import Logits, SampledDraft, Sampler

log = get_logger("engine")


def longest_reply(prompt: Prompt, settings: Mapping[str, Any], context: int) -> int:
    """What is asked for and what fits, whichever is less."""
    room = context - len(prompt)
    if room < 1:
        raise ContextOverflowError(len(prompt), context)
    return room if settings["max_tokens"] < 0 else min(room, int(settings["max_tokens"]))


class _Chosen(NamedTuple):
    """A token of the reply that its parser and guards have yet to see."""

    token: int
    forced: bool
    source: str
    logprobs: tuple[float | None, tuple[tuple[int, float], ...]]


class Generation:
    """A submitted request.

    Any thread may take from `pieces`, call `cancel`, and read `prompt`, `settings`, `max_tokens`,
    `counters`, `done`, `result`, `error`, `seed` and `slot`. The other members are not public:
    they belong to the thread that steps the engine. Only its own methods change a generation.
    """

    def __init__(
        self,
        prompt: Prompt,
        settings: Mapping[str, Any],
        max_tokens: int,
        vocabulary: Vocabulary,
        width: int,
        controller: Controller,
        *,
        draft_limit: Budget = Budget(0),  # noqa: B008 - a tuple.
        parser: ReplyParser | None = None,
        guards: Mapping[str, Guard] | None = None,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
        listener: Callable[[Generation], None] | None = None,
        scores: Floats | None = None,
        pinned_slot: int | None = None,
    ) -> None:
        """`scores` is filled with the logits that follow the prompt's last tokens."""
        self.prompt = prompt
        self.settings = settings
        self.max_tokens = max_tokens
        self.pieces: deque[Piece] = deque()
        self.counters = Counters(len(prompt))
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.slot: int | None = None
        self.pinned_slot = pinned_slot
        self.cancelled = False
        self.scores = scores
        self.sampler = Sampler(settings, vocabulary, width, constraint, top_logprobs)
        self.controller = controller
        self.draft_limit = draft_limit
        self.shortest_draft: int = settings["spec_draft_n_min"]
        self.least_draft_probability: float = settings["spec_draft_p_min"]
        self.shift = prompt.shift  # RoPE position minus cache index.
        self._size = len(prompt)
        self._tokens = np.empty(self._size + max_tokens, np.int32)
        self._tokens[: self._size] = prompt.tokens
        self._vocabulary = vocabulary
        self._width = width
        self._guards = guards or {}
        self._listener = listener
        self._parser = parser or ReplyParser(vocabulary, ())
        self._text: list[str] = []
        self._deltas: list[Delta] = []
        self._forced: deque[int] = deque()
        self._unread: _Chosen | None = None
        # Then the next pass does not depend on how a token reads.
        self._may_lag = constraint is None and not settings["stop"]
        self._ending: tuple[StopType, str] | None = None
        self._first_token_at = 0.0

    def cancel(self) -> None:
        """Stop at the engine's next step. What was generated so far becomes the result."""
        self.cancelled = True

    @property
    def done(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def seed(self) -> int:
        return self.sampler.seed

    @property
    def tokens(self) -> Ints:
        """The prompt and the output so far."""
        return self._tokens[: self._size]

    @property
    def ending(self) -> bool:
        """No more tokens will come, though `finish` may be still to run."""
        return self._ending is not None or self.error is not None

    @property
    def first_wanted(self) -> int:
        """The first token whose logits are needed."""
        return self._size - (1 if self.scores is None else len(self.scores))

    def keys(self) -> Keys:
        return np.concatenate([self.prompt.keys, self.tokens[len(self.prompt) :]])

    def to_prefill(self) -> Prompt:
        """The prompt, and after a pre-emption the reply so far."""
        return self.prompt.followed_by(self.tokens[len(self.prompt) :])

    def enter_slot(self, number: int, cached: int) -> None:
        self.slot = number
        if not self.counters.predicted:
            self.counters.cached, self.counters.evaluated = cached, 0

    def leave_slot(self) -> None:
        self.slot = None

    def count_prefill(self, tokens: int, seconds: float) -> None:
        counters = self.counters
        if counters.cached + counters.evaluated < counters.prompt_tokens:  # Not a second reading.
            counters.evaluated += tokens
            counters.prompt_seconds += seconds

    def count_step(self, drafted: int, accepted: int, depth: int) -> None:
        counters = self.counters
        counters.steps += 1
        counters.drafted += drafted
        counters.accepted += accepted
        counters.draft_depth = depth

    def take_prompt_logits(self, logits: Logits, rows: range, stop: int) -> None:
        """Prefill has reached `stop`, and `rows` follow the tokens just before it."""
        if self.scores is not None and rows:
            end = stop - self.first_wanted
            self.scores[end - len(rows) : end] = logits.numpy(rows)
        if stop == self._size and self.max_tokens:
            self.advance(logits, rows[-1])
            self.emit()
        elif stop == self._size:
            self._stop("limit", "token_limit")

    def advance(
        self,
        logits: Logits,
        row: int,
        source_of: Callable[[int], str] = lambda token: "",
        draft: SampledDraft | None = None,
    ) -> int | None:
        """Choose the token that follows `row`; None if a guard stops the reply instead.

        Where nothing hangs on its text, its piece waits for `emit`.
        """
        self.emit()
        if not self._forced:
            token = self.sampler.choose(logits, row, self.tokens, draft)
            self._review(token)
            if self._ending:
                return None
        forced = bool(self._forced)
        token = self._forced.popleft() if forced else token
        logprobs = self.sampler.logprobs(logits, row, token)
        self._append(token)
        self._unread = _Chosen(token, forced, source_of(token), logprobs)
        last = token in self._vocabulary.end_tokens or self._size == len(self._tokens)
        if last or not self._may_lag:
            self.emit()
        return token

    def emit(self) -> None:
        """Turn the latest token into a piece, unless that is done."""
        if self._unread is None:
            return
        (token, forced, source, logprobs), self._unread = self._unread, None
        self._read(token, forced)
        text, deltas = self._take()
        self.pieces.append(Piece(token, text, source, *logprobs, deltas=deltas))

    def fail(self, error: BaseException) -> None:
        self.error = error

    def finish(self) -> None:
        """Publish the result. It comes last, so a reader that sees it has seen every piece."""
        if self.error is None:
            try:
                self.result = self._result()
            except Exception as fault:
                self.fail(fault)
        self.notify()

    def notify(self) -> None:
        if self._listener:
            try:
                self._listener(self)
            except Exception:
                log.exception("A request's listener raised, so the request is cancelled.")
                self.cancel()

    def _result(self) -> Result:
        self.emit()
        stop_type, detail = self._ending or ("cancelled", "")
        if self._parser.reading:  # Only a guard or a cancellation ends a reply between tokens.
            self._parser.flush()
            text, deltas = self._take()
            if text or deltas:
                self.pieces.append(Piece(-1, text, deltas=deltas))
        return Result(
            text="".join(self._text),
            tokens=self.tokens[len(self.prompt) :].tolist(),
            timings=self.counters.timings(),
            stop_type=stop_type,
            stopping_word=self._parser.stopped_on or "",
            stop_detail=detail,
            reports={name: guard.report() for name, guard in self._guards.items()},
            content="".join(delta.text for delta in self._deltas if delta.kind == "text"),
            reasoning="".join(delta.text for delta in self._deltas if delta.kind == "reasoning"),
            tool_calls=whole_calls(self._deltas),
            warnings=list(dict.fromkeys(self._parser.warnings)),
        )

    def _take(self) -> tuple[str, tuple[Delta, ...]]:
        text, deltas = self._parser.take()
        self._text.append(text)
        self._deltas += deltas
        return text, deltas

    def _stop(self, kind: StopType, detail: str = "") -> None:
        self._ending = self._ending or (kind, detail)

    def _review(self, token: int) -> None:
        for guard in self._guards.values():
            if intervention := guard.review(token):
                if intervention.stop:
                    self._stop("limit", intervention.stop)
                if not all(0 <= forced < self._width for forced in intervention.force):
                    # Here, it fails this request. In the next pass, it would fail the whole batch.
                    raise ValueError(f"a guard forced unknown tokens: {intervention.force}")
                self._forced.extend(intervention.force)
                return

    def _append(self, token: int) -> None:
        self._tokens[self._size] = token
        self._size += 1
        now = time.perf_counter()
        self._first_token_at = self._first_token_at or now
        self.counters.predicted += 1
        self.counters.predicted_seconds = now - self._first_token_at

    def _read(self, token: int, forced: bool) -> None:
        """Show the latest token to those who follow the reply, and note whether it ends it."""
        if token in self._vocabulary.end_tokens:
            self._stop("eos")
        elif token < len(self._vocabulary):  # The head may be padded beyond the vocabulary.
            self._parser.push(token)
        for guard in self._guards.values():
            guard.advance(token, forced)
        self.sampler.advance(token)
        if self._parser.stopped_on is not None:
            self._stop("word")
        if self._size == len(self._tokens):
            asked = self.settings["max_tokens"] == self.max_tokens
            self._stop("limit", "token_limit" if asked else "context_full")
        if self._ending:
            self._parser.flush()
