"""What steps cost on this device, in plain steps.

Seconds drift with the context, the clock speed and other programs, so only the ratio between
steps that are close in time is kept. Medians shrug off a stall. A step for which a GPU backend
prepared a new shape takes many times longer than it will again, and is not timed at all.
"""

from bisect import bisect
from collections import deque
from statistics import median_low

from bee_core.contracts.strategy import StepReport

NEIGHBOURS = 4  # Earlier steps that a timing is compared with.
HOPE = 0.7  # The share of its estimated extra cost that an untried size is charged.
STALL = 2.0  # A draft that takes this many times its usual cost was held up by something else.
DOUBTFUL = 4.0  # Plain steps. A draft is believed to cost more than that only if the next does too.
ROW_COST = 0.08  # Assumed of each further row until one has been timed.


class Curve:
    """A cost that never falls as a size grows: medians, joined by straight lines."""

    def __init__(self, trusted: int, slope: float) -> None:
        self._trusted = trusted
        self._slope = slope  # Beyond the only size that is known.
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._points: tuple[list[int], list[float]] | None = None

    def __bool__(self) -> bool:
        return bool(self._samples)

    def trusts(self, size: int) -> bool:
        return len(self._samples.get(size, ())) >= self._trusted

    def add(self, size: int, cost: float) -> None:
        samples = self._samples.setdefault(size, deque(maxlen=2 * self._trusted + 3))
        samples.append(cost)
        if (median := median_low(samples)) != self._medians.get(size):
            self._medians[size], self._points = median, None

    def at(self, size: int) -> float:
        sizes, costs = self._points or self._fit()
        after = bisect(sizes, size)
        if after == 0:
            return costs[0] * size / sizes[0] if costs else 0.0
        if after < len(sizes):
            slope = (costs[after] - costs[after - 1]) / (sizes[after] - sizes[after - 1])
        elif len(sizes) > 1:
            slope = (costs[-1] - costs[0]) / (sizes[-1] - sizes[0])
        else:
            slope = self._slope * costs[0]
        return costs[after - 1] + slope * (size - sizes[after - 1])

    def seen(self, size: int) -> float:
        """As it was timed, even if larger sizes say that it was stalled."""
        return self._medians.get(size) or self.at(size)

    def hoped(self, size: int) -> float:
        """Low for a size that is not yet trusted, so that it gets tried: kernels work in tiles."""
        cost = self.at(size)
        return cost if self.trusts(size) else min(cost, HOPE * cost + (1 - HOPE) * self.at(1))

    def _fit(self) -> tuple[list[int], list[float]]:
        sizes = sorted(self._medians)
        costs = [self._medians[size] for size in sizes]
        # Noise only ever adds time, so the cheaper of two sizes that disagree is right.
        for index in reversed(range(len(costs) - 1)):
            costs[index] = min(costs[index], costs[index + 1])
        self._points = sizes, costs
        return self._points


class Costs:
    """For one number of sequences and one range of context lengths."""

    def __init__(self, trusted: int) -> None:
        self.plain_steps = 0
        self._verify = Curve(trusted, ROW_COST)  # By rows for each sequence.
        self._verify.add(1, 1.0)
        self._draft = Curve(trusted, 0.0)  # By depth.
        self._recent: deque[tuple[int, float]] = deque(maxlen=NEIGHBOURS)
        self._last: StepReport | None = None
        self._cold = True
        self._slow_steps = 0  # In a row, whose drafts were doubtful.

    def verify(self, rows: int) -> float:
        return min(self._verify.at(rows), rows)

    def draft(self, depth: int) -> float:
        return self._draft.at(depth)

    def of_a_miss(self, depth: int) -> float:
        """What a chain that is wholly rejected loses."""
        return self.draft(depth) + self.verify(1 + depth) - 1

    def verify_hoped(self, rows: int) -> float:
        return min(self._verify.hoped(rows), rows)

    def learn(self, report: StepReport, resumed: bool) -> float:
        """Take in a step's times, and return what its drafting cost.

        A drafter that `resumed` had catching up to do, which says little about its next step.
        """
        depth = report.budget.depth
        if report.prepared:
            return self.draft(depth)
        rows = round(report.batch_rows / report.sequences)
        seconds = max(report.verify_seconds, 1e-9)
        if new := not self._same_step(report):
            self._time(rows, seconds)
        self._last = report
        if not depth:
            return 0.0
        plain = median_low([taken / self._verify.seen(width) for width, taken in self._recent])
        cost = (report.draft_seconds + report.observe_seconds) / plain
        usual = self.draft(depth)
        if self._cold:  # A drafter's first pass faults in its weights and its buffers.
            self._cold = False
            return 0.0
        slow = cost > max(STALL * usual, DOUBTFUL)
        self._slow_steps = max(1, self._slow_steps + new) if slow else 0
        if self._slow_steps == 1:
            return usual or DOUBTFUL
        if resumed and self._draft and cost >= usual:
            return cost
        stalled = self._draft.trusts(depth) and cost > STALL * usual
        self._draft.add(depth, cost)
        return usual if stalled else cost

    def _same_step(self, report: StepReport) -> bool:
        """Each sequence of a batch reports the same times."""
        last = self._last
        return bool(last and report.sequences > 1 and last.verify_seconds == report.verify_seconds)

    def _time(self, rows: int, seconds: float) -> None:
        recent = self._recent
        if rows == 1:
            self.plain_steps += 1
            width, taken = recent[-1] if recent else (1, seconds)
            if width > 1:  # A plain step is the unit, so it corrects the wider step before it.
                self._verify.add(width, max(1.0, taken / seconds))
        elif units := [taken / self._verify.seen(n) for n, taken in recent if n != rows]:
            self._verify.add(rows, max(1.0, seconds / median_low(units)))
        recent.append((rows, seconds))
