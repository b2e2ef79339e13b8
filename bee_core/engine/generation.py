"""One request, from its prompt to its result: it turns rows of logits into pieces of text."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from ..contracts.arrays import Ints
from ..contracts.batch import Rows, Top, text_coordinates
from ..contracts.errors import ContextOverflowError
from ..contracts.model import Vocabulary
from ..contracts.steering import Constraint, Guard
from ..contracts.strategy import Budget, Controller
from ..host_rows import HostRows
from ..text.detokenizer import Detokenizer
from .prompt import Keys, Prompt
from .results import Counters, Piece, Result, StopType
from .sampler import SampledDraft, Sampler


@attrs.frozen(eq=False)
class Request:
    prompt: Prompt
    settings: Mapping[str, Any]
    max_tokens: int  # What is asked for and what fits, whichever is less.
    draft_limit: Budget
    controller: Controller
    guards: Mapping[str, Guard]
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    listener: Callable[[Generation], None] | None = None

    @staticmethod
    def room(prompt: Prompt, settings: Mapping[str, Any], context: int) -> int:
        room = context - len(prompt)
        if room < 1:
            raise ContextOverflowError(len(prompt), context)
        return room if settings["max_tokens"] < 0 else min(room, int(settings["max_tokens"]))


class Generation:
    """A submitted request.

    Any thread may take from `pieces`, call `cancel`, and read `counters`, `done`, `result`,
    `error`, `seed` and `slot`. The other members are not public: they belong to the thread that
    steps the engine.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary, width: int) -> None:
        self.request = request
        self.pieces: deque[Piece] = deque()
        self.counters = Counters(len(request.prompt))
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.slot: int | None = None
        self.cancelled = False
        settings = request.settings
        self.sampler = Sampler(settings, vocabulary, width, request.constraint)
        self.size = len(request.prompt)
        self._tokens = np.empty(self.size + request.max_tokens, np.int32)
        self._tokens[: self.size] = request.prompt.tokens
        self.shift = request.prompt.shift
        self._vocabulary = vocabulary
        self._width = width
        self._detokenizer = Detokenizer(vocabulary, settings["stop"], settings["special"])
        self._text: list[str] = []
        self._forced: deque[int] = deque()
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
        return self._tokens[: self.size]

    @property
    def remaining(self) -> int:
        return len(self._tokens) - self.size

    @property
    def ending(self) -> bool:
        """No more tokens will come, though `finish` may be still to run."""
        return self._ending is not None or self.error is not None

    @property
    def shortlist(self) -> int:
        return self.sampler.shortlist if self.request.top_logprobs is None else 0

    def keys(self) -> Keys:
        prompt = self.request.prompt
        return np.concatenate([prompt.keys, self.tokens[len(prompt) :]])

    def coordinates(self, start: int, stop: int) -> Ints:
        known = self.request.prompt.coordinates[start:stop]
        later = text_coordinates(np.arange(start + len(known), stop) + self.shift)
        return np.concatenate([known, later])

    def advance(
        self,
        logits: Rows,
        row: int,
        top: Top | None,
        source_of: Callable[[int], str] = lambda token: "",
        draft: SampledDraft | None = None,
    ) -> int | None:
        """Choose and emit the token that follows `row`; None if a guard stops the reply instead.

        `top` holds the largest values of every row of `logits`, if the caller has them.
        """
        listed = top is not None and 0 < self.shortlist <= top.ids.shape[1]
        whole = None if listed else logits.take([row]).numpy()[0]
        if not self._forced:
            if whole is None:
                assert top is not None
                candidates = self.sampler.shortlisted(top.ids[row], top.values[row])
            else:
                candidates = self.sampler.candidates(whole, self.tokens)
            token = self.sampler.choose(candidates, self.size, draft)
            self._review(token)
            if self._ending:
                return None
        forced = bool(self._forced)
        token = self._forced.popleft() if forced else token
        piece = Piece(token, self._append(token, forced), source_of(token))
        if self.request.top_logprobs is not None and whole is not None:
            piece = _with_logprobs(piece, HostRows(whole[None]), self.request.top_logprobs)
        self._text.append(piece.text)
        self.pieces.append(piece)
        return token

    def stop(self, kind: StopType, detail: str = "") -> None:
        self._ending = self._ending or (kind, detail)

    def finish(self) -> None:
        """Publish the result. It comes last, so a reader that sees it has seen every piece."""
        assert self._ending is not None
        if held_back := self._detokenizer.flush():
            # Only a guard or a cancellation ends a reply between tokens.
            self._text.append(held_back)
            self.pieces.append(Piece(-1, held_back))
        reports = {name: guard.report() for name, guard in self.request.guards.items()}
        self.result = Result(
            text="".join(self._text),
            tokens=self.tokens[len(self.request.prompt) :].tolist(),
            timings=self.counters.timings(),
            stop_type=self._ending[0],
            stopping_word=self._detokenizer.stopped_on or "",
            stop_detail=self._ending[1],
            reports=reports,
        )

    def _review(self, token: int) -> None:
        for guard in self.request.guards.values():
            if intervention := guard.review(token):
                if intervention.stop:
                    self.stop("limit", intervention.stop)
                if not all(0 <= forced < self._width for forced in intervention.force):
                    # Here, it fails this request. In the next pass, it would fail the whole batch.
                    raise ValueError(f"a guard forced unknown tokens: {intervention.force}")
                self._forced.extend(intervention.force)
                return

    def _append(self, token: int, forced: bool) -> str:
        """Add a token to the reply, note whether it ends it, and return the text that it frees."""
        self._tokens[self.size] = token
        self.size += 1
        now = time.perf_counter()
        self._first_token_at = self._first_token_at or now
        self.counters.predicted += 1
        self.counters.predicted_seconds = now - self._first_token_at
        for guard in self.request.guards.values():
            guard.advance(token, forced)
        if self.request.constraint:
            self.request.constraint.advance(token)
        text = ""
        if token in self._vocabulary.end_tokens:
            self.stop("eos")
        elif token < len(self._vocabulary):  # The head may be padded beyond the vocabulary.
            text = self._detokenizer.push(token)
        if self._detokenizer.stopped_on is not None:
            self.stop("word")
        if not self.remaining:
            asked = self.request.settings["max_tokens"] == self.request.max_tokens
            self.stop("limit", "token_limit" if asked else "context_full")
        return text + self._detokenizer.flush() if self._ending else text


def _with_logprobs(piece: Piece, row: HostRows, count: int) -> Piece:
    top = row.top(max(count, 1), log_total=True)
    assert top.log_total is not None
    total = float(top.log_total[0])
    best = zip(top.ids[0, :count].tolist(), (top.values[0, :count] - total).tolist(), strict=True)
    logprob = float(row.values[0, piece.token]) - total
    return attrs.evolve(piece, logprob=logprob, top_logprobs=tuple(best))
