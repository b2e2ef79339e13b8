"""What drafts have earned lately.

A strategy such as CopySpec often offers less than it may, and offers more when it is surer. So
each depth has two rates: how often a draft gets that deep, and how often one that does is accepted
that far. Old drafts fade, and a depth without recent ones takes after the depths before it, which
is what draws the budget deeper when everything is being accepted.
"""

from __future__ import annotations

from collections import defaultdict
from math import log2

import attrs

from bee_core.contracts.strategy import StepReport

PRIOR = 0.5  # The weight of a guess, in drafts.
INHERITED = 3.0  # The same, of the last request.


@attrs.define
class Rate:
    hits: float = 0.0
    trials: float = 0.0

    def copy(self) -> Rate:
        return Rate(self.hits, self.trials)

    def add(self, hits: float, trials: float, keep: float) -> None:
        self.hits = self.hits * keep + hits
        self.trials = self.trials * keep + trials

    def value(self, guess: float, weight: float = PRIOR) -> float:
        return (self.hits + weight * guess) / (self.trials + weight)


def _add_by_depth(rates: list[Rate], hit: int, tried: int, keep: float) -> None:
    """A hit at each of the first `hit` depths, and a trial at each of the first `tried`."""
    for depth, rate in enumerate(rates):
        rate.hits = rate.hits * keep + (1.0 if depth < hit else 0.0)
        rate.trials = rate.trials * keep + (1.0 if depth < tried else 0.0)


class Acceptance:
    def __init__(self, alpha: float) -> None:
        self._keep = 1 - alpha
        self._offered: list[Rate] = []  # Given that the draft reached the depth before.
        self._accepted: list[Rate] = []
        self._per_token = Rate()
        self._branch_gain = Rate()  # Tokens won off the main path for each doubling of branches.
        self._branches_used = Rate()
        self._by_length: defaultdict[int, Rate] = defaultdict(Rate)  # Per token, by doublings.

    def learn(self, report: StepReport) -> None:
        allowed, drafted, keep = report.budget.depth, report.drafted_depth, self._keep
        for _ in range(len(self._offered), allowed):
            self._offered.append(Rate())
            self._accepted.append(Rate())
        if not drafted:
            self._offered[0].add(0, 1, keep)
            return
        on_path = report.accepted - report.accepted_off_path
        _add_by_depth(self._offered, drafted, min(drafted + 1, allowed), keep)
        _add_by_depth(self._accepted, on_path, drafted, keep)
        self._per_token.add(on_path, min(on_path + 1, drafted), keep)
        self._by_length[drafted.bit_length()].add(on_path, min(on_path + 1, drafted), keep)
        branches = report.drafted - drafted
        self._branch_gain.add(report.accepted_off_path, log2(1 + branches), keep)
        if report.budget.branches:
            self._branches_used.add(branches / report.budget.branches, 1, keep)

    def fade(self, keep: float) -> None:
        """Trust the past less: the text has changed, or may have."""
        for rate in (*self._offered, *self._accepted, self._per_token):
            rate.add(0, 0, keep)

    def heir(self) -> Acceptance:
        """A copy for the next request, which its first few drafts can outweigh."""
        heir = Acceptance(1 - self._keep)  # `deepcopy` would take as long as a GPU's step.
        heir._offered = [rate.copy() for rate in self._offered]
        heir._accepted = [rate.copy() for rate in self._accepted]
        heir._per_token, heir._branch_gain = self._per_token.copy(), self._branch_gain.copy()
        heir._branches_used = self._branches_used.copy()
        heir._by_length.update((size, rate.copy()) for size, rate in self._by_length.items())
        if self._accepted:
            heir.fade(INHERITED / max(self._accepted[0].trials, INHERITED))
        return heir

    def by_depth(self, deepest: int) -> list[tuple[float, float]]:
        """For each depth from 1, the chance that it is drafted and the tokens that it adds."""
        per_token = self._per_token.value(0.6)
        reached, survival, rows = 1.0, 1.0, []
        for depth in range(deepest):
            survival *= per_token
            if depth < len(self._offered):
                reached *= self._offered[depth].value(1.0)
                survival = self._accepted[depth].value(survival, 4 * PRIOR if depth else PRIOR)
            rows.append((reached, reached * survival))
        return rows

    def of_length(self, length: int) -> float:
        """The tokens that a chain adds, if its strategy chose to make it so long."""
        rate = self._by_length[length.bit_length()].value(self._per_token.value(0.6), 4 * PRIOR)
        return sum(rate**depth for depth in range(1, length + 1))

    def by_branches(self, allowed: int) -> tuple[int, float]:
        """The nodes that a budget of branches brings, and the tokens that they add."""
        nodes = round(allowed * self._branches_used.value(1.0))
        return nodes, self._branch_gain.value(0.15, 8 * PRIOR) * log2(1 + nodes)
