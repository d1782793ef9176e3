"""The skinny emitter's schedule options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from einsmith.codegen.gpu.schedule import PipelinedSchedule
from einsmith.lower.schedule import size_problem

MOST_CLUSTER = 8


@dataclass(frozen=True)
class SkinnySchedule(PipelinedSchedule):
    """A thread has the loads of `stages` steps in flight."""

    needs_powers_of_two: ClassVar[bool] = False
    is_skinny: ClassVar[bool] = True

    row_warps: int = 1
    """How many of the `warps` share out a tile's rows. The rest share out its depth."""
    cluster: int = 1
    """The blocks that share out a tile's steps, and add their sums through shared memory."""

    @property
    def depth_warps(self) -> int:
        return self.warps // self.row_warps

    @property
    def run(self) -> int:
        """The terms that a thread takes of each row in a step."""
        return self.k // (4 * self.depth_warps)

    @property
    def slabs(self) -> int:
        """A warp's rows, in sixteens."""
        return self.m // (16 * self.row_warps)

    def option_problem(self) -> str:
        if problem := size_problem(self.row_warps, self.cluster) or super().option_problem():
            return problem
        if self.warps & (self.warps - 1) or self.warps % self.row_warps:
            return "its warps must be a power of two, and a multiple of `row_warps`"
        if self.m % (16 * self.row_warps) or self.n % 8 or self.k % (16 * self.depth_warps):
            return "each warp's part of a tile must be a multiple of 16 x 8 x 16"
        return f"a cluster has at most {MOST_CLUSTER} blocks" * (self.cluster > MOST_CLUSTER)
