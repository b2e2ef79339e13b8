"""DFlash: a small drafter reads the target's hidden states and guesses a block in one pass."""

from bee_core import hookimpl
from bee_core.contracts.backend import TAPS
from bee_core.contracts.commands import Command
from bee_core.contracts.options import Option, Parser, integer, switch
from bee_core.contracts.strategy import StrategyContext, StrategyPlan, StrategyType

from .train import COMMAND

BEE_CONTRACT = 2


def _plan(context: StrategyContext) -> StrategyPlan:
    from .strategy import plan

    return plan(context)


def _implied(context: StrategyContext) -> bool:
    if context.settings["spec_dflash_default"]:
        return True
    if context.draft_file is None:  # A drafter that is no GGUF file is in z-lab's format.
        return context.settings["spec_draft_model"] is not None
    return context.draft_file.architecture.startswith("dflash")


@hookimpl
def bee_commands() -> list[Command]:
    return [COMMAND]


@hookimpl
def bee_options() -> list[Option]:
    def option(suffix: str, parse: Parser, default: object, summary: str) -> Option:
        return Option((f"--spec-dflash-{suffix}",), parse, default, summary, group="speculation")

    return [
        option("cross-ctx", integer(1, 2**20), 512, "latest tokens that a DFlash drafter sees"),
        option("default", switch, False, "the same as --spec-type dflash"),
        option("max-slots", integer(0), None, "has no effect: every sequence drafts"),
    ]


@hookimpl
def bee_strategies() -> list[StrategyType]:
    summary = "a block drafter trained for the target, given with -md"
    dflash = StrategyType(
        "dflash",
        summary,
        _plan,
        implied=_implied,
        aliases=("draft-dflash", "dflash2", "draft-dflash2"),
        features=frozenset({TAPS}),
    )
    return [dflash]
