"""The controller that always drafts as much as it may."""

from ..contracts.strategy import Budget, ControllerType, StepReport
from ..hookspecs import hookimpl


class FixedController:
    def budget(self, limit: Budget) -> Budget:
        return limit

    def observe(self, report: StepReport) -> None:
        pass


@hookimpl
def bee_controllers() -> list[ControllerType]:
    return [ControllerType("fixed", "always the whole budget", lambda settings: FixedController)]
