"""The schedules of a sort, for any general emitter. Only the rows in a tile are a choice."""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, tiles
from einsmith.codegen.gpu.schedule import GpuSchedule, PipelinedSchedule
from einsmith.codegen.simt.limits import most_warps
from einsmith.devices.device import Device
from einsmith.ir.expr import ceil_pow2
from einsmith.lower.schedule import Schedule
from einsmith.ops.ranking import network_passes
from einsmith.plan.cost import traffic
from einsmith.plan.group import Group, points

_SHARES = (16, 8, 4)
"""The terms that a GPU's thread may hold."""
_LEAST_WARPS = 2
_UNIT_SECONDS, _CORE_SECONDS = 26e-12, 0.06e-9
"""For one 64-bit term in one pass, on a multiprocessor of an H200 and on a core with AVX-512."""
_BETWEEN_THREADS, _BUSY_WARPS = 1.4, 8
_TRITON = 3
"""Triton's sort takes so many times as long, and seconds to build."""
_THREADED_SECONDS = 2e-5


class SortSpace:
    def __init__(
        self, group: Group, device: Device, schedule_type: type[Schedule], language: str
    ) -> None:
        self._group, self._device, self._is_triton = group, device, language == "triton"
        self._rows, self._length = points(group.axes), points(group.reduced)
        self._base = schedule_type("sort", tuple(range(len(group.axes))), depth=(0,))

    def candidates(self) -> list[Schedule]:
        base, device = self._base, self._device
        if not isinstance(base, GpuSchedule):
            lanes = max(device.vector_bytes // self._group.folds[0].dtype.itemsize, 1)
            own = replace(base, m=min(lanes, ceil_pow2(self._rows)), k=self._length, flip=True)
            is_small = isinstance(own, CpuSchedule) and self.estimate(own) < _THREADED_SECONDS
            is_fixed = all(isinstance(axis.extent, int) for axis in self._group.axes)
            return [replace(CpuSchedule.of(own), threaded=False) if is_small and is_fixed else own]
        if isinstance(base, PipelinedSchedule):
            base = replace(base, overlap="pdl" in device.features)
        k, found = ceil_pow2(self._length), list[Schedule]()
        for share in _SHARES:
            across = max(k // share, 1)
            m = min(max(_LEAST_WARPS * device.warp // across, 1), ceil_pow2(self._rows))
            warps = min(max(m * across // device.warp, 1), most_warps(device))
            found.append(replace(base, m=m, k=k, warps=warps))
        return found

    def estimate(self, schedule: Schedule) -> float:
        device, m, k = self._device, schedule.m, schedule.k
        turns = tiles(tiles(self._rows, m), device.units)
        passes, words = network_passes(k), self._group.folds[0].dtype.bits / 64
        moving = traffic(self._group) / device.bandwidth
        if not isinstance(schedule, GpuSchedule):
            return turns * max(m * words, device.vector_bytes / 8) * k * passes * _CORE_SECONDS
        across = min(max(schedule.warps * device.warp // m, 1), k)
        work = passes + (_BETWEEN_THREADS - 1) * network_passes(across)
        idle = max(_BUSY_WARPS / (turns * schedule.warps), 1)
        busy = turns * m * k * work * words * _UNIT_SECONDS * idle
        return (math.hypot(busy, moving) + LAUNCH + LATENCY) * (_TRITON if self._is_triton else 1)

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        return [each for each in self.candidates() if each.m != schedule.m]
