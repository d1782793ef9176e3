"""The SIMT emitter's schedule options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from einsmith.codegen.gpu.schedule import PipelinedSchedule
from einsmith.lower.schedule import Schedule, size_problem


@dataclass(frozen=True)
class SimtSchedule(PipelinedSchedule):
    """A block has `warps` times the device's `warp` threads. It has no pipeline, and only CUDA C
    overlaps its launches."""

    needs_powers_of_two: ClassVar[bool] = False
    takes_distance_dots: ClassVar[bool] = True
    has_local_memory: ClassVar[bool] = True

    occupancy: int = 1
    """The blocks that must fit on a multiprocessor, which limits a thread's registers."""
    run: int = 0
    """A thread's neighbouring elements along the dim that is contiguous in memory. With 0 the
    accesses decide. In CUDA C a run is cut from aligned vectors, wherever it starts."""
    lanes: int = 0
    """The most threads along that dim, if not all."""
    backwards: bool = False
    """Whether blocks take the tiles from the last, which the kernel before left in the cache."""

    def option_problem(self) -> str:
        tile = (self.m, self.n, self.k) if self.skeleton in ("contract", "chain") else ()
        if any(size & (size - 1) for size in (self.warps, self.run, self.lanes, *tile)):
            return "its warps, run and lanes, and a product's tile sizes, must be powers of two"
        return size_problem(self.occupancy) or super().option_problem()

    def can_join(self, other: Schedule) -> bool:
        """A joined kernel has the layout of only one of the two."""
        return not self.run and super().can_join(other)
