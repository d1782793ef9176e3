"""The schedule space of maps, reductions and scans: `codegen/gpu`'s, costed with SIMT layouts."""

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
"""The most elements of a tile that one thread may hold, counting its repeats."""
_USUAL_THREADS = 180
"""The preferred block size, between the 128 and 256 threads that an H100 runs best."""
_TERMS = 2048
"""The most terms that a thread's code may unroll."""
_FEW_TERMS = 16
"""The limit in a dialect with no unroll pragma, where each term's loops are slow to compile."""


class _ThreadCost(VectorCost):
    def __init__(self, group: Group, device: Device, run_bytes: int) -> None:
        super().__init__(group, device)
        self.run_bytes = run_bytes

    def seconds(self, s: GpuSchedule, layout: VectorLayout) -> float:
        """Penalises small blocks, which exhaust the block slots, and large ones, which stall
        more."""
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
