"""The schedule space and cost model of a chain, such as attention, on register tiles."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from einsmith.codegen.gpu.chain_work import ChainWork
from einsmith.codegen.gpu.machine import LAUNCH, powers, scaled, tiles
from einsmith.codegen.simt.collective import least_bytes
from einsmith.codegen.simt.layout import thread_grid
from einsmith.codegen.simt.limits import fma_for, shared_limit
from einsmith.codegen.simt.product_cost import Tiling, warp_counts
from einsmith.codegen.simt.products import panel_bytes
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT32
from einsmith.plan.chain import Chain
from einsmith.plan.distances import distances_of
from einsmith.plan.group import Group, points

_SLICE, _THINNEST = 16, 2
_MOST_TOTALS = 160
_FEW_WARPS = 1.4
"""Measured on an H200, for blocks of under 128 threads."""


class ThreadChains(ChainWork):
    def __init__(self, group: Group, device: Device, found: Chain) -> None:
        super().__init__(group, device, found)
        types = {product.fold.dtype.computed for product in found.products}
        distances = distances_of(found)
        types |= {fold.dtype.computed for fold in distances}
        self.dtype = max(types, key=lambda dtype: dtype.bits, default=FLOAT32)
        self.pools = max(len(types), 1)
        self._subtracts = bool(distances)
        choices = [fma_for(product, device) for product in found.products]
        self.instruction = next((choice[0].name for choice in choices if choice), "")

    def candidates(self) -> list[SimtSchedule]:
        group, found = self.group, list[SimtSchedule]()
        widths = powers(16, 128, points(group.wide)) if group.wide else [1]
        for base in self.structures(SimtSchedule):
            rows = points(group.axes[at] for at in base.rows)
            sizes = powers(16, 128, rows), widths, powers(16, 128, points(group.reduced))
            for m, n, k in itertools.product(*sizes):
                tile = replace(base, m=m, n=n, k=k, peel=False, instruction=self.instruction)
                for warps in warp_counts(m * max(n, k), self.device):
                    found += self.splits(replace(tile, warps=warps))
        fitting = sorted((s for s in found if self.estimate(s) < math.inf), key=self.estimate)
        return fitting[:40] or found[:1]

    def _shared(self, s: SimtSchedule, threads: int) -> int | None:
        """The bytes of shared memory that the emitter will use, or None if no slicing fits."""
        itemsize, spare = self.dtype.itemsize, shared_limit(self.device) - least_bytes(threads)

        def panels(other: int, depth: int) -> int:
            return panel_bytes(s.m, depth, itemsize) + panel_bytes(other, depth, itemsize)

        second = panels(s.n, s.k) * bool(self.found.wide)
        if max(second, 2 * panels(s.k, _THINNEST)) * self.pools > spare:
            return None
        return min(max(second, 2 * panels(s.k, _SLICE)), spare) + least_bytes(threads)

    def estimate(self, s: SimtSchedule) -> float:
        tiling, found = Tiling(self.device, self.dtype, s.warps), self.found
        threads, wide = tiling.threads, s.n * len(found.wide)
        totals = s.m * (wide + s.k * max(len(found.scores), 1)) / threads
        shared = self._shared(s, threads)
        if shared is None or totals > _MOST_TOTALS:
            return math.inf
        slices = tiles(self.depth, _SLICE) * bool(found.scores)
        step = slices * (tiling.multiplying(s.m, s.k, _SLICE) + 3 * _SLICE * (s.m + s.k) / threads)
        step += slices * _SLICE * s.m * s.k / threads * self._subtracts
        step += len(found.wide) * (
            tiling.multiplying(s.m, s.n, s.k) + 2 * s.k * (s.m + s.n) / threads
        )
        down, across = thread_grid(s.m, max(s.n, s.k), threads)
        step += s.m * (s.k * 2 * self.work + wide) / threads
        step += s.m / down * (20 + 3 * len(found.narrow) * math.log2(across))
        steps = self.steps(s)
        step *= _FEW_WARPS if s.warps * self.device.warp < 128 else 1
        registers = int(64 + 1.3 * totals * self.dtype.itemsize / 4)
        busy = tiling.seconds(
            self.blocks(s), steps * step, steps * (slices + 2) / 2, registers, shared
        )
        return math.hypot(busy, self.bytes / self.device.bandwidth) + LAUNCH + self.merging(s)

    def neighbours(self, s: SimtSchedule) -> list[SimtSchedule]:
        near = [*scaled(s, "m", "k", "warps"), replace(s, peel=not s.peel)]
        near += scaled(s, "n") if s.cols else ()
        near += scaled(s, "split") if s.split > 1 else ()
        near += [replace(s, m=s.m * 2, warps=s.warps * 2)]
        return [
            each
            for each in near
            if min(each.m, each.k) >= 16 and self.estimate(each) < 3 * self.estimate(s)
        ]
