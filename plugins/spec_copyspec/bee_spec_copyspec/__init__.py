"""CopySpec: when a reply repeats earlier text, draft what followed it there."""

from bee_core import hookimpl
from bee_core.contracts.backend import Runner
from bee_core.contracts.strategy import (
    Budget,
    Strategy,
    StrategyContext,
    StrategyPlan,
    StrategyType,
)

BEE_CONTRACT = 2


def _open(runner: Runner | None) -> Strategy:
    from .strategy import CopySpec

    return CopySpec()


def _plan(context: StrategyContext) -> StrategyPlan:
    return StrategyPlan(open=_open, max_budget=Budget(context.settings["spec_draft_n_max"]))


@hookimpl
def bee_strategies() -> list[StrategyType]:
    summary = "copies from the prompt and the reply; needs no model"
    return [StrategyType("copyspec", summary, _plan, automatic=lambda target: True)]
