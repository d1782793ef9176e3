"""Schedules for a contraction on a matrix instruction: mappings, pre-passes and tiles together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.expr import Read, ceil_pow2
from einsmith.ir.walk import find
from einsmith.lower.schedule import TMA_USES, Schedule
from einsmith.lower.staging import operands
from einsmith.plan.contraction import Contraction
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import Mapping, mappings, usable
from einsmith.targets.access import accesses, positions
from einsmith.targets.triton.machine import powers, scaled, tiles
from einsmith.targets.triton.product_cost import ProductCost
from einsmith.targets.triton.product_layout import Layout, box_sides, layout_of, shifted_axes
from einsmith.targets.triton.vector_layout import Axes
from einsmith.targets.triton.vector_space import VectorSpace

_STRUCTURES = 10
_TILES_EACH = 12
_LARGEST_TILE = 128 * 256
_MOST_STAGES = 8


class ProductSpace:
    """A structure is a schedule without sizes. The best few are each given many tiles."""

    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.group, self.device, self.found = group, device, found
        self.vector = VectorSpace(group, device)
        self.instruction, self.dtype = usable(found.products[0], device, group.tf32)[0]
        self.has_boxes = "tma" in device.features
        self.cost = ProductCost(
            device,
            self.instruction,
            self.dtype,
            products=len(found.products),
            epilogue=operations(*group.expressions) + 2,
            output_itemsize=accesses(group)[0].dtype.itemsize,
            results=points(group.axes),
            bytes=traffic(group),
        )
        self._layouts: dict[object, Layout] = {}

    def _layout(self, s: Schedule) -> Layout:
        key = s.rows, s.cols, s.depth, s.staged, bool(s.row_box), bool(s.col_box), s.unroll
        if key not in self._layouts:
            self._layouts[key] = layout_of(self.group, s, self.dtype.itemsize, self.has_boxes)
        return self._layouts[key]

    def estimate(self, s: Schedule) -> float:
        if s.skeleton != "contract":
            return self.vector.estimate(s)
        return self.cost.seconds(s, self._layout(s))

    def candidates(self) -> list[Schedule]:
        structures = dict.fromkeys(self._structures())
        ranked = sorted(structures, key=lambda s: min(map(self.estimate, self._probes(s))))
        # The model errs most about pre-passes, so each choice of them is tried at least once.
        kinds = {tuple(map(bool, s.staged)): s for s in reversed(ranked)}
        found = []
        for place, structure in enumerate(dict.fromkeys([*ranked[:_STRUCTURES], *kinds.values()])):
            best = sorted(self._sized(structure), key=self.estimate)
            found += best[: _TILES_EACH * (3 if place == 0 else 1)]
            found += [s for s in best if s.split == 1][:1]
        narrowest = min(map(points, (self.found.rows, self.found.cols, self.group.reduced)))
        has_rival = narrowest <= 16 or not self.instruction.is_matrix_unit
        return found + (self.vector.candidates() if has_rival else [])

    def _structures(self) -> Iterator[Schedule]:
        group = self.group
        for mapping in self._promising(mappings(self.found)):
            for rows, cols in ((mapping.rows, mapping.cols), (mapping.cols, mapping.rows)):
                base = Schedule(
                    "contract",
                    positions(rows, group.axes),
                    positions(cols, group.axes),
                    positions(mapping.depth, group.reduced),
                    unroll=self._shared_terms(mapping),
                    tma="all" * self.has_boxes,
                    overlap="pdl" in self.device.features,
                )
                for staged in self._stagings(base):
                    yield from self._boxings(replace(base, staged=staged if any(staged) else ()))

    def _stagings(self, base: Schedule) -> Iterator[tuple[str, ...]]:
        modes = []
        for feed, operand in zip(self._layout(base).feeds, operands(self.group), strict=True):
            is_turned = feed.is_across and self.instruction.needs_contiguous_depth
            is_fine = feed.is_async and not (feed.work or feed.divides or is_turned)
            copies = ["depth"]
            if isinstance(operand, Read):
                is_window = self.group.reduced[base.depth[-1]] in shifted_axes(operand)
                copies = ["lane" if is_window else "depth", "pad"]
            modes.append(("",) if is_fine else ("", *copies))
        return itertools.islice(itertools.product(*modes), 27)

    def _boxings(self, s: Schedule) -> Iterator[Schedule]:
        """Flat lanes, and boxes for each lane that then reaches the copy engine."""
        yield s
        if self.has_boxes and max(len(s.rows), len(s.cols)) <= 4:
            boxed = replace(s, row_box=(1,), col_box=(1,))
            pairs = zip(self._layout(s).feeds, self._layout(boxed).feeds, strict=True)
            gains = {new.is_row for old, new in pairs if new.is_boxed and not old.is_boxed}
            if gains:
                yield replace(s, row_box=(1,) * (True in gains), col_box=(1,) * (False in gains))

    def _promising(self, every: list[Mapping]) -> list[Mapping]:
        """Lanes that end on the innermost loop, and the depths that waste least."""
        least = self.instruction.shape[2]
        shifted = {axis for read in find(Read, *self.group.folds) for axis in shifted_axes(read)}

        def lanes(axes: Axes) -> set[Axes]:
            suffixes = [axes[at:] for at in range(len(axes))]
            even = [own for own in suffixes if points(own) % 128 == 0]
            steady = tuple(axis for axis in axes if axis not in shifted)
            return {axes, steady, *even[-1:], *suffixes[1:2]}

        def waste(depth: Axes) -> tuple[float, int]:
            return tiles(points(depth), least) * least / points(depth), len(depth)

        rows, cols = lanes(self.found.rows), lanes(self.found.cols)
        kept = [each for each in every if each.rows in rows and each.cols in cols]
        depths = [
            *sorted(dict.fromkeys(each.depth for each in kept), key=waste)[:4],
            self.group.reduced,
        ]
        return [each for each in kept if each.depth in depths] or every[:1]

    def _shared_terms(self, mapping: Mapping) -> int:
        """The unmapped terms that share one load, as the fields of a packed word do; or 1."""
        outside = set(self.group.reduced) - set(mapping.depth)
        reads = find(Read, *self.group.folds)
        is_shared = any(r.free & set(mapping.depth) and not r.free & outside for r in reads)
        return points(outside) if is_shared and points(outside) <= 8 else 1

    def _resized(self, s: Schedule, m: int, n: int, k: int) -> Schedule:
        layout = self._layout(s)
        least = [16 if layout.store_lane == lane else 1 for lane in (0, 1)]
        row_box = box_sides(layout.rows, m, least[0]) if s.row_box else ()
        col_box = box_sides(layout.cols, n, least[1]) if s.col_box else ()
        return replace(s, m=m, n=n, k=k, row_box=row_box, col_box=col_box)

    def _sides(self, s: Schedule) -> tuple[list[int], list[int], list[int]]:
        layout, least = self._layout(s), max(self.instruction.shape[2], 16)
        rows, cols = math.prod(layout.rows), math.prod(layout.cols)
        most = 256 if self.instruction.is_matrix_unit else 128
        return (
            powers(self.instruction.shape[0] if rows > 32 else 16, most, rows),
            powers(16, most, cols),
            powers(least, max(least, 2 * most // self.dtype.itemsize), layout.depth),
        )

    def _probes(self, structure: Schedule) -> Iterator[Schedule]:
        """A small tile and a large one, by which to judge the structure."""
        (ms, ns, ks), depth = self._sides(structure), self._layout(structure).depth
        usual = [k for k in ks if k * self.dtype.itemsize <= 128] or ks
        k = min(usual, key=lambda k: tiles(depth, k) * (k + 8))
        for m, n in ((64, 64), (min(128, ms[-1]), 256 if ms[-1] < 128 else 128)):
            yield replace(self._resized(structure, min(m, ms[-1]), min(n, ns[-1]), k), stages=3)

    def _sized(self, structure: Schedule) -> Iterator[Schedule]:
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

    def _pipelined(self, s: Schedule, layout: Layout) -> Iterator[Schedule]:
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

    def neighbours(self, s: Schedule) -> list[Schedule]:
        if s.skeleton != "contract":
            return self.vector.neighbours(s)
        layout = self._layout(s)
        sizes = [(each.m, each.n, each.k) for each in scaled(s, "m", "n", "k")]
        sizes += [(s.m * 2, s.n // 2, s.k), (s.m // 2, s.n * 2, s.k)]
        extents = math.prod(layout.rows), math.prod(layout.cols), max(layout.depth, 32)
        most = [ceil_pow2(max(size, 16)) for size in extents]
        near = [
            self._resized(s, *own)
            for own in sizes
            if all(16 <= side <= top for side, top in zip(own, most, strict=True))
        ]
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
        near = [each for each in near if 2 <= each.warps <= 16 and 1 <= each.stages <= _MOST_STAGES]
        return [each for each in near if self.estimate(each) < 3.5 * self.estimate(s)]
