"""Triton's tiles, pipelines and boxes for a contraction on a matrix instruction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.boxed_products import BoxedProducts
from einsmith.codegen.gpu.machine import powers, scaled, tiles
from einsmith.codegen.gpu.product_layout import ProductLayout
from einsmith.codegen.gpu.schedule import TMA_USES
from einsmith.codegen.triton.product_cost import ProductCost
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.codegen.triton.vector_space import TritonVectors
from einsmith.devices.device import Device
from einsmith.plan.contraction import Contraction
from einsmith.plan.group import Group

_LARGEST_TILE = 128 * 256
_MOST_STAGES = 8


class TritonProducts(BoxedProducts[TritonSchedule]):
    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.cost = ProductCost(group, device, found)
        super().__init__(found, TritonVectors(group, device), self.cost)

    def _seconds(self, s: TritonSchedule, layout: ProductLayout) -> float:
        return self.cost.seconds(s, layout)

    def _sides(self, s: TritonSchedule) -> tuple[list[int], list[int], list[int]]:
        layout, least = self._layout(s), max(self.instruction.shape[2], 16)
        rows, cols = math.prod(layout.rows), math.prod(layout.cols)
        most = 256 if self.instruction.is_matrix_unit else 128
        return (
            powers(self.instruction.shape[0] if rows > 32 else 16, most, rows),
            powers(16, most, cols),
            powers(least, max(least, 2 * most // self.dtype.itemsize), layout.depth),
        )

    def _probes(self, structure: TritonSchedule) -> Iterator[TritonSchedule]:
        """A small tile and a large one, by which to judge the structure."""
        (ms, ns, ks), depth = self._sides(structure), self._layout(structure).depth
        usual = [k for k in ks if k * self.dtype.itemsize <= 128] or ks
        k = min(usual, key=lambda k: tiles(depth, k) * (k + 8))
        for m, n in ((64, 64), (min(128, ms[-1]), 256 if ms[-1] < 128 else 128)):
            yield replace(self._resized(structure, min(m, ms[-1]), min(n, ns[-1]), k), stages=3)

    def _sized(self, structure: TritonSchedule) -> Iterator[TritonSchedule]:
        layout, units = self._layout(structure), self.device.units
        share = 128 if self.instruction.is_matrix_unit else 64
        for m, n, k in itertools.product(*self._sides(structure)):
            held = m * n * len(self.found.products)
            if held > _LARGEST_TILE:
                continue
            tile = self._resized(structure, m, n, k)
            blocks, steps = layout.blocks(tile), layout.steps(tile)
            warps = 8 if held > share * 4 * self.device.warp else 4
            is_large = blocks > units * 2 and min(layout.grid(tile)) >= 8
            tile = replace(tile, warps=warps, swizzle=8 if is_large else 1, stages=3)
            variants = [tile, *(replace(tile, resident=r) for r in (1, 2, 3) if blocks > r * units)]
            if (parts := min(units * 2 // blocks, steps // 2, 64)) > 1:
                variants.append(replace(tile, split=parts))
            for variant in variants:
                yield from self._pipelined(variant, layout)

    def _pipelined(self, s: TritonSchedule, layout: ProductLayout) -> Iterator[TritonSchedule]:
        """Three stages, and the most that cost no resident block."""
        wanted = s.resident or min(
            self.cost.resident(s, layout), tiles(layout.blocks(s), self.device.units)
        )
        if self.cost.resident(s, layout) >= wanted or not s.resident:
            yield s
        if all(feed.is_async for feed in layout.feeds):
            most = 6 if s.resident else min(6, layout.steps(s))
            deeper = (replace(s, stages=stages) for stages in range(most, 3, -1))
            yield from itertools.islice(
                (d for d in deeper if self.cost.resident(d, layout) >= max(wanted, 1)), 1
            )

    def _near(self, s: TritonSchedule) -> list[TritonSchedule]:
        layout = self._layout(s)
        near = [self._resized(s, *own) for own in self._tile_sizes_near(s)]
        near += [
            replace(each, stages=max(s.stages * s.k // each.k, 2)) for each in near if each.k != s.k
        ]
        near += [replace(s, stages=s.stages + more) for more in (-1, 1, 2)]
        near += [*scaled(s, "warps", "split"), replace(s, overlap=not s.overlap)]
        near += [
            replace(s, resident=r) for r in range(5) if layout.blocks(s) > r * self.device.units
        ]
        near += [replace(s, swizzle=band) for band in (1, 4, 8, 16) if min(layout.grid(s)) > 4]
        near += [replace(s, tma=use) for use in TMA_USES if self.has_boxes]
        if s.resident and s.tma == "all":
            near += [replace(s, tma="halves", stages=s.stages + 1)]
        return [each for each in near if 2 <= each.warps <= 16 and 1 <= each.stages <= _MOST_STAGES]
