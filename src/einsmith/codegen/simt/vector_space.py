"""Schedules for maps, reductions and scans: the shared choices, priced with our own layouts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

from einsmith.codegen.gpu.schedule import GpuSchedule
from einsmith.codegen.gpu.vector_cost import Demand, VectorCost, Walk, run_length
from einsmith.codegen.gpu.vector_layout import COLS, DEPTH, ROWS, Stream, VectorLayout
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.layout import NEAR, DimAccess, Spread, spreads_for
from einsmith.codegen.simt.limits import most_warps
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.devices.device import Device
from einsmith.plan.group import Group

_MOST_POINTS = 128
"""That a thread may hold of a tile and its copies."""
_USUAL_THREADS = 180
"""Between the 128 and 256 that an H100 runs best."""
_TERMS = 2048
"""The most that a thread's code may write out."""
_FEW_TERMS = 16
"""Where the loops over registers stay loops, each term has its own, and many are slow to build."""


class _ThreadCost(VectorCost):
    def __init__(self, group: Group, device: Device, run_bytes: int) -> None:
        super().__init__(group, device)
        self.run_bytes = run_bytes

    def seconds(self, s: GpuSchedule, layout: VectorLayout) -> float:
        """Small blocks run out of slots, and large ones leave gaps as they start and meet."""
        oddness = abs(math.log2(s.warps * self.device.warp / _USUAL_THREADS))
        return super().seconds(s, layout) * (1 + 0.03 * max(oddness - 0.5, 0))

    def _width(self, stream: Stream, s: GpuSchedule) -> int:
        is_wide = stream.is_aligned and (stream.dim != ROWS or s.repeat == 1)
        most = min(self.run_bytes // stream.itemsize, stream.length & -stream.length)
        return max(most, 1) if is_wide else 1

    def _spreads(self, s: GpuSchedule, layout: VectorLayout) -> list[Spread]:
        sides = s.m, s.n, s.k
        uses: list[list[DimAccess]] = [[], [], []]
        for each in layout.streams:
            count = math.prod(compress(sides, each.moves))
            if sides[each.dim] > 1:
                uses[each.dim].append(
                    DimAccess(count, each.itemsize, each.step, self._width(each, s))
                )
        order = ROWS, DEPTH, COLS
        threads = s.warps * self.device.warp
        found = spreads_for([(sides[at], uses[at]) for at in order], threads, self.run_bytes)
        return [found[order.index(dim)] for dim in (ROWS, COLS, DEPTH)]

    def _demand(
        self, s: GpuSchedule, layout: VectorLayout, steps: int, rounds: int
    ) -> tuple[list[float], Demand]:
        spreads, demand = self._spreads(s, layout), Demand()
        in_warp = [min(max(self.device.warp // each.stride, 1), each.threads) for each in spreads]
        for stream in layout.streams:
            run = spreads[stream.dim].run
            own = math.prod(each.count for each in compress(spreads, stream.moves))
            reach = math.prod(compress(in_warp, stream.moves)) * (run if stream.step <= NEAR else 1)
            copies = s.repeat if stream.dim == ROWS else 1
            length = min(run_length(stream, s), in_warp[stream.dim] * run * copies)
            walk = Walk(own, min(self._width(stream, s), run), reach, length)
            self._add(demand, stream, s, walk, steps, rounds)
        return [each.count for each in spreads], demand


class ThreadVectors(VectorSpace[SimtSchedule]):
    def __init__(self, group: Group, device: Device, dialect: Dialect) -> None:
        super().__init__(group, device, _ThreadCost(group, device, dialect.run_bytes), SimtSchedule)
        self._most_unrolled = _TERMS if dialect.unroll else _FEW_TERMS

    def _choices(self) -> Iterator[SimtSchedule]:
        return (replace(s, unroll=min(s.unroll, self._most_unrolled)) for s in super()._choices())

    def _warps(self, size: int, repeats: list[int]) -> list[int]:
        counts = super()._warps(size, repeats)
        counts += (max(size // (self.device.warp * share), 1) for share in (32, 64))
        return sorted({min(count, most_warps(self.device)) for count in counts})

    def _fits(self, s: SimtSchedule) -> bool:
        own = max(s.m * s.n * s.k // (s.warps * self.device.warp), 1) * s.repeat
        is_short = own <= _MOST_POINTS and own * s.unroll <= _TERMS
        return is_short and s.warps <= most_warps(self.device)

    def _sized(self, mapping: SimtSchedule) -> Iterator[SimtSchedule]:
        return filter(self._fits, super()._sized(mapping))

    def neighbours(self, s: SimtSchedule) -> list[SimtSchedule]:
        return list(filter(self._fits, super().neighbours(s)))
