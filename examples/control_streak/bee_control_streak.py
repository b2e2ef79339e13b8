"""Streak: draft deeper while every draft is accepted, and back off when one is not."""

from collections.abc import Callable, Mapping
from typing import Any

import bee_core
from bee_core.contracts.options import Option, integer
from bee_core.contracts.strategy import Budget, Controller, ControllerType, StepReport

BEE_CONTRACT = 1


class Streak:
    """Serves one request."""

    def __init__(self, growth: int) -> None:
        self._growth = growth
        self._depth = growth

    def budget(self, limit: Budget) -> Budget:
        return Budget(min(self._depth, limit.depth))

    def observe(self, report: StepReport) -> None:
        if not report.drafted:  # No strategy had a guess, which says nothing about depth.
            return
        if report.accepted == report.drafted_depth:
            self._depth = report.drafted_depth + self._growth
        else:
            self._depth = report.accepted + 1


def open_streak(settings: Mapping[str, Any]) -> Callable[[], Controller]:
    return lambda: Streak(settings["streak_growth"])


@bee_core.hookimpl
def bee_options() -> list[Option]:
    summary = "tokens added to the draft after one is accepted whole"
    return [Option(("--streak-growth",), integer(1), 2, summary, group="speculation")]


@bee_core.hookimpl
def bee_controllers() -> list[ControllerType]:
    # Below every other's priority, so that installing it changes nobody's default.
    return [ControllerType("streak", "an example: deeper while right", open_streak, priority=-1)]
