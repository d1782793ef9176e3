"""A launch plan as a function of arrays, with all the checks of an op's call."""

from __future__ import annotations

from einsmith.api.exported import Exported
from einsmith.api.library import HOST, Location
from einsmith.backends.driver import Driver
from einsmith.backends.registry import driver_for, split_target
from einsmith.errors import TargetError
from einsmith.export.package import Package
from einsmith.runtime.launch_plan import LaunchPlan


class PlanCallable(Exported):
    """It takes the plan's inputs and then its parameters, and gives a tuple of its outputs.

    The inputs are laid out as the plan says. NumPy arrays are copied to a GPU and back.
    """

    def __init__(self, plan: LaunchPlan, target: str, index: int = 0) -> None:
        self._own_driver, self._place = (
            driver_for(target, index),
            Location(split_target(target)[0], index),
        )
        built_for = plan.artifacts[0].target if plan.artifacts else target
        if built_for.partition(":")[0] != self._place.kind:
            raise TargetError(f"the plan's kernels are for {built_for}, not for {target}")
        super().__init__(Package.of(plan, built_for))

    def _driver(self, place: Location) -> Driver:
        if place not in (HOST, self._place):
            raise TargetError(f"the arguments are on {place}, but the plan runs on {self._place}")
        return self._own_driver
