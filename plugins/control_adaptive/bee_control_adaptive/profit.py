"""The `profit` controller: the depth and tree size that give the most tokens for the time.

While drafting pays, each step takes the budget with the best expected speed-up. When it does not,
steps are plain, and probes ask whether the text has changed. An account bounds what they lose:
every step earns a small allowance, a draft adds or takes what it saved or lost, and a probe waits
until the account is out of debt. So a drafter that costs nothing is asked often, a slow one seldom,
and neither can cost much more than the allowance. The account opens in credit, and a request that
finds it in credit drafts from its first step: one miss says little about a drafter.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from bee_core.contracts.strategy import Budget, StepReport
from bee_core.logs import get_logger

from .acceptance import Acceptance
from .costs import Costs
from .tuning import Tuning

PLAIN = Budget(0)
MOST_SAVINGS = 12.0  # Plain steps that the account can hold against a bad patch.
MOST_CARRIED = 4.0  # Of those, what a new request may spend without having earned it.
MOST_RECORD = 100.0  # Plain steps saved that speak for a drafter in later requests.
LOAN = 0.1  # The share of that record with which a request opens, whatever the last one lost.
MOST_CAUTION = 4.0
DEEP_PROBE = 1.2  # The most that a probe may risk, in shallow ones.
OPENING_RISK = 1.2  # Plain steps that a proven drafter may stake on a request's first draft.
MOST_WAIT = 2048  # Steps: one stall must not stop probing for good.
REVIEW_INTERVAL = 4  # Routine steps to a decision, which costs a small model 2% of a step.
STALENESS = 0.99  # What a plain step leaves of the weight of earlier drafts.
CONTEXT_RANGE = 4096  # Costs are learnt apart for each doubling of the context from here.

log = get_logger("profit")


class Experience:
    """What the requests of one engine share: costs, the account, and how drafts last fared."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.balance = MOST_CARRIED  # In plain steps.
        self.record = 0.0  # What drafts have saved on the whole, in the same unit.
        self.latest_costs: Costs | None = None
        self.acceptance = Acceptance(tuning.profit_ewma_alpha)
        self.promising = 0  # The depth that looked best at the last draft.
        self._costs: defaultdict[tuple[int, int], Costs] = defaultdict(
            lambda: Costs(tuning.profit_min_samples)
        )

    def costs(self, report: StepReport) -> Costs:
        context = (report.context // CONTEXT_RANGE).bit_length()
        self.latest_costs = self._costs[report.sequences, context]
        return self.latest_costs

    def book(self, saved: float) -> None:
        allowance = self.tuning.profit_allowance
        self.balance = max(-MOST_WAIT * allowance, min(self.balance + saved, MOST_SAVINGS))

    def book_draft(self, saved: float) -> None:
        self.book(saved)
        self.record = max(0, min(self.record + saved, MOST_RECORD))

    @property
    def proven(self) -> bool:
        return LOAN * self.record > 1

    def open_request(self) -> None:
        """One text that drafts badly must not silence a drafter that has paid on many."""
        if self.proven:
            self.balance = max(self.balance, LOAN * self.record)
        self.balance = min(self.balance, MOST_CARRIED)


class Choice(NamedTuple):
    speed_up: float
    budget: Budget


class Profit:
    """One strategy in one request. Make it on the thread that steps the engine."""

    def __init__(self, experience: Experience) -> None:
        self._experience = experience
        self._tuning = experience.tuning
        self._acceptance = experience.acceptance.heir()
        self.costs = experience.latest_costs  # Until this request's first step says which apply.
        self.speed_up = 1.0  # Expected of the present budget.
        experience.open_request()
        self._opening = experience.balance > 1  # Whether to draft before anything speaks for it.
        self._limit = PLAIN
        self._budget = PLAIN  # Plain while drafting is off.
        self._probe = 0  # The depth of a probe that is due at once, debt or none.
        self._wait = 0  # Steps before the next probe.
        self._poor = 0  # Verdicts in a row that drafting does not pay.
        self._used_up = 0  # Drafts in a row that were accepted to the budget's end.
        self._steps = 0
        self._plain_run = 0
        self._drafting_run = 0

    def budget(self, limit: Budget) -> Budget:
        self._limit = limit
        wanted = self._wanted()
        return self._tuning.within(*wanted, limit) if wanted.depth else PLAIN

    def expected_tokens(self, length: int) -> float:
        return self._acceptance.of_length(length)

    def _wanted(self) -> Budget:
        tuning, limit = self._tuning, self._limit
        if self._needs_baseline():
            return PLAIN
        if self._opening:
            # A short reply would be well under way before a shallow start had grown.
            risk = OPENING_RISK if self._experience.proven else 0
            depth, self._opening = self._probe_depth(risk), False
            self._budget = Budget(depth, min(depth, limit.branches))
            return self._budget
        if self._budget.depth:
            depth, branches = self._budget
            if not tuning.explores(self._steps) or self._experience.balance <= 0:
                return self._budget
            trials = [Budget(depth + 1, branches), Budget(depth + 1 + depth // 2, branches)]
            trials += [Budget(depth, 2 * branches + 2)] * (branches < limit.branches)
            return trials[self._steps // tuning.explore_interval % len(trials)]
        if self._probe or (self._wait <= 0 and self._experience.balance >= 0):
            depth = self._probe or self._probe_depth()
            return Budget(depth, depth)
        return PLAIN

    def _probe_depth(self, risk: float = 0) -> int:
        """As deep as last looked best, unless a miss there costs much more than a shallow one."""
        costs, shallow = self.costs, self._tuning.probe_depth(self._limit.depth)
        assert costs is not None
        depth = self._experience.promising or shallow
        risk = max(risk, DEEP_PROBE * costs.of_a_miss(shallow))
        while depth > shallow and costs.of_a_miss(depth) > risk:
            depth -= 1
        return depth

    def _needs_baseline(self) -> bool:
        warm_up = self._tuning.profit_warmup or self._tuning.profit_min_samples
        if self.costs is None or self.costs.plain_steps < warm_up:
            return True
        return 0 < self._tuning.profit_baseline_interval <= self._drafting_run

    def observe(self, report: StepReport) -> None:
        costs = self.costs = self._experience.costs(report)
        drafting = costs.learn(report, resumed=self._plain_run > 0)
        self._experience.book(self._tuning.profit_allowance / report.sequences)
        if not report.budget.depth:
            self._wait -= 1
            self._plain_run, self._drafting_run, self._used_up = self._plain_run + 1, 0, 0
            return
        if self._plain_run:  # Stale evidence must not outvote a probe.
            self._acceptance.fade(STALENESS**self._plain_run)
        self._acceptance.learn(report)
        self._plain_run, self._drafting_run = 0, self._drafting_run + 1
        self._used_up = self._used_up + 1 if report.accepted >= report.budget.depth else 0
        saved = 1 + report.accepted - drafting - costs.verify(1 + report.drafted)
        self._experience.book_draft(saved / report.sequences)
        if report.drafted or drafting > self._tuning.profit_allowance:
            self._steps += 1
            if self._steps % REVIEW_INTERVAL == 0 or not self._is_routine(report):
                self._decide(report, costs, saved)

    def _is_routine(self, report: StepReport) -> bool:
        """The usual budget, seldom used up, with savings in hand: no call for a change."""
        usual = report.budget == self._budget and self._used_up < 2
        return usual and not self._poor and self._experience.balance >= MOST_CARRIED

    def _decide(self, report: StepReport, costs: Costs, saved: float) -> None:
        tuning = self._tuning
        depths = self._acceptance.by_depth(self._limit.depth)
        best = self._choose(report.budget, depths, costs)
        self._experience.acceptance = self._acceptance
        self._experience.promising = max(2, best.budget.depth)
        self._probe, self.speed_up = 0, max(best.speed_up, 1)
        # Estimates that have led into debt must promise more to be believed.
        caution = min(1 + max(-self._experience.balance, 0), MOST_CAUTION)
        if best.speed_up >= 1 + caution * tuning.profit_min * depths[0][0]:
            if not self._budget.depth:
                log.debug("drafting", depth=best.budget.depth, speed_up=round(best.speed_up, 2))
            self._budget, self._poor = best.budget, 0
            return
        self._poor += 1
        if self._budget.depth and self._poor < tuning.off_dwell and self._experience.balance > 0:
            self._budget = best.budget
            return
        if self._budget.depth:
            log.debug("drafting stopped: it does not pay", speed_up=round(best.speed_up, 2))
        self._budget = PLAIN
        if report.accepted == report.budget.depth < self._limit.depth:
            self._probe = 2 * report.accepted  # A costly drafter may pay only at a greater depth.
        elif saved < 0:
            self._wait = tuning.probe_interval

    def _choose(self, last: Budget, depths: list[tuple[float, float]], costs: Costs) -> Choice:
        """The best depth for the present branches, then the best branches for that depth."""
        current = self._budget if self._budget.depth else last
        # Untimed sizes are guesses, so growth is by doubling at most.
        depths = depths[: 2 * max(current.depth, last.depth)]
        branches = min(current.branches, self._limit.branches)
        choices = self._speed_ups(depths, branches, costs)
        staying = choices[min(current.depth, len(choices)) - 1]
        best = max([staying, *choices[max(self._tuning.shortest - 1, 0) :]])
        others = {branches // 2, min(2 * branches + 1, self._limit.branches)} - {branches}
        for other in others:
            best = max(best, self._speed_ups(depths[: best.budget.depth], other, costs)[-1])
        rising = sum(best.budget) > sum(staying.budget)
        margin = self._tuning.profit_raise_margin if rising else self._tuning.profit_lower_margin
        # A strategy that seldom drafts can gain little in all, so the margin shrinks with it.
        return best if best.speed_up - staying.speed_up > margin * depths[0][0] else staying

    def _speed_ups(
        self, depths: list[tuple[float, float]], branches: int, costs: Costs
    ) -> list[Choice]:
        """Expected tokens over expected time, at each depth."""
        nodes, off_path = self._acceptance.by_branches(branches)
        tokens, verifying, narrower = 1 + depths[0][0] * off_path, 1.0, 1.0
        verify = costs.verify_hoped if self._experience.balance > 0 else costs.verify
        choices = []
        for depth, (reached, gain) in enumerate(depths, 1):
            wider = verify(1 + depth + nodes)
            tokens, verifying = tokens + gain, verifying + reached * (wider - narrower)
            narrower = wider
            speed_up = tokens / (verifying + costs.draft(depth))
            choices.append(Choice(speed_up, Budget(depth, branches)))
        return choices
