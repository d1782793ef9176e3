"""An emitter's schedule space, with its cost model."""

from __future__ import annotations

from typing import Protocol, TypeVar

from einsmith.lower.schedule import Schedule

ScheduleT = TypeVar("ScheduleT", bound=Schedule)


class Space(Protocol[ScheduleT]):
    """The schedules of one group on one device. Each that it offers must be valid."""

    def candidates(self) -> list[ScheduleT]:
        """At least one, which neither stages nor splits. Cheap: it is on a first call's path."""

    def estimate(self, schedule: ScheduleT) -> float:
        """Seconds, with the pre-passes and the merge of a split."""

    def neighbours(self, schedule: ScheduleT) -> list[ScheduleT]:
        """Small changes, for a local search. Those that do not validate are dropped."""
