"""The strategies of one engine, working as one: their proposals become a single tree."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import attrs

from ..contracts.arrays import Ints
from ..contracts.backend import Preparing, Runner, Snapshot
from ..contracts.batch import Rows
from ..contracts.strategy import (
    Budget,
    Committed,
    DraftRequest,
    PerStrategyController,
    Proposal,
    StepReport,
    Strategy,
    StrategyPlan,
)
from ..host_rows import HostRows
from ..planning.blueprint import tapped_layers
from ._tree import TokenTree
from .generation import Generation
from .sampler import SampledDraft

PLAIN = Budget(0)


class Cost(NamedTuple):
    """Of a whole step."""

    sequences: int
    rows: int
    seconds: tuple[float, float, float]  # Proposing, verifying and observing.
    unusual: bool  # The backend prepared a shape, or prompts shared the pass.


@attrs.define(eq=False)
class Draft:
    """One reply's drafts in one step."""

    generation: Generation
    slot: int
    budget: Budget
    tree: TokenTree
    main_path: int = 0  # Nodes 1 to this are the first proposal's chain, and what extends it.
    sampled: dict[int, SampledDraft] = attrs.field(factory=dict)  # By the node that they follow.
    fault: Exception | None = None
    # By strategy: its own budget, if they are judged apart; and what it proposed.
    shares: Mapping[str, Budget] = attrs.field(factory=dict)
    proposals: dict[str, Proposal] = attrs.field(factory=dict)


@attrs.define(eq=False)
class _Source:
    """A strategy, with what core knows of it."""

    name: str
    plan: StrategyPlan
    strategy: Strategy
    most: Budget
    judged_as: str  # A tree builder is judged with the strategy that feeds it.
    draft_seconds: float = 0.0  # In the latest step.
    observe_seconds: float = 0.0

    @property
    def free(self) -> bool:
        """Whether it drafts with no model, so that it can be heard before the others."""
        plan = self.plan
        return not (plan.program or plan.gives_distributions or plan.needs_distributions)


