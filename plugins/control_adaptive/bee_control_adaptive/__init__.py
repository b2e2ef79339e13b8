"""Controllers that change how much is drafted as a reply goes on."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from bee_core import hookimpl
from bee_core.contracts.options import Option
from bee_core.contracts.strategy import Controller, ControllerType

from .tuning import OPTIONS, Tuning

BEE_CONTRACT = 1


def _open_profit(settings: Mapping[str, Any]) -> Callable[[], Controller]:
    from .portfolio import Portfolio
    from .profit import Experience

    tuning = Tuning.read(settings)
    experiences = defaultdict[str, Experience](lambda: Experience(tuning))  # By strategy.
    return lambda: Portfolio(experiences)


def _open_fringe(settings: Mapping[str, Any]) -> Callable[[], Controller]:
    from .fringe import Fringe

    tuning = Tuning.read(settings)
    return lambda: Fringe(tuning)


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return OPTIONS


@hookimpl
def bee_controllers() -> list[ControllerType]:
    return [
        ControllerType(
            "profit", "drafts as much as saves time on this device", _open_profit, priority=20
        ),
        ControllerType(
            "fringe", "follows acceptance at the deepest drafts", _open_fringe, priority=10
        ),
    ]
