"""`profit` for several strategies: each has its own controller, and one gives way to another.

So a useless drafter stops while CopySpec goes on. What a copy is worth shows in its length, so at
each step it is weighed against the drafter: a long sure copy spares the drafter's pass, and a
doubtful one is withdrawn where its rows would cost more than they could add.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from bee_core.contracts.strategy import Budget, StepReport

from .profit import PLAIN, Experience, Profit

OWN_SHARE = 0.25  # Of an offer's accepted tokens, those that a drafter beside it would have missed.
EASIER = 1.25  # A drafter does so much better than usual on text that can be copied.


class Portfolio:
    def __init__(self, experiences: defaultdict[str, Experience]) -> None:
        self._experiences = experiences
        self._profits: dict[str, Profit] = {}

    def budget(self, limit: Budget) -> Budget:
        return self._profit("").budget(limit)

    def observe(self, report: StepReport) -> None:
        self._profit("").observe(report)

    def budgets(self, limits: Mapping[str, Budget]) -> dict[str, Budget]:
        return {name: self._profit(name).budget(limit) for name, limit in limits.items()}

    def revise(self, budgets: Mapping[str, Budget], offers: Mapping[str, int]) -> dict[str, Budget]:
        revised = dict(budgets)
        for offering, length in offers.items():
            offer = self._profits[offering]
            costs, tokens = offer.costs, offer.expected_tokens(length)
            if not costs or not length:
                continue
            for name in budgets.keys() - offers.keys():
                if not revised[name].depth:
                    continue
                to_beat, rows = self._profits[name].speed_up, 1 + sum(revised[name])
                added_cost = costs.verify(rows + length) - costs.verify(rows)
                if (1 + tokens) / costs.verify(1 + length) >= EASIER * to_beat:
                    revised[name] = PLAIN
                elif OWN_SHARE * tokens < to_beat * added_cost:
                    revised[offering] = PLAIN
        return revised

    def observe_each(self, reports: Mapping[str, StepReport]) -> None:
        for name, report in reports.items():
            self._profit(name).observe(report)

    def _profit(self, name: str) -> Profit:
        if name not in self._profits:
            self._profits[name] = Profit(self._experiences[name])
        return self._profits[name]
