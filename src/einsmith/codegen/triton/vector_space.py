"""Triton's schedules for the vector unit: the shared ones, with its own options."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.gpu.vector_cost import VectorCost
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.devices.device import Device
from einsmith.plan.group import Group

_LONG_SECONDS = 40e-6
_FOLDED_COPIES = 1.15
"""Copies of a tile that fold along a dim share no loads, and take their turns one by one."""


class TritonVectors(VectorSpace[TritonSchedule]):
    def __init__(self, group: Group, device: Device) -> None:
        super().__init__(group, device, VectorCost(group, device), TritonSchedule)

    def estimate(self, s: TritonSchedule) -> float:
        return super().estimate(s) * (_FOLDED_COPIES if s.repeat > 1 and s.depth else 1)

    def candidates(self) -> list[TritonSchedule]:
        return [replace(s, overlap=self._may_start_early(s)) for s in super().candidates()]

    def _may_start_early(self, s: TritonSchedule) -> bool:
        """An early launch puts all of a small grid on the first multiprocessors to come free."""
        is_small = self._layout(s).blocks(s) < 2 * self.device.units
        return "pdl" in self.device.features and not (is_small and self.estimate(s) > _LONG_SECONDS)

    def _options(self, s: TritonSchedule) -> list[TritonSchedule]:
        near = [replace(s, overlap=not s.overlap)]
        near += [replace(s, tma="" if s.tma else "all")] * bool(s.rows and s.cols)
        return near + [replace(s, stages=1 if s.stages > 1 else 3)] * self._is_looped(s)
