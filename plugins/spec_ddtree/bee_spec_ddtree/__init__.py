"""DDTree: another strategy's likeliest alternatives, verified beside its draft as one tree."""

from bee_core import ConfigError, hookimpl
from bee_core.contracts.backend import TREES, Runner
from bee_core.contracts.options import Option, Settings, integer
from bee_core.contracts.strategy import (
    Budget,
    Strategy,
    StrategyContext,
    StrategyPlan,
    StrategyType,
)

BEE_CONTRACT = 1
DEFAULT_BRANCHES = 16
MOST_NODES = 1024


def _stated_branches(settings: Settings) -> int | None:
    if settings["spec_branch_budget"] is not None:
        return int(settings["spec_branch_budget"])
    if settings["tree_budget"] is not None:
        return max(0, int(settings["tree_budget"] - settings["spec_draft_n_max"]))
    return None


def _plan(context: StrategyContext) -> StrategyPlan:
    stated = _stated_branches(context.settings)
    branches = DEFAULT_BRANCHES if stated is None else stated
    top_k = context.settings["spec_draft_top_k"]
    if branches and top_k == 1:
        raise ConfigError(
            f"--spec-draft-top-k 1 leaves nothing to fill {branches} branch nodes with. "
            "Leave it out, or use --spec-branch-budget 0."
        )

    def open_(runner: Runner | None) -> Strategy:
        from .tree import DDTree

        return DDTree(top_k or None)

    budget = Budget(context.settings["spec_draft_n_max"], branches)
    return StrategyPlan(open_, budget, features=frozenset({TREES}), needs_distributions=True)


@hookimpl
def bee_options() -> list[Option]:
    def option(flags: tuple[str, ...], default: int | None, summary: str) -> Option:
        return Option(flags, integer(0, MOST_NODES), default, summary, group="speculation")

    return [
        option(("--spec-branch-budget",), None, "tree nodes beside the main path"),
        option(("--tree-budget",), None, "tree nodes in all, --spec-draft-n-max included"),
        option(("--spec-draft-top-k", "--draft-topk"), 0, "candidates at each depth (0: all)"),
    ]


@hookimpl
def bee_strategies() -> list[StrategyType]:
    ddtree = StrategyType(
        "ddtree",
        "adds a drafter's next-best tokens as branches",
        _plan,
        implied=lambda context: bool(_stated_branches(context.settings)),
        features=frozenset({TREES}),
    )
    return [ddtree]
