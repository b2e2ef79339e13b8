"""Speculative strategies: they guess a tree of tokens, and never see the target's cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from .arrays import Floats, Ints
from .backend import Runner, Snapshot
from .batch import Rows
from .model import Model, Vocabulary
from .options import Settings
from .program import Limits, Program
from .weights import ModelFile


class Budget(NamedTuple):
    depth: int  # No draft lies deeper than this. 0 is a plain step.
    branches: int = 0  # Nodes allowed beyond one path of that depth.


@attrs.frozen(eq=False)
class Distributions:
    """The likeliest tokens at each depth, likeliest first."""

    tokens: Ints  # [depth, k]
    log_probabilities: Floats  # [depth, k]
    conditional: bool = False  # Each depth assumes the proposal's own tokens above it.


@attrs.frozen(eq=False)
class Proposal:
    """Draft tokens below the anchor, most valued first: core trims from the end."""

    tokens: Sequence[int]
    # Index into `tokens`, before the child's own; -1 is the anchor. None means a chain.
    parents: Sequence[int] | None = None
    distributions: Distributions | None = attrs.field(default=None, kw_only=True)
    # For a chain that was drawn at random: the distribution that each token was drawn from
    # (log-probability -inf pads a row). Core then verifies it by exact residual sampling.
    drawn_from: Distributions | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(eq=False)
class DraftRequest:
    slot: int
    # Prompt and output so far; -1 for image rows. The last is the anchor, which the target has
    # not yet run. A view: do not keep it.
    tokens: Ints
    budget: Budget
    min_probability: float = 0.0  # Stop at the first draft that is less likely.
    temperature: float = 0.0  # The request's own, for strategies that follow it.
    seed: int = 0
    earlier: Sequence[Proposal] = ()  # From the strategies that ran before this one.


@attrs.frozen(eq=False)
class Committed:
    """Tokens that the target has just run and kept, in prefill or after verifying."""

    slot: int
    start: int  # 0 begins a new sequence: forget what the slot held.
    tokens: Ints
    upcoming: int = 0  # Prompt tokens that will follow before the next checkpoint or draft.


class Strategy(Protocol):
    """One object serves every sequence, so that a drafter can batch them."""

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        """`taps` has one row for each committed token, in order, if the plan asked for taps."""

    def propose(self, requests: Sequence[DraftRequest]) -> Sequence[Proposal | None]:
        """One answer for each request."""

    def save(self, slot: int) -> Snapshot | None:
        """The slot's context for a prompt checkpoint; None if tokens alone rebuild it."""

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        """Continue from a checkpoint whose committed tokens were `tokens`.

        After a fault in `observe`, the snapshot is None whatever `save` would have given.
        """


def _no_architectures(file: ModelFile) -> Model:
    raise NotImplementedError("this StrategyContext was made without `describe`")


@attrs.frozen(eq=False)
class StrategyContext:
    """What is known before any weight loads."""

    settings: Settings
    target: Model
    vocabulary: Vocabulary
    limits: Limits  # The target's. `draft_rows` is not final until every strategy has planned.
    # The header of --spec-draft-model if that is a GGUF file; see settings for its path.
    draft_file: ModelFile | None = None
    # Of the installed language models.
    architectures: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    # Reads a file of one of those as a language model.
    describe: Callable[[ModelFile], Model] = attrs.field(default=_no_architectures, kw_only=True)
    # The kinds that the drafter's backend runs, for a strategy that has a choice of ops.
    ops: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)


@attrs.frozen(eq=False)
class StrategyPlan:
    """A strategy's needs. Core checks them, sizes `program` and loads it, then calls `open`."""

    open: Callable[[Runner | None], Strategy]
    max_budget: Budget
    taps: tuple[int, ...] = attrs.field(default=(), kw_only=True)  # Target layers, ascending.
    # Needed of the target's backend.
    features: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)
    program: Program | None = attrs.field(default=None, kw_only=True)  # A drafter.
    gives_distributions: bool = attrs.field(default=False, kw_only=True)
    # It then runs after the strategies that give them.
    needs_distributions: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class StrategyType:
    """A word for --spec-type."""

    name: str
    summary: str
    plan: Callable[[StrategyContext], StrategyPlan]
    # Whether the other settings or the draft file ask for it without --spec-type.
    implied: Callable[[StrategyContext], bool] = attrs.field(
        default=lambda context: False, kw_only=True
    )
    aliases: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    # For the matrix of `bee plugins`.
    features: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)
    # Whether --spec-type auto should try it on this target.
    automatic: Callable[[Model], bool] = attrs.field(default=lambda target: False, kw_only=True)


@attrs.frozen
class StepReport:
    """One sequence's share of a finished step. Times are those of the whole step."""

    budget: Budget
    drafted: int  # Nodes verified, the anchor aside.
    drafted_depth: int
    accepted: int
    accepted_off_path: int  # Of those, the ones beside the main path.
    context: int  # Tokens committed before the step.
    sequences: int
    batch_rows: int
    draft_seconds: float  # Proposing.
    verify_seconds: float  # The target's pass, sampling one token a sequence, and the commit.
    observe_seconds: float  # Strategies taking in the committed tokens.
    # The times include work that the next such step will not repeat.
    prepared: bool = attrs.field(default=False, kw_only=True)


class Controller(Protocol):
    """Decides how much one request drafts."""

    def budget(self, limit: Budget) -> Budget: ...

    def observe(self, report: StepReport) -> None: ...


class PerStrategyController(Controller, Protocol):
    """A controller that judges strategies apart. With several, core calls these methods instead.

    A tree builder counts as part of the strategy that feeds it. Each mapping is by name.
    """

    def budgets(self, limits: Mapping[str, Budget]) -> Mapping[str, Budget]: ...

    def revise(
        self, budgets: Mapping[str, Budget], offers: Mapping[str, int]
    ) -> Mapping[str, Budget]:
        """Strategies that run no model have offered so many tokens, and the others have yet to run.

        A depth of 0 withdraws an offer, or spares a drafter its pass.
        """

    def observe_each(self, reports: Mapping[str, StepReport]) -> None:
        """The step as each strategy would have had it alone, even if its offer was withdrawn.

        `batch_rows` and `verify_seconds` are those of the real pass.
        """


@attrs.frozen
class ControllerType:
    """A word for --spec-dm-controller. Without that flag, the highest priority is used."""

    name: str
    summary: str
    # Called once for an engine; what it returns is called once for each request, so a
    # controller can share what it learns about the device.
    open: Callable[[Mapping[str, Any]], Callable[[], Controller]]
    priority: int = attrs.field(default=0, kw_only=True)
