"""Schedules for a contraction: mappings, pre-passes and tiles together."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Generic

from einsmith.codegen.access import FAR, accesses, positions, stride
from einsmith.codegen.gpu.machine import scaled, tiles
from einsmith.codegen.gpu.product_layout import ProductLayout, layout_of, shifted_axes
from einsmith.codegen.gpu.schedule import GpuScheduleT
from einsmith.codegen.gpu.vector_layout import Axes
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.devices.instructions import Instruction
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Read, ceil_pow2
from einsmith.ir.walk import find
from einsmith.lower.staging import operands
from einsmith.plan.contraction import Contraction
from einsmith.plan.group import points
from einsmith.plan.mapping import Mapping, mappings
from einsmith.plan.range_tiling import range_axes

_STRUCTURES = 10
_TILES_EACH = 12
_SHARING_RANGE = 128
"""Groups are cut into shorter ranges only where most then have one."""
_BANDS = (16, 14, 12, 10, 8, 6)
"""Even, so that the two blocks of a cluster stay in one range."""


def _in_memory_order(found: Contraction, result: Read) -> Contraction:
    """With the axes of each side as the result has them, so that their last few are one run."""

    def ordered(axes: Axes) -> Axes:
        is_strided = all(0 < stride(result, axis) < FAR for axis in axes)
        return tuple(sorted(axes, key=lambda axis: -stride(result, axis))) if is_strided else axes

    return replace(found, rows=ordered(found.rows), cols=ordered(found.cols))


class GpuProductSpace(ABC, Generic[GpuScheduleT]):
    """A structure is a schedule without sizes. The best few are each given many tiles."""

    has_boxes = False
    """Whether operands can come through TMA."""

    def __init__(
        self,
        found: Contraction,
        vector: VectorSpace[GpuScheduleT],
        instruction: Instruction,
        dtype: DType,
    ) -> None:
        self.group, self.device = vector.group, vector.device
        self.found, self.vector = _in_memory_order(found, accesses(self.group)[0]), vector
        self.instruction, self.dtype = instruction, dtype
        self._ranges = range_axes(self.group)
        self._layouts: dict[object, ProductLayout] = {}

    @abstractmethod
    def _seconds(self, s: GpuScheduleT, layout: ProductLayout) -> float: ...

    @abstractmethod
    def _variants(self, structure: GpuScheduleT) -> Iterator[GpuScheduleT]:
        """The structure with the emitter's own options."""

    @abstractmethod
    def _probes(self, structure: GpuScheduleT) -> Iterator[GpuScheduleT]:
        """A few tiles, by which to judge the structure."""

    @abstractmethod
    def _sized(self, structure: GpuScheduleT) -> Iterator[GpuScheduleT]: ...

    @abstractmethod
    def _near(self, s: GpuScheduleT) -> list[GpuScheduleT]: ...

    def neighbours(self, s: GpuScheduleT) -> list[GpuScheduleT]:
        if s.skeleton != "contract":
            return self.vector.neighbours(s)
        return [each for each in self._near(s) if self.estimate(each) < 3.5 * self.estimate(s)]

    def _layout(self, s: GpuScheduleT) -> ProductLayout:
        key = s.rows, s.cols, s.depth, s.staged, s.boxed, s.unroll
        if key not in self._layouts:
            self._layouts[key] = layout_of(self.group, s, self.dtype.itemsize, self.has_boxes)
        return self._layouts[key]

    def estimate(self, s: GpuScheduleT) -> float:
        if s.skeleton != "contract":
            return self.vector.estimate(s)
        return self._seconds(replace(s, swizzle=1) if self._ranges else s, self._layout(s))

    def candidates(self) -> list[GpuScheduleT]:
        narrowest = min(map(points, (self.found.rows, self.found.cols, self.group.reduced)))
        has_rival = narrowest <= 16 or not self.instruction.is_matrix_unit
        return self._tiled() + (self.vector.candidates() if has_rival else [])

    def _tiled(self) -> list[GpuScheduleT]:
        structures = dict.fromkeys(self._structures())
        ranked = sorted(structures, key=lambda s: min(map(self.estimate, self._probes(s))))
        # The model errs most about pre-passes, so each choice of them is tried at least once.
        kinds = {tuple(map(bool, s.staged)): s for s in reversed(ranked)}
        found = []
        for place, structure in enumerate(dict.fromkeys([*ranked[:_STRUCTURES], *kinds.values()])):
            best = sorted(self._sized(structure), key=self.estimate)
            found += best[: _TILES_EACH * (3 if place == 0 else 1)]
            found += [s for s in best if s.split == 1][:1]
        return [*map(self._in_bands, found)]

    def _in_bands(self, s: GpuScheduleT) -> GpuScheduleT:
        """Where too few ranges run at once to share a matrix, and the cache cannot keep it."""
        if not self._ranges or points(self._ranges[1:]) < _SHARING_RANGE:
            return s
        layout, side = self._layout(s), self.group.axes.index(self._ranges[1]) in s.rows
        count, width = layout.grid(s)[side], math.prod(layout.cols if side else layout.rows)
        is_kept = 2 * width * layout.depth * self.dtype.itemsize <= self.device.cache_bytes
        if is_kept or count <= _BANDS[0]:
            return s
        return replace(s, swizzle=next((b for b in _BANDS if count % b == 0), _BANDS[1]))

    def _structures(self) -> Iterator[GpuScheduleT]:
        group = self.group
        for mapping in self._promising(mappings(self.found)):
            for rows, cols in ((mapping.rows, mapping.cols), (mapping.cols, mapping.rows)):
                base = self.vector.schedule_type(
                    "contract",
                    positions(rows, group.axes),
                    positions(cols, group.axes),
                    positions(mapping.depth, group.reduced),
                    unroll=self._shared_terms(mapping),
                )
                for staged in self._stagings(base):
                    yield from self._variants(replace(base, staged=staged if any(staged) else ()))

    def _stagings(self, base: GpuScheduleT) -> Iterator[tuple[str, ...]]:
        modes, inner = [], self.group.reduced[base.depth[-1]]
        slides = any(inner in shifted_axes(read) for read in find(Read, *self.group.folds))
        for feed, operand in zip(self._layout(base).feeds, operands(self.group), strict=True):
            is_transposed = feed.is_across and self.instruction.needs_contiguous_depth
            is_fine = feed.is_async and not (feed.work or feed.divides or is_transposed)
            # A computed operand is stored as its source lies, if the instruction can take that.
            copies = ["lane" if feed.is_across and not is_transposed else "depth"]
            if isinstance(operand, Read):
                is_window = inner in shifted_axes(operand)
                copies = ["lane" if is_window else "depth", "pad"]
                # Beside a window that is copied so, both can be boxes of several pixels.
                copies += ["lane"] * (slides and not is_window and self.has_boxes)
            modes.append(("",) if is_fine else ("", *copies))
        return itertools.islice(itertools.product(*modes), 27)

    def _promising(self, every: list[Mapping]) -> list[Mapping]:
        """Tile dimensions that end on the innermost loop, and the depths that waste least."""
        least = self.instruction.shape[2]
        shifted = {axis for read in find(Read, *self.group.folds) for axis in shifted_axes(read)}

        def dims(axes: Axes) -> set[Axes]:
            if self.found.scales:  # a block of columns is no batch: all read the same rows
                return {axes}
            suffixes = [axes[at:] for at in range(len(axes))]
            even = [own for own in suffixes if points(own) % 128 == 0]
            steady = tuple(axis for axis in axes if axis not in shifted)
            return {axes, steady, *even[-1:], *suffixes[1:2]}

        def waste(depth: Axes) -> tuple[float, int]:
            return tiles(points(depth), least) * least / points(depth), len(depth)

        rows, cols = dims(self.found.rows), dims(self.found.cols)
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

    def _tile_sizes_near(self, s: GpuScheduleT) -> list[tuple[int, int, int]]:
        layout = self._layout(s)
        sizes = [(each.m, each.n, each.k) for each in scaled(s, "m", "n", "k")]
        sizes += [(s.m * 2, s.n // 2, s.k), (s.m // 2, s.n * 2, s.k)]
        extents = math.prod(layout.rows), math.prod(layout.cols), max(layout.depth, 32)
        most = [ceil_pow2(max(size, 16)) for size in extents]
        return [
            own
            for own in sizes
            if all(16 <= side <= top for side, top in zip(own, most, strict=True))
        ]
