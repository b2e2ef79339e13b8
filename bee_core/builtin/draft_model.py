"""The classic draft model: a small language model that shares the target's vocabulary.

It keeps a bounded context of its own. When that fills, it starts again from the sequence's first
tokens and its latest ones, so neither its memory nor its time grows with the target's context.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

from ..contracts.arrays import Ints
from ..contracts.backend import Runner, Snapshot
from ..contracts.batch import Batch, Rows, Segment, text_coordinates
from ..contracts.errors import ConfigError
from ..contracts.model import Model
from ..contracts.options import Option, integer
from ..contracts.program import Limits, Program, RecentCache
from ..contracts.strategy import (
    Budget,
    Committed,
    DraftRequest,
    Proposal,
    StrategyContext,
    StrategyPlan,
    StrategyType,
)
from ..drafting import Chain, check_vocabulary, extend_chains
from ..hookspecs import hookimpl

DEFAULT_CONTEXT = 2048
OPENING = 16  # First tokens that are always kept: attention rests on them.
CATCH_UP = 96  # Tokens read after a long spell without drafting. Those before them are skipped.
PREFILL_ROWS = 128


@attrs.define
class _Context:
    """What the drafter knows of one sequence."""

    tokens: list[int] = attrs.field(factory=list)
    cached: int = 0  # How many of them it has run.
    ahead: list[int] = attrs.field(factory=list)  # Run beyond those, but not yet committed.

    def commit(self, tokens: list[int]) -> None:
        for ran, token in zip(self.ahead, tokens, strict=False):
            if ran != token:
                break
            self.cached += 1
        self.ahead = []
        self.tokens += tokens


@attrs.frozen
class _Checkpoint:
    tokens: tuple[int, ...]
    cached: int
    cache: Snapshot | None

    @property
    def nbytes(self) -> int:
        return 8 * len(self.tokens) + (self.cache.nbytes if self.cache else 0)


class DraftModel:
    def __init__(
        self,
        runner: Runner,
        program: Program,
        vocabulary_size: int,
        temperature: float | Literal["auto"],
    ) -> None:
        self._runner = runner
        self._limits = program.limits
        self._vocabulary_size = vocabulary_size
        self._temperature = temperature
        # Recurrent state cannot be rewound, so a hybrid never commits what it drafts.
        self._rewinds = not program.recurrent_layers()
        self._contexts: defaultdict[int, _Context] = defaultdict(_Context)

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        for run in committed:
            if run.start == 0:
                self._contexts[run.slot] = _Context()
            context = self._contexts[run.slot]
            context.commit(self._readable(run.tokens))
            if prefill and not run.upcoming:
                self._catch_up(run.slot, leave=0)
            elif not prefill and len(context.tokens) - context.cached > 2 * CATCH_UP:
                del context.tokens[context.cached : -CATCH_UP]

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        chains = [Chain(request, self._temperature, conditional=True) for request in requests]
        growing = chains
        while growing:
            segments, tokens = zip(*map(self._next_rows, growing), strict=True)
            logits = self._run("decode", segments, tokens)
            assert logits is not None
            extend_chains(growing, logits, [1] * len(growing))
            growing = [chain for chain in growing if not chain.finished]
        return [chain.proposal() for chain in chains]

    def save(self, slot: int) -> Snapshot:
        context = self._contexts[slot]
        cache = self._runner.save(slot, context.cached) if context.cached else None
        return _Checkpoint(tuple(context.tokens), context.cached, cache)

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        if not isinstance(snapshot, _Checkpoint):
            self._contexts[slot] = _Context(self._readable(tokens))
            return
        self._contexts[slot] = _Context(list(snapshot.tokens), snapshot.cached)
        if snapshot.cache:
            self._runner.restore(slot, snapshot.cache)

    def _readable(self, tokens: Ints) -> list[int]:
        """Image rows, and ids that only the target has, read as token 0."""
        return [token if 0 <= token < self._vocabulary_size else 0 for token in tokens.tolist()]

    def _catch_up(self, slot: int, leave: int) -> None:
        """Make room for a draft, and run committed tokens until at most `leave` remain."""
        context = self._contexts[slot]
        room = self._limits.context - self._limits.draft_rows
        if len(context.tokens) > room:
            del context.tokens[min(OPENING, room // 4) : -(room // 2)]
            context.cached = 0
        while len(context.tokens) - context.cached > leave:
            tokens = context.tokens[context.cached : context.cached + self._limits.prefill_rows]
            self._run("prefill", [Segment(slot, context.cached, len(tokens))], [tokens])
            context.cached += len(tokens)

    def _next_rows(self, chain: Chain) -> tuple[Segment, list[int]]:
        slot = chain.request.slot
        context = self._contexts[slot]
        if not chain.tokens:
            self._catch_up(slot, leave=self._limits.draft_rows - 1)
            context.ahead = self._readable(chain.request.tokens[-1:])
            start, tokens = context.cached, context.tokens[context.cached :] + context.ahead
            context.cached = len(context.tokens)
            return Segment(slot, start, len(tokens)), tokens
        start = context.cached + len(context.ahead)
        if self._rewinds:
            context.ahead.append(chain.tokens[-1])
            return Segment(slot, start, 1), chain.tokens[-1:]
        parents = np.arange(-1, len(chain.tokens) - 1, dtype=np.int32)
        return Segment(slot, start, len(parents), parents), chain.tokens

    def _run(
        self,
        role: Literal["prefill", "decode"],
        segments: Sequence[Segment],
        tokens: Sequence[list[int]],
    ) -> Rows | None:
        """The logits of each segment's last row, when decoding."""
        last_rows = np.cumsum([segment.count for segment in segments], dtype=np.int32) - 1
        positions = [each.start + row for each in segments for row in range(each.count)]
        batch = Batch(
            role,
            segments,
            np.array([token for run in tokens for token in run], np.int32),
            text_coordinates(positions),
            wanted=last_rows if role == "decode" else last_rows[:0],
        )
        return self._runner.forward(batch).result


