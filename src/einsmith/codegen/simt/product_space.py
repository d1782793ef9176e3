"""The schedule space of a contraction on register tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, powers, scaled
from einsmith.codegen.gpu.product_layout import Feed, ProductLayout
from einsmith.codegen.gpu.product_space import GpuProductSpace
from einsmith.codegen.simt.limits import product_registers, shared_limit
from einsmith.codegen.simt.product_cost import Tiling, warp_counts
from einsmith.codegen.simt.products import panel_bytes
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.ir.expr import ceil_pow2
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import points
from einsmith.plan.mapping import usable

_RAGGED_ENDS = 32
"""What the two ends of a tile's unaligned row cost, in elements. From an H200."""
_COPY_PASSES = 2.2
_MOST_TOTALS = 128


def _handling(feed: Feed) -> float:
    """The instructions that it takes to bring one element of an operand to shared memory."""
    loading = 1.0 if feed.is_async else 3.0 + min(feed.spacing, 8) + 4 * feed.is_masked
    dividing = (3 if feed.is_async else 10) * feed.divides
    return loading + dividing + (0.5 if feed.is_across else 1.5) + feed.work


class ThreadProducts(GpuProductSpace[SimtSchedule]):
    @cached_property
    def _epilogue(self) -> int:
        return operations(*self.group.expressions) + 2

    @cached_property
    def _bytes(self) -> int:
        return traffic(self.group)

    @cached_property
    def _least_depth(self) -> int:
        """The least `k` that lowering accepts: the depth of the device's best instruction."""
        choices = (usable(each, self.device, self.group.tf32) for each in self.found.products)
        return max(16, *(own[0][0].shape[2] for own in choices))

    def _seconds(self, s: SimtSchedule, layout: ProductLayout) -> float:
        device, itemsize, products = self.device, self.dtype.itemsize, len(self.found.products)
        tiling, steps = Tiling(device, self.dtype, s.warps), layout.steps(s)
        sides = [s.m if feed.is_row else s.n for feed in layout.feeds]
        loaded = [max(side * s.k / tiling.threads, 1) for side in sides]
        step = tiling.multiplying(s.m, s.n, s.k, products)
        step += sum(own * _handling(feed) for own, feed in zip(loaded, layout.feeds, strict=True))
        is_wide = layout.is_store_aligned or s.split > 1
        storing = 1 if is_wide else 16 if layout.store_dim is None else 6
        work = steps * step + 100 + s.m * s.n / tiling.threads * (self._epilogue + storing)
        registers = product_registers(s, products * itemsize // 4, tiling.threads)
        registers += int(max(sum(loaded) - 16, 0))
        # The emitter slices a tile whose two copies do not fit, and then waits once more.
        shared = 2 * sum(panel_bytes(side, s.k, itemsize) for side in sides)
        slices = ceil_pow2(-(-shared // shared_limit(device)))
        if slices * 2 > s.k or s.m * s.n * products > _MOST_TOTALS * tiling.threads:
            return math.inf
        waits = steps * (slices + (slices > 1)) * 0.6 + 2
        work *= 1 + 0.1 * (slices > 1)
        busy = tiling.seconds(layout.blocks(s), work, waits, registers, shared // slices)
        copies = (
            sum(feed.copied for feed in layout.feeds if not feed.is_packed_once),
            4 * s.split * points(self.group.axes) * (s.split > 1),
        )
        copying = sum(
            2 * LATENCY + _COPY_PASSES * size / device.bandwidth for size in copies if size
        )
        moving = math.hypot(busy, self._bytes / device.bandwidth)
        return moving + LAUNCH + copying + (0 if is_wide else self._ragged_stores(s, layout))

    def _ragged_stores(self, s: SimtSchedule, layout: ProductLayout) -> float:
        """Tiles that cut an unaligned row write parts of sectors, and narrow ones write more."""
        is_cut = layout.store_dim is not None and layout.grid(s)[layout.store_dim] > 1
        passes = is_cut * (0.5 + _RAGGED_ENDS / (s.n if layout.store_dim else s.m))
        return passes * points(self.group.axes) * self.dtype.itemsize / self.device.bandwidth

    def _variants(self, structure: SimtSchedule) -> Iterator[SimtSchedule]:
        yield replace(structure, unroll=1, instruction=self.instruction.name)

    def _sides(self, s: SimtSchedule) -> tuple[list[int], list[int]]:
        layout = self._layout(s)
        return powers(16, 128, math.prod(layout.rows)), powers(16, 128, math.prod(layout.cols))

    def _with_warps(self, structure: SimtSchedule, m: int, n: int) -> Iterator[SimtSchedule]:
        for warps in warp_counts(m * n, self.device):
            yield replace(structure, m=m, n=n, k=self._least_depth, warps=warps)

    def _probes(self, structure: SimtSchedule) -> Iterator[SimtSchedule]:
        ms, ns = self._sides(structure)
        for side in (32, 128):
            yield from self._with_warps(structure, min(side, ms[-1]), min(side, ns[-1]))

    def _sized(self, structure: SimtSchedule) -> Iterator[SimtSchedule]:
        layout, units = self._layout(structure), self.device.units
        for m, n in itertools.product(*self._sides(structure)):
            for tile in self._with_warps(structure, m, n):
                blocks, steps = layout.blocks(tile), layout.steps(tile)
                if self.estimate(tile) < math.inf:
                    is_large = blocks > units * 4 and min(layout.grid(tile)) >= 8
                    yield replace(tile, swizzle=8 if is_large else 1)
                    if (parts := min(units * 16 // (blocks * tile.warps), steps // 4, 128)) > 1:
                        yield replace(tile, split=parts)

    def _near(self, s: SimtSchedule) -> list[SimtSchedule]:
        near = [replace(s, m=m, n=n, k=k) for m, n, k in self._tile_sizes_near(s) if k <= 32]
        near += [
            replace(each, warps=max(s.warps * each.m * each.n // (s.m * s.n), 1)) for each in near
        ]
        near += scaled(s, "warps", "split")
        is_large = min(self._layout(s).grid(s)) > 4
        return near + [replace(s, swizzle=band) for band in (1, 4, 8) if is_large]
