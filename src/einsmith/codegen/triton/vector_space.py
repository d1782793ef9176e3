"""Triton's schedules for the vector unit: the shared ones, with its own options."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.vector_cost import VectorCost
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.devices.device import Device
from einsmith.plan.group import Group

_FOLDED_COPIES = 1.15
"""Copies of a tile that fold along a dim share no loads, and take their turns one by one."""


class TritonVectors(VectorSpace[TritonSchedule]):
    def __init__(self, group: Group, device: Device) -> None:
        super().__init__(group, device, VectorCost(group, device), TritonSchedule)

    def estimate(self, s: TritonSchedule) -> float:
        return super().estimate(s) * (_FOLDED_COPIES if s.repeat > 1 and s.depth else 1)

    def _choices(self) -> Iterator[TritonSchedule]:
        return (replace(s, overlap="pdl" in self.device.features) for s in super()._choices())

    def _options(self, s: TritonSchedule) -> list[TritonSchedule]:
        near = [replace(s, overlap=not s.overlap)]
        near += [replace(s, tma="" if s.tma else "all")] * bool(s.rows and s.cols)
        return near + [replace(s, stages=1 if s.stages > 1 else 3)] * self._is_looped(s)
