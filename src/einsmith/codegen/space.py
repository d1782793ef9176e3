"""What a target says about schedules."""

from __future__ import annotations

from typing import Protocol

from einsmith.lower.schedule import Schedule


class Space(Protocol):
    """The schedules of one group on one device. Each that it offers must be valid."""

    def candidates(self) -> list[Schedule]:
        """At least one, which neither stages nor splits. Cheap: it is on a first call's path."""

    def estimate(self, schedule: Schedule) -> float:
        """Seconds, with the pre-passes and the merge of a split."""

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """Small changes, for a local search. Those that do not validate are dropped."""
