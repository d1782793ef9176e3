"""The sizes of cluster that hold a long row, and what each is expected to cost."""

from __future__ import annotations

import itertools
from dataclasses import replace

from einsmith.codegen.access import positions
from einsmith.codegen.gpu.machine import LAUNCH, clock, resident_blocks, scaled, tiles
from einsmith.codegen.simt.cluster.schedule import RUN, SIZES, WARP, ClusterSchedule
from einsmith.codegen.simt.stream.strands import strands
from einsmith.devices.device import Device
from einsmith.plan.cost import operations, point_operations, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.resident_rows import row_words

_WARPS = (4, 8, 16, 32)
_SPARE_REGISTERS = 16
_MOST_REGISTERS = 168
_UNIT_BYTES = 32
"""What one multiprocessor moves in a cycle."""
_EXCHANGE, _ISSUE = 800, 0.2
"""Cycles: of a reduction across the cluster, and for one of four warps to issue an operation."""
_SHORT_SHARE = 12
"""With this few elements for each thread, the exchanges take as long as the memory does."""
_FEW_WARPS, _ENOUGH_WARPS, _ALONE = 4, 32, 1.2
"""Few resident warps, or a block with no other beside it, leave the memory idle as they compute."""


class ClusterSpace:
    def __init__(self, group: Group, device: Device) -> None:
        self._group, self._device = group, device
        self._rows, self._length = points(group.axes), points(group.reduced)
        self._words, self._bytes = row_words(group), traffic(group)
        self._work = sum(operations(fold.body) + 1 for fold in group.folds)
        self._work += point_operations(group) * group.sweeps
        first = strands(group, group.reduced, (), (), ())[0]
        self._run = first.width if first.is_flat and first.step == 1 else 0
        self._align = self._run if first.grain < self._run else 1

    def candidates(self) -> list[ClusterSchedule]:
        depth = positions(self._group.reduced, self._group.reduced)
        plain = ClusterSchedule("reduce", depth=depth, overlap="pdl" in self._device.features)
        plain = replace(plain, peel=True, align=self._align, run=self._run)
        pairs = itertools.product(SIZES, _WARPS)
        sized = (self._sized(replace(plain, cluster=c, warps=w)) for c, w in pairs)
        return [s for s in sized if s.occupancy]

    def _sized(self, s: ClusterSchedule) -> ClusterSchedule:
        """With a tile that covers the row, and as many resident blocks as can hold theirs."""
        share = tiles(self._length + s.align - 1, s.all_threads * RUN) * RUN
        registers = share * self._words + _SPARE_REGISTERS
        occupancy = resident_blocks(self._device, s.warps, max(registers, 32), 0)
        return replace(
            s, k=share * s.all_threads, occupancy=occupancy * (registers <= _MOST_REGISTERS)
        )

    def estimate(self, s: ClusterSchedule) -> float:
        """One block's time, and then the longer of all the blocks' traffic and their arithmetic."""
        device, blocks, work = self._device, self._rows * s.cluster, s.share * self._work
        issue = _ISSUE * s.warps / 4
        first = max(issue, 1) * (work + _EXCHANGE * len(self._group.folds))
        first += self._bytes / blocks / _UNIT_BYTES
        memory = self._bytes / device.bandwidth * (1 + (_SHORT_SHARE / s.share) ** 2)
        memory *= 1 + _FEW_WARPS * max(1 / (s.occupancy * s.warps) - 1 / _ENOUGH_WARPS, 0)
        memory *= _ALONE if s.occupancy == 1 else 1
        arithmetic = (tiles(blocks, device.units) - 1) * issue * work / clock(device)
        return LAUNCH + first / clock(device) + max(memory, arithmetic)

    def neighbours(self, s: ClusterSchedule) -> list[ClusterSchedule]:
        near = [self._sized(each) for each in scaled(s, "cluster", "warps")]
        near += [replace(s, occupancy=s.occupancy - 1), replace(s, overlap=not s.overlap)]
        return [each for each in near if each.occupancy and each.warps * WARP <= 1024]
