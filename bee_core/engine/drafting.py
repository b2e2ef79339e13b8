"""The strategies of one engine, working as one: their proposals become a single tree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from ..contracts.arrays import Ints
from ..contracts.backend import Preparing, Runner, Snapshot
from ..contracts.batch import Rows
from ..contracts.strategy import Budget, Committed, DraftRequest, Proposal, Strategy, StrategyPlan
from ..host_rows import HostRows
from ..planning.blueprint import combined_limit, tapped_layers
from ._tree import TokenTree
from .sampler import SampledDraft


@attrs.define(eq=False)
class Draft:
    tree: TokenTree
    main_path: int = 0  # Nodes 1 to this are the first proposal's chain, and what extends it.
    sampled: dict[int, SampledDraft] = attrs.field(factory=dict)  # By the node that they follow.
    fault: Exception | None = None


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
        self.limit = combined_limit(plans)
        self._plans = list(plans.values())
        # A strategy that feeds a tree builder hears of its branches, and so offers runners-up.
        grown = sum(plan.max_budget.branches for plan in self._plans if plan.needs_distributions)
        self._budgets = [
            Budget(
                plan.max_budget.depth, plan.max_budget.branches + grown * plan.gives_distributions
            )
            for plan in self._plans
        ]
        self._strategies = strategies
        self._taps = tapped_layers(plans)
        self._width = width
        self._preparing = [runner for runner in runners if isinstance(runner, Preparing)]

    @property
    def preparations(self) -> int:
        return sum(runner.preparations for runner in self._preparing)

    def propose(self, requests: Sequence[DraftRequest], shortest: Sequence[int]) -> list[Draft]:
        """A tree for each request. Proposals of fewer than `shortest` tokens are dropped."""
        drafts = [Draft(TokenTree(r.tokens[-1], 1 + sum(r.budget))) for r in requests]
        earlier: list[list[Proposal]] = [[] for _ in requests]
        for source, most in enumerate(self._budgets):
            asked = {
                index: attrs.evolve(
                    request,
                    budget=Budget(*map(min, request.budget, most)),
                    earlier=tuple(earlier[index]),
                )
                for index, request in enumerate(requests)
                if request.budget.depth and most.depth and not drafts[index].fault
            }
            for index, proposal in self._ask(source, asked, drafts).items():
                try:
                    kept = len(proposal.tokens) >= shortest[index]
                    depth = asked[index].budget.depth if kept else 0
                    self._merge(drafts[index], proposal, source, depth)
                    if kept:
                        earlier[index].append(proposal)
                except Exception as fault:
                    drafts[index].fault = fault
        return drafts

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        for plan, strategy in zip(self._plans, self._strategies, strict=True):
            strategy.observe(committed, self._taps_for(plan, taps), prefill)

    def save(self, slot: int) -> list[Snapshot | None]:
        return [strategy.save(slot) for strategy in self._strategies]

    def restore(self, slot: int, tokens: Ints, snapshots: Sequence[Snapshot | None]) -> None:
        for strategy, snapshot in zip(self._strategies, snapshots, strict=True):
            strategy.restore(slot, tokens, snapshot)

    def _ask(
        self, source: int, asked: Mapping[int, DraftRequest], drafts: Sequence[Draft]
    ) -> dict[int, Proposal]:
        """One strategy's proposals. If it raises, find the requests at fault and spare the rest."""
        if not asked:
            return {}
        try:
            answers = zip(
                asked, self._strategies[source].propose(list(asked.values())), strict=True
            )
            return {index: answer for index, answer in answers if answer is not None}
        except Exception as fault:
            if len(asked) == 1:
                drafts[next(iter(asked))].fault = fault
                return {}
        alone = (self._ask(source, {index: request}, drafts) for index, request in asked.items())
        return {index: answer for answers in alone for index, answer in answers.items()}

    def _merge(self, draft: Draft, proposal: Proposal, source: int, depth: int) -> None:
        tree = draft.tree
        tree.merge(proposal.tokens, proposal.parents, source, depth, self._width)
        while (after := draft.main_path + 1) < tree.size and tree.parents[after] == after - 1:
            draft.main_path = after
        if (drawn := proposal.drawn_from) is not None and not draft.sampled:
            # Whether a draft is used must not depend on its value, or the rule would be biased:
            # so one that was left out of the tree still counts at its parent.
            node = 0
            for level, token in enumerate(proposal.tokens):
                draft.sampled[node] = SampledDraft(
                    int(token), drawn.tokens[level], drawn.log_probabilities[level]
                )
                if (node := tree.child(node, token)) < 0:
                    break

    def _taps_for(self, plan: StrategyPlan, taps: Rows | None) -> Rows | None:
        if taps is None or not plan.taps:
            return None
        if plan.taps == self._taps:
            return taps
        layers = taps.numpy().reshape(len(taps), len(self._taps), -1)
        own = layers[:, [self._taps.index(layer) for layer in plan.taps]]
        return HostRows(own.reshape(len(taps), -1))
