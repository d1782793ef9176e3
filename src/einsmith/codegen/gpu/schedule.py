"""The schedule options that GPU emitters share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeVar

from einsmith.devices.device import Device
from einsmith.lower.schedule import Schedule, size_problem

TMA_USES = ("", "loads", "all", "halves")
"""Nothing; loads; stores too; and stores as two half tiles."""


@dataclass(frozen=True)
class GpuSchedule(Schedule):
    needs_powers_of_two: ClassVar[bool] = True

    warps: int = 4
    """The warps that work on one tile."""

    def block_threads(self, device: Device) -> int:
        return self.warps * device.warp

    def option_problem(self) -> str:
        sizes = (self.m, self.n, self.k, self.warps)
        is_uneven = self.needs_powers_of_two and any(size & (size - 1) for size in sizes)
        return size_problem(self.warps) or (
            "a GPU's tile sizes and warps must be powers of two" if is_uneven else ""
        )

    def can_join(self, other: Schedule) -> bool:
        """A joined kernel has the warps of one of the two, so they must want about as many."""
        return super().can_join(other) and self.warps <= 4 * self.of(other).warps


@dataclass(frozen=True)
class PipelinedSchedule(GpuSchedule):
    stages: int = 1
    """The depth of a loop's software pipeline: how many iterations' loads are in flight."""
    overlap: bool = False
    """Whether a launch may begin while the one before it drains (programmatic dependent launch)."""

    def option_problem(self) -> str:
        return size_problem(self.stages) or super().option_problem()

    def can_join(self, other: Schedule) -> bool:
        return self.stages == 1 and super().can_join(other)

    def as_helper_of(self, main: Schedule) -> Self:
        return replace(self, overlap=isinstance(main, PipelinedSchedule) and main.overlap)


@dataclass(frozen=True)
class TmaSchedule(PipelinedSchedule):
    tma: str = ""
    """What goes through TMA where layouts allow: one of `TMA_USES`."""

    @property
    def stores_boxes(self) -> bool:
        return self.tma in ("all", "halves")

    @property
    def structure(self) -> Hashable:
        return super().structure, self.tma

    def option_problem(self) -> str:
        if self.tma not in TMA_USES:
            return f"tma must be one of {TMA_USES}"
        return super().option_problem()


GpuScheduleT = TypeVar("GpuScheduleT", bound=GpuSchedule)
TmaScheduleT = TypeVar("TmaScheduleT", bound=TmaSchedule)
