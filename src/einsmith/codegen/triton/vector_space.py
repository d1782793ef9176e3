"""Triton's schedules for the vector unit: the shared ones, with its own options."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

from einsmith.codegen.gpu.vector_cost import VectorCost
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.devices.device import Device
from einsmith.plan.group import Group

_LONG_SECONDS = 40e-6
_FOLDED_COPIES = 1.15
"""Copies of a tile that fold along a dim share no loads, and take their turns one by one."""
_CROWDED = 1.1
"""A block of many warps idles at the barriers of each turn, with few others to fill in."""
_STAGES, _UNPIPELINED = 3, 1.2


class TritonVectors(VectorSpace[TritonSchedule]):
    def __init__(self, group: Group, device: Device) -> None:
        super().__init__(group, device, VectorCost(group, device), TritonSchedule)

    def estimate(self, s: TritonSchedule) -> float:
        seconds = super().estimate(s) * (_FOLDED_COPIES if s.repeat > 1 and s.depth else 1)
        if self.group.partials:
            seconds *= (_CROWDED if s.warps > 8 else 1) * (_UNPIPELINED if s.stages == 1 else 1)
        return seconds

    def candidates(self) -> list[TritonSchedule]:
        return [replace(s, overlap=self._may_start_early(s)) for s in super().candidates()]

    def _turns(self, s: TritonSchedule) -> Iterator[TritonSchedule]:
        return (replace(each, stages=self._stages(each)) for each in super()._turns(s))

    def _stages(self, s: TritonSchedule) -> int:
        """Left to itself, the assembler waits for each few loads of a turn before the next."""
        streams = self._layout(s).streams[len(self.group.writes) :]
        sides = (s.m * s.repeat, s.n, s.k)
        size = sum(each.itemsize * math.prod(compress(sides, each.moves)) for each in streams)
        fits = size * (_STAGES - 1) <= self.device.local_bytes // 2 and self.device.target == "cuda"
        return _STAGES if s.turns >= _STAGES and fits else 1

    def _may_start_early(self, s: TritonSchedule) -> bool:
        """An early launch puts all of a small grid on the first multiprocessors to come free."""
        is_small = self._layout(s).blocks(s) < 2 * self.device.units
        return "pdl" in self.device.features and not (is_small and self.estimate(s) > _LONG_SECONDS)

    def _options(self, s: TritonSchedule) -> list[TritonSchedule]:
        near = [replace(s, overlap=not s.overlap)]
        near += [replace(s, tma="" if s.tma else "all")] * bool(s.rows and s.cols)
        is_looped = self._is_looped(s) or s.turns > 1
        return near + [replace(s, stages=1 if s.stages > 1 else _STAGES)] * is_looped
