"""DFlash: a small drafter reads the target's hidden states and guesses a block in one pass."""

from bee_core import hookimpl
from bee_core.contracts.backend import TAPS
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Option, integer
from bee_core.contracts.strategy import StrategyContext, StrategyPlan, StrategyType

from .train import COMMAND

BEE_CONTRACT = 1


def _plan(context: StrategyContext) -> StrategyPlan:
    from .strategy import plan

    return plan(context)


def _implied(context: StrategyContext) -> bool:
    if context.draft_file is None:  # A drafter that is no GGUF file is in z-lab's format.
        return context.settings["spec_draft_model"] is not None
    return context.draft_file.architecture.startswith("dflash")


@hookimpl
def bee_commands() -> list[Command]:
    return [COMMAND]


@hookimpl
def bee_options() -> list[Option]:
    summary = "latest tokens that a DFlash drafter sees"
    return [Option(("--spec-dflash-cross-ctx",), integer(1, 2**20), 512, summary, "speculation")]


@hookimpl
def bee_strategies() -> list[StrategyType]:
    summary = "a block drafter trained for the target, given with -md"
    return [StrategyType("dflash", summary, _plan, _implied, ("draft-dflash",), frozenset({TAPS}))]