def _describe(context: StrategyContext) -> Model:
    if context.draft_file is None:
        raise ConfigError(
            "--spec-type draft needs a small model of the target's family: "
            "give its GGUF file with --spec-draft-model."
        )
    model = context.describe(context.draft_file)
    check_vocabulary(model.file, context.target.file)
    return model


def _plan(context: StrategyContext) -> StrategyPlan:
    model, settings = _describe(context), context.settings
    depth = settings["spec_draft_n_max"]
    rows = depth + 2  # The last step's drafts and its token, and the new anchor.
    tokens = settings["spec_draft_ctx_size"] or min(DEFAULT_CONTEXT, model.trained_context)
    tokens = max(min(tokens, context.limits.context + rows), 4 * rows)
    slots = context.limits.slots
    limits = Limits(slots, tokens, min(PREFILL_ROWS, tokens), draft_rows=rows, wanted_rows=slots)
    program = Program({"main": model.graph}, RecentCache(tokens), limits)

    def open_(runner: Runner | None) -> DraftModel:
        assert runner is not None
        return DraftModel(runner, program, model.vocabulary_size, settings["spec_draft_temp"])

    return StrategyPlan(open_, Budget(depth), program=program, gives_distributions=True)


def _implied(context: StrategyContext) -> bool:
    file = context.draft_file
    if file is None or file.architecture not in context.architectures:
        return False
    # A file with nothing but a model's MTP block bears that model's architecture.
    has_mtp = f"{file.architecture}.nextn_predict_layers" in file.metadata
    return not has_mtp or any(name.startswith("blk.0.") for name in file.weights)


@hookimpl
def bee_options() -> list[Option]:
    flags = ("--spec-draft-ctx-size", "-cd", "--ctx-size-draft")
    summary = f"tokens that a draft model remembers; 0 is {DEFAULT_CONTEXT}"
    return [Option(flags, integer(0, 2**24), 0, summary, group="speculation")]


@hookimpl
def bee_strategies() -> list[StrategyType]:
    summary = "a small model with the target's vocabulary, given with -md"
    aliases = ("draft-simple", "draft-model")
    return [StrategyType("draft", summary, _plan, implied=_implied, aliases=aliases)]