class Drafting:
    def __init__(
        self,
        plans: Mapping[str, StrategyPlan],
        strategies: Sequence[Strategy],
        width: int,
        runners: Sequence[Runner],
    ) -> None:
        """`runners` are the target's and the drafters'."""
        self.names = list(plans)
        # A strategy that feeds a tree builder hears of its branches, and so offers runners-up.
        grown = sum(plan.max_budget.branches for plan in plans.values() if plan.needs_distributions)
        feeder = next((name for name, plan in plans.items() if plan.gives_distributions), "")
        self._sources = []
        for (name, plan), strategy in zip(plans.items(), strategies, strict=True):
            depth, branches = plan.max_budget
            most = Budget(depth, branches + (grown if plan.gives_distributions else 0))
            judged_as = feeder if plan.needs_distributions else name
            self._sources.append(_Source(name, plan, strategy, most, judged_as))
        self._judged = {each.name: each for each in self._sources if each.judged_as == each.name}
        self._taps = tapped_layers(plans)
        self._width = width
        self._preparing = [runner for runner in runners if isinstance(runner, Preparing)]
        self._preparations = 0

    def prepared(self) -> bool:
        """Whether a backend has prepared a new shape since this was last asked."""
        before = self._preparations
        self._preparations = sum(runner.preparations for runner in self._preparing)
        return self._preparations != before

    def choose_budget(self, generation: Generation, deepest: int) -> Budget:
        """Ask the controller, within `deepest` and what the reply's length allows."""
        wish = limit = generation.draft_limit
        if not self._judge(generation):
            wish = generation.controller.budget(limit)
        if wish.depth <= 0:
            return PLAIN
        # A draft shorter than the request's minimum would be made only to be dropped.
        depth = max(wish.depth, generation.shortest_draft)
        room = generation.max_tokens - generation.counters.predicted - 1
        depth = min(depth, limit.depth, deepest, room)
        return Budget(depth, max(0, min(wish.branches, limit.branches))) if depth > 0 else PLAIN

    def propose(self, drafts: Sequence[Draft]) -> None:
        """Fill each draft's tree."""
        for source in self._sources:
            source.draft_seconds = source.observe_seconds = 0
        if not (drafts := [draft for draft in drafts if draft.budget.depth]):
            return
        apart = self._judge(drafts[0].generation) is not None
        first = [source for source in self._sources if apart and source.free]
        if apart:
            _each(drafts, self._share_out)
        for source in first:
            self._ask(source, drafts)
        if first:
            _each(drafts, self._revise)
        for source in self._sources:
            if source not in first:
                self._ask(source, drafts)
        _each(drafts, self._merge)

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        for source in self._sources:
            began = time.perf_counter()
            source.strategy.observe(committed, self._taps_for(source.plan, taps), prefill)
            source.observe_seconds += time.perf_counter() - began

    def report(self, draft: Draft, path: Sequence[int], context: int, cost: Cost) -> None:
        """Tell a reply's controller how a step went."""
        generation, tree = draft.generation, draft.tree
        off_path = sum(node > draft.main_path for node in path)
        report = StepReport(
            draft.budget, tree.size - 1, tree.depth, len(path) - 1, off_path, context,
            cost.sequences, cost.rows, *cost.seconds, prepared=cost.unusual,
        )  # fmt: skip
        if judge := self._judge(generation):
            judge.observe_each({name: self._alone(name, draft, report) for name in self._judged})
        else:
            generation.controller.observe(report)

    def save(self, slot: int) -> list[Snapshot | None]:
        return [source.strategy.save(slot) for source in self._sources]

    def restore(self, slot: int, tokens: Ints, snapshots: Sequence[Snapshot | None]) -> None:
        for source, snapshot in zip(self._sources, snapshots, strict=True):
            source.strategy.restore(slot, tokens, snapshot)

    def _judge(self, generation: Generation) -> PerStrategyController | None:
        controller = generation.controller
        # `isinstance` with a protocol would cost more than the rest of a plain step's drafting.
        several = len(self._judged) > 1 and hasattr(controller, "observe_each")
        return cast(PerStrategyController, controller) if several else None

    def _share_out(self, draft: Draft) -> None:
        judge, limit = self._judge(draft.generation), draft.generation.draft_limit
        assert judge is not None
        draft.shares = judge.budgets({n: _least(s.most, limit) for n, s in self._judged.items()})

    def _revise(self, draft: Draft) -> None:
        judge = self._judge(draft.generation)
        assert judge is not None
        offers = {name: len(proposal.tokens) for name, proposal in draft.proposals.items()}
        draft.shares = judge.revise(draft.shares, offers)

    def _budget(self, source: _Source, draft: Draft) -> Budget:
        depth, branches = draft.shares.get(source.judged_as, draft.budget)
        share = Budget(max(depth, draft.generation.shortest_draft), max(branches, 0))
        return _least(draft.budget, source.most, share) if depth > 0 else PLAIN

    def _ask(self, source: _Source, drafts: Sequence[Draft]) -> None:
        """One strategy's proposals. If it raises, find the requests at fault and spare the rest."""
        drafts = [
            draft for draft in drafts if self._budget(source, draft).depth and not draft.fault
        ]
        if not drafts:
            return
        began = time.perf_counter()
        try:
            answers = source.strategy.propose([self._request(source, draft) for draft in drafts])
            for draft, proposal in zip(drafts, answers, strict=True):
                if proposal is not None and len(proposal.tokens) >= draft.generation.shortest_draft:
                    draft.proposals[source.name] = proposal
        except Exception as fault:
            if len(drafts) == 1:
                drafts[0].fault = fault
            else:
                for draft in drafts:
                    self._ask(source, [draft])
        source.draft_seconds = time.perf_counter() - began

    def _request(self, source: _Source, draft: Draft) -> DraftRequest:
        generation = draft.generation
        return DraftRequest(
            slot=draft.slot,
            tokens=generation.tokens,
            budget=self._budget(source, draft),
            min_probability=generation.least_draft_probability,
            temperature=generation.sampler.temperature,
            seed=generation.seed,
            earlier=tuple(draft.proposals.values()),
        )

    def _merge(self, draft: Draft) -> None:
        tree, sampler = draft.tree, draft.generation.sampler
        for number, source in enumerate(self._sources):
            if (proposal := draft.proposals.get(source.name)) is None:
                continue
            tokens = proposal.tokens
            if sampler.masking:
                tokens = _allowed(proposal, sampler.masking.allows, self._width)
            depth = self._budget(source, draft).depth
            tree.merge(tokens, proposal.parents, number, depth, self._width)
            while (after := draft.main_path + 1) < tree.size and tree.parents[after] == after - 1:
                draft.main_path = after
            if proposal.drawn_from is not None and not draft.sampled:
                _note_sampled(draft, proposal)

    def _alone(self, name: str, draft: Draft, whole: StepReport) -> StepReport:
        """A step as one strategy would have had it alone, as far as the new tokens can tell."""
        sources = [source for source in self._sources if source.judged_as == name]
        budget = self._budget(self._judged[name], draft) if draft.shares else PLAIN
        proposals = [draft.proposals[s.name] for s in sources if s.name in draft.proposals]
        tree, main_path = TokenTree(0, 1 + sum(len(each.tokens) for each in proposals)), 0
        for proposal in proposals:
            depth = budget.depth or draft.budget.depth  # Without a budget, it was withdrawn.
            tree.merge(proposal.tokens, proposal.parents, 0, depth, self._width)
            main_path = main_path or tree.depth
        path, written = [0], draft.generation.tokens[whole.context + 1 :].tolist()
        for token in written:
            if (child := tree.child(path[-1], token)) < 0:
                break
            path.append(child)
        accepted = len(path) - 1
        unrefuted = accepted == len(written)  # Its later tokens were never put to the test.
        return attrs.evolve(
            whole,
            budget=budget if budget.depth else Budget(tree.depth),
            drafted=accepted if unrefuted else tree.size - 1,
            drafted_depth=accepted if unrefuted else tree.depth,
            accepted=accepted,
            accepted_off_path=sum(node > main_path for node in path),
            draft_seconds=sum(source.draft_seconds for source in sources),
            observe_seconds=sum(source.observe_seconds for source in sources),
        )

    def _taps_for(self, plan: StrategyPlan, taps: Rows | None) -> Rows | None:
        if taps is None or not plan.taps:
            return None
        if plan.taps == self._taps:
            return taps
        layers = taps.numpy().reshape(len(taps), len(self._taps), -1)
        own = layers[:, [self._taps.index(layer) for layer in plan.taps]]
        return HostRows(own.reshape(len(taps), -1))


