"""The decode emitter's schedule options."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.gpu.schedule import PipelinedSchedule

LARGEST_CLUSTER = 8
"""A larger one is not portable, and the largest groups of multiprocessors would limit it."""


@dataclass(frozen=True)
class DecodeSchedule(PipelinedSchedule):
    """A tile is one warp's, and the `warps` take its steps in turn."""

    cluster: int = 1
    """Blocks that share a tile's steps, and merge their states in each other's shared memory."""
    early: bool = False
    """Whether each warp prefetches its first step while the launch before it is still running."""

    @property
    def sharers(self) -> int:
        return self.warps * self.cluster

    def option_problem(self) -> str:
        if not 1 <= self.cluster <= LARGEST_CLUSTER:
            return f"cluster must be from 1 to {LARGEST_CLUSTER}"
        return super().option_problem()
