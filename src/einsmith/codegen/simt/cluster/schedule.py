"""The cluster emitter's schedule options."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.lower.schedule import Schedule

SIZES = (2, 4, 8)
"""CUDA calls clusters of up to eight blocks portable: they need no attribute of the launch."""
WARP = 32
RUN = 8
"""The 16-bit elements in a thread's widest load."""


@dataclass(frozen=True)
class ClusterSchedule(SimtSchedule):
    """A tile is `k` elements of one row, which all the cluster's threads share evenly."""

    cluster: int = 1
    """The blocks that share a row."""

    @property
    def all_threads(self) -> int:
        """Those of the whole cluster."""
        return self.cluster * self.warps * WARP

    @property
    def share(self) -> int:
        """A thread's elements."""
        return self.k // self.all_threads

    def option_problem(self) -> str:
        if problem := super().option_problem():
            return problem
        if self.cluster not in SIZES:
            return f"a cluster has one of {SIZES} blocks"
        is_one_row = self.m == self.n == self.repeat == self.turns == self.split == 1
        if self.skeleton != "reduce" or not is_one_row or self.resident:
            return "a cluster reduces one whole row"
        if self.k % self.all_threads or (self.share % RUN and self.share not in (1, 2, 4)):
            return f"each thread of a cluster takes 1, 2, 4 or a multiple of {RUN} elements"
        return ""

    def can_join(self, other: Schedule) -> bool:
        return False