def _least(*budgets: Budget) -> Budget:
    return Budget(*map(min, *budgets))


def _each(drafts: Sequence[Draft], work: Callable[[Draft], None]) -> None:
    """A plugin's fault is noted in its own draft, and spares the others."""
    for draft in drafts:
        try:
            if not draft.fault:
                work(draft)
        except Exception as fault:
            draft.fault = fault


def _allowed(proposal: Proposal, allows: Callable[[Sequence[int]], int], known: int) -> list[int]:
    """A proposal's tokens, with -1 for each that the grammar forbids: it drops the subtree."""
    tokens = [int(token) if token < known else -1 for token in proposal.tokens]
    parents = range(-1, len(tokens) - 1) if proposal.parents is None else proposal.parents
    paths: dict[int, list[int]] = {-1: []}
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent], node]
    for leaf in paths.keys() - set(parents):
        path = paths[leaf]
        drafts = itertools.takewhile(lambda token: token >= 0, (tokens[node] for node in path))
        if (count := allows(list(drafts))) < len(path):
            tokens[path[count]] = -1
    return tokens


def _note_sampled(draft: Draft, proposal: Proposal) -> None:
    # Whether a draft is used must not depend on its value, or the rule would be biased: so one
    # that was left out of the tree still counts at its parent.
    drawn, node = proposal.drawn_from, 0
    assert drawn is not None
    for level, token in enumerate(proposal.tokens):
        draft.sampled[node] = SampledDraft(
            int(token), drawn.tokens[level], drawn.log_probabilities[level]
        )
        if (node := draft.tree.child(node, token)) < 0:
            break
