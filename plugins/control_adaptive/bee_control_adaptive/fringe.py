"""The `fringe` controller: depth follows acceptance at the deepest drafts. It reads no clock."""

from collections import deque

from bee_core.contracts.strategy import Budget, StepReport

from .tuning import Tuning

FRINGE = 3  # Positions that are judged.
MEMORY = 32  # Drafts that are remembered.
STRIDE = 2  # The most that the depth moves at once.


class Fringe:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._deepest = 0
        self._depth: int | None = None  # 0 while drafting is off.
        self._drafts: deque[tuple[int, int]] = deque(maxlen=MEMORY)  # Depth and accepted.
        self._steps = 0
        self._poor = 0

    def budget(self, limit: Budget) -> Budget:
        self._deepest = limit.depth
        self._steps += 1
        probe = self._tuning.probe_depth(limit.depth)
        if self._depth is None:
            self._depth = probe
        if self._depth:
            depth = limit.depth if self._tuning.explores(self._steps) else self._depth
        else:
            depth = probe if self._steps >= self._tuning.probe_interval else 0
        return self._tuning.within(depth, limit.branches, limit)

    def observe(self, report: StepReport) -> None:
        if not report.drafted:
            return
        self._drafts.append((report.drafted_depth, report.accepted))
        depth = self._depth or report.budget.depth
        # CopySpec may never have drafted as deep as it was allowed to.
        _, rate = self._acceptance(min(depth, max(drafted for drafted, _ in self._drafts)))
        if rate < self._tuning.fringe_min:
            self._poor += 1
            if self._poor >= self._tuning.off_dwell or not self._depth:
                self._steps = 0
                self._move(0)
            elif len(self._drafts) >= self._tuning.min_reach:
                self._move(max(min(depth, 2), depth - STRIDE))
            return
        self._poor = 0
        aim = max(depth - STRIDE, min(self._earned(rate), depth + STRIDE))
        while aim > depth and not self._reaches(aim):
            aim -= 1
        self._move(aim)

    def _move(self, depth: int) -> None:
        if not depth or depth < (self._depth or 0):
            self._drafts.clear()
        self._depth = depth

    def _acceptance(self, depth: int) -> tuple[int, float]:
        """How many drafts lay in the last positions down to `depth`, and the share accepted."""
        above = max(0, depth - FRINGE)
        drafted = sum(max(0, min(count, depth) - above) for count, _ in self._drafts)
        accepted = sum(max(0, min(count, depth) - above) for _, count in self._drafts)
        return drafted, accepted / max(drafted, 1)

    def _earned(self, rate: float) -> int:
        low, high = self._tuning.fringe_min, self._tuning.fringe_max
        return min(self._deepest, max(2, round(self._deepest * (rate - low) / (high - low))))

    def _reaches(self, depth: int) -> bool:
        samples, rate = self._acceptance(depth)
        return samples >= self._tuning.min_reach and self._earned(rate) >= depth
