"""The reasoning-loop guard: it closes a circling thought, and stops a looping answer."""

from functools import partial

from bee_core import ConfigError, hookimpl
from bee_core.contracts.options import Option, Settings, choice, integer
from bee_core.contracts.steering import Guard, GuardContext, GuardType

from .rules import Rules

BEE_CONTRACT = 2

_option = partial(Option, group="loop guard", per_request=True)
_tokens = integer(1, 65536)

# fmt: off
OPTIONS = (
    _option(("--reasoning-loop-guard",), choice("off", "force-close", "stop"), "force-close",
            "what to do about circling thought: off, force-close or stop"),
    _option(("--reasoning-loop-min-tokens",), integer(1), 1024,
            "tokens of thought before the first check"),
    _option(("--reasoning-loop-window",), _tokens, 2048, "recent tokens that a check looks at"),
    _option(("--reasoning-loop-max-period",), integer(1, 4096), 512,
            "longest exact cycle to look for"),
    _option(("--reasoning-loop-min-coverage",), _tokens, 768, "repeated tokens that make a loop"),
    _option(("--reasoning-loop-check-interval",), integer(1), 32, "tokens between checks"),
    _option(("--reasoning-loop-interventions",), integer(0), 1,
            "thoughts to close in one reply, before it is stopped instead"),
)
# fmt: on


def _check(settings: Settings) -> None:
    if settings["reasoning_loop_guard"] != "off" and (fault := Rules.read(settings).fault()):
        raise ConfigError(fault.replace("reasoning_", "--reasoning-").replace("_", "-"))


def _start(context: GuardContext) -> Guard | None:
    if context.settings["reasoning_loop_guard"] == "off":
        return None
    from .guard import LoopGuard

    return LoopGuard(context)


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return OPTIONS


@hookimpl
def bee_guards() -> list[GuardType]:
    summary = "closes circling thought, and stops a looping answer"
    return [GuardType("loop_guard", summary, _start, check=_check)]
