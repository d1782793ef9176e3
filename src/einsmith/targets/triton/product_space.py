"""Schedules for a contraction on a matrix instruction: mappings, pre-passes and tiles together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from einsmith.devices.device import Device
from einsmith.ir.expr import Axis, Expr, Read, product
from einsmith.ir.linear import known_factor
from einsmith.ir.walk import find
from einsmith.lower.schedule import Schedule
from einsmith.lower.staging import operands, plain_read
from einsmith.plan.contraction import Contraction, oriented
from einsmith.plan.cost import operations, size_in_bytes, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import Mapping, exact_type, mappings, usable
from einsmith.plan.roofline import rate
from einsmith.targets.access import FAR, accesses, is_aligned, main_read, positions, stride, tail
from einsmith.targets.triton.machine import (
    LATENCY,
    LAUNCH,
    MOST_REGISTERS,
    ceil_pow2,
    clock,
    copy_seconds,
    powers,
    resident_blocks,
    scaled,
    tiles,
)
from einsmith.targets.triton.vector_space import VectorSpace

_STRUCTURES = 10
_TILES_EACH = 14
_CACHE_SPEEDUP = 3.2
"""Of the second-level cache over main memory."""
_GATHER = 0.1
"""Cycles of a multiprocessor for each element that is loaded on its own."""
Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class _Feed:
    """How an operand reaches the matrix unit."""

    is_row: bool
    itemsize: float
    is_async: bool
    """Copied in wide, pipelined pieces; else gathered element by element through registers."""
    is_boxed: bool
    cycles: float
    """A multiprocessor's time on each element, beyond the copy."""
    copied: int
    """Bytes that a pre-pass writes."""


@dataclass(frozen=True)
class _Shape:
    rows: tuple[int, ...]
    cols: tuple[int, ...]
    depth: int
    batch: int
    serial: int
    feeds: tuple[_Feed, ...]
    store_lane: int
    """0 or 1 where the output runs along the rows or the columns, else 2."""
    is_store_aligned: bool


def box_sides(extents: tuple[int, ...], size: int, least: int) -> tuple[int, ...]:
    """Powers of two that multiply to `size` with little padding, the last `least` or more."""
    shifts = range(size.bit_length())
    choices = (s for s in itertools.product(shifts, repeat=len(extents) - 1) if sum(s) in shifts)
    boxes = [(*(1 << shift for shift in outer), size >> sum(outer)) for outer in choices]

    def cost(box: tuple[int, ...]) -> tuple[float, list[int]]:
        count = math.prod(map(tiles, extents, box))
        return count * (1 if box[-1] >= min(least, extents[-1]) else 1.2), [-s for s in box[::-1]]

    return min(boxes, key=cost)


class ProductSpace:
    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.group, self.device, self.found = group, device, found
        self.vector = VectorSpace(group, device)
        self.choices = usable(found.products[0], device, group.tf32)
        self.instruction, self.dtype = self.choices[0]
        self.operands = operands(group)
        self.bytes = traffic(group)
        self.epilogue = operations(*group.expressions) + 2
        self.output = accesses(group)[0]
        self.has_boxes = "tma" in device.features
        self._shape = cache(self._find_shape)
        self._box = cache(box_sides)

    def candidates(self) -> list[Schedule]:
        structures = dict.fromkeys(self._structures())
        ranked = sorted(structures, key=lambda s: min(map(self.estimate, self._probes(s))))
        unstaged = next(s for s in ranked if not any(s.staged))
        found = []
        for place, structure in enumerate(dict.fromkeys([*ranked[:_STRUCTURES], unstaged])):
            best = sorted(self._sized(structure), key=self.estimate)
            found += (
                best[: _TILES_EACH * (3 if place == 0 else 1)]
                + [s for s in best if s.split == 1][:1]
            )
        is_narrow = (
            min(points(self.found.rows), points(self.found.cols), points(self.group.reduced)) <= 16
        )
        return found + (
            self.vector.candidates() if is_narrow or not self.instruction.is_matrix_unit else []
        )

    def _structures(self) -> Iterator[Schedule]:
        for mapping in self._promising(mappings(self.found)):
            outside = points(a for a in self.group.reduced if a not in mapping.depth)
            for rows, cols in ((mapping.rows, mapping.cols), (mapping.cols, mapping.rows)):
                base = Schedule(
                    "contract",
                    positions(rows, self.group.axes),
                    positions(cols, self.group.axes),
                    positions(mapping.depth, self.group.reduced),
                    unroll=outside if self._shares_loads(mapping) and outside <= 8 else 1,
                    tma="all" * self.has_boxes,
                    overlap="pdl" in self.device.features,
                )
                plain = self._shape_of(base).feeds
                modes = [
                    ("",)
                    if feed.is_async and not feed.cycles
                    else ("", "depth", "pad")[: 2 + isinstance(each, Read)]
                    for feed, each in zip(plain, self.operands, strict=True)
                ]
                for staged in itertools.islice(itertools.product(*modes), 27):
                    structure = replace(base, staged=staged if any(staged) else ())
                    yield structure
                    if self.has_boxes and 1 < max(len(rows), len(cols)) <= 4:
                        yield replace(
                            structure,
                            row_box=(1,) * (len(rows) > 1),
                            col_box=(1,) * (len(cols) > 1),
                        )

    def _promising(self, every: list[Mapping]) -> list[Mapping]:
        """Lanes that end on the innermost loop and waste little; any depth that wastes little."""
        found, least = self.found, self.instruction.shape[2]

        def best_lanes(axes: Axes) -> set[Axes]:
            suffixes = [axes[at:] for at in range(len(axes))]
            even = [own for own in suffixes if points(own) % 128 == 0]
            return {axes, *even[-1:], *suffixes[1:2]}

        rows, cols = best_lanes(found.rows), best_lanes(found.cols)
        kept = [each for each in every if each.rows in rows and each.cols in cols]
        depths = sorted(
            {m.depth: None for m in kept},
            key=lambda d: (tiles(points(d), least) * least / points(d), len(d)),
        )
        return [each for each in kept if each.depth in (*depths[:4], self.group.reduced)] or every[
            :1
        ]

    def _shares_loads(self, mapping: Mapping) -> bool:
        """Whether a read stays put while the unmapped reduced axes run, as a packed word does."""
        outside = set(self.group.reduced) - set(mapping.depth)
        reads = find(Read, *self.group.folds)
        return any(r.free & set(mapping.depth) and not r.free & outside for r in reads)

    def _resized(self, s: Schedule, m: int, n: int, k: int) -> Schedule:
        shape = self._shape_of(s)
        boxes = [
            self._box(extents, size, 16 if shape.store_lane == lane else 1) if box else ()
            for lane, (extents, size, box) in enumerate(
                ((shape.rows, m, s.row_box), (shape.cols, n, s.col_box))
            )
        ]
        return replace(s, m=m, n=n, k=k, row_box=boxes[0], col_box=boxes[1])

    def _sides(self, s: Schedule) -> tuple[list[int], list[int], list[int]]:
        shape, least = self._shape_of(s), max(self.instruction.shape[2], 16)
        is_fast = self.instruction.is_matrix_unit
        most = 256 if is_fast else 128
        low = self.instruction.shape[0] if math.prod(shape.rows) > 32 else 16
        deepest = max(least, (512 if is_fast else 256) // self.dtype.itemsize)
        return (
            powers(low, most, math.prod(shape.rows)),
            powers(16, most, math.prod(shape.cols)),
            powers(least, deepest, shape.depth),
        )

    def _probes(self, structure: Schedule) -> Iterator[Schedule]:
        ms, ns, ks = self._sides(structure)
        k = min(
            ks,
            key=lambda k: (
                (tiles(self._shape_of(structure).depth, k) * (k + 8), k)
                if k * self.dtype.itemsize <= 128
                else (math.inf, k)
            ),
        )
        for side in (64, 128):
            yield replace(
                self._resized(structure, min(side, ms[-1]), min(side, ns[-1]), k), stages=3
            )

    def _sized(self, structure: Schedule) -> Iterator[Schedule]:
        count, warp = len(self.found.products), self.device.warp
        for m, n, k in itertools.product(*self._sides(structure)):
            held = m * n * count
            if held > 128 * 256:
                continue
            tile = self._resized(structure, m, n, k)
            blocks, steps = self._counts(tile)
            warps = (
                8
                if held > 128 * 4 * warp
                or (held > 64 * 4 * warp and not self.instruction.is_matrix_unit)
                else 4
            )
            tile = replace(
                tile,
                warps=warps,
                swizzle=8 if blocks > self.device.units * 2 and min(self._grid(tile)) >= 8 else 1,
            )
            parts = min(self.device.units * 2 // blocks, steps // 2)
            for stages in {
                min(each, max(steps, 2)) for each in (3, 4 if blocks > self.device.units else 6)
            }:
                tile = replace(tile, stages=stages)
                yield tile
                if parts > 1:
                    yield replace(tile, split=min(parts, 64))
                resident = min(self._resident(replace(tile, resident=1)), 4)
                if resident and blocks > resident * self.device.units:
                    yield replace(tile, resident=resident)

    def _shape_of(self, s: Schedule) -> _Shape:
        return self._shape(
            s.rows, s.cols, s.depth, s.staged, bool(s.row_box or s.col_box), s.unroll
        )

    def _find_shape(
        self,
        row_places: tuple[int, ...],
        col_places: tuple[int, ...],
        depth_places: tuple[int, ...],
        staged: tuple[str, ...],
        boxed: bool,
        unroll: int,
    ) -> _Shape:
        group = self.group
        rows, cols = (tuple(group.axes[at] for at in own) for own in (row_places, col_places))
        depth = tuple(group.reduced[at] for at in depth_places)
        found = oriented(group, rows) or self.found
        row_sides = {plain_read(each.a) or each.a for each in found.products}
        feeds = tuple(
            self._feed(
                operand,
                rows if operand in row_sides else cols,
                depth,
                mode,
                operand in row_sides,
                boxed,
                unroll,
            )
            for operand, mode in itertools.zip_longest(self.operands, staged, fillvalue="")
            if isinstance(operand, Expr) and isinstance(mode, str)
        )
        along = [stride(self.output, lane[-1]) == 1 for lane in (rows, cols)]
        store_lane = [*along, True].index(True)
        length = points(tail(self.output, (rows, cols, ())[store_lane]))
        return _Shape(
            tuple(points([axis]) for axis in rows),
            tuple(points([axis]) for axis in cols),
            points(depth),
            points(axis for axis in group.axes if axis not in rows + cols),
            points(axis for axis in group.reduced if axis not in depth),
            feeds,
            store_lane,
            length * self.output.dtype.itemsize % 16 == 0,
        )

    def _feed(
        self,
        operand: Expr,
        lane: Axes,
        depth: Axes,
        mode: str,
        is_row: bool,
        boxed: bool,
        unroll: int,
    ) -> _Feed:
        read, itemsize = main_read(operand), self.dtype.itemsize
        if read is None:
            return _Feed(is_row, 0, False, False, operations(operand) / 128, 0)
        shifted = {axis for index in read.indices if len(index.free) > 1 for axis in index.free}
        stepped = len(tail(read, lane)) < len(lane) or not shifted.isdisjoint(lane[1:])
        is_flat = len(tail(read, depth)) == len(depth) and shifted.isdisjoint(depth)
        # A gather over several tiles of several axes divides for every element.
        dividing = 0.25 if len(depth) > 1 and points(depth) > 64 and not is_flat else 0.0
        if mode and not isinstance(operand, Read):
            return _Feed(is_row, itemsize, True, True, 0.0, points(operand.free) * itemsize)
        copied = size_in_bytes(read.tensor) if mode else 0
        if mode == "depth":
            is_box = (not stepped or boxed) and (len(depth) == 1 or shifted.isdisjoint(depth))
            is_even = points(depth[-1:]) * itemsize % 16 == 0 or shifted.isdisjoint(depth)
            is_wide = depth[-1] not in shifted and (is_even or (is_box and self.has_boxes))
            cycles = dividing / 32 * (not is_box) if is_wide else _GATHER + dividing
            return _Feed(is_row, itemsize, is_wide, is_box and is_wide, cycles, copied)
        along = next((own for own in (depth, lane) if stride(read, own[-1]) == 1), ())
        walk, is_box = tail(read, along), (not stepped or boxed) and is_flat
        length = known_factor(product([axis.extent for axis in walk])) * read.dtype.itemsize
        is_wide = bool(walk) and walk[-1] not in shifted and (bool(mode) or is_aligned(read.tensor))
        is_wide = is_wide and ((is_box and self.has_boxes) or length % 16 == 0)
        closest = min(stride(read, own[-1]) or FAR for own in (depth, lane))
        cycles = dividing / 32 if is_wide else _GATHER * min(max(closest / 2, 1), 8) + dividing
        if not isinstance(operand, Read) or exact_type(operand).bits != self.dtype.bits:
            cycles += (operations(operand) + 2) / 128 * (1 if is_row else 1.5)
        elif is_wide and along is lane and self.instruction.needs_contiguous_depth:
            cycles += 0.06
        size = read.dtype.itemsize / (1 if read is operand else unroll)
        return _Feed(is_row, size, is_wide, is_box and is_wide, cycles, copied)

    def _grid(self, s: Schedule) -> tuple[int, int]:
        shape = self._shape_of(s)
        rows, cols = (
            math.prod(map(tiles, extents, box)) if box else tiles(math.prod(extents), size)
            for extents, box, size in ((shape.rows, s.row_box, s.m), (shape.cols, s.col_box, s.n))
        )
        return rows, cols

    def _counts(self, s: Schedule) -> tuple[int, int]:
        shape = self._shape_of(s)
        blocks = max(shape.batch * math.prod(self._grid(s)) * s.split, 1)
        return blocks, tiles(shape.serial * tiles(shape.depth, s.k), s.split)

    def _registers(self, s: Schedule) -> float:
        threads, feeds = s.warps * self.device.warp, self._shape_of(s).feeds
        gathered = sum((s.m if f.is_row else s.n) * s.k for f in feeds if f.cycles > 0.01)
        words = 2 if self.dtype.bits == 64 or (self.dtype.is_float and self.dtype.bits == 8) else 1
        spare = 0 if self.instruction.is_matrix_unit else s.k * math.sqrt(s.m * s.n / threads)
        return (
            40 + (s.m * s.n * len(self.found.products) * words + 2 * gathered) / threads + spare / 2
        )

    def _resident(self, s: Schedule) -> int:
        feeds = self._shape_of(s).feeds
        shared = sum(
            (s.m if f.is_row else s.n)
            * s.k
            * s.unroll
            * f.itemsize
            * (s.stages if f.is_async else 1)
            for f in feeds
        )
        staging = s.m * s.n * self.output.dtype.itemsize
        shared = shared + staging if s.resident and s.tma == "all" else max(shared, staging)
        return resident_blocks(self.device, s.warps, self._registers(s), shared)

    def estimate(self, s: Schedule) -> float:
        if s.skeleton != "contract":
            return self.vector.estimate(s)
        device, shape, resident = self.device, self._shape_of(s), self._resident(s)
        if not resident or s.resident > resident:
            return math.inf
        (blocks, steps), hertz = self._counts(s), clock(device)
        turns = tiles(blocks, device.units)
        together = min(resident, turns)
        multiplying = (
            2
            * s.m
            * s.n
            * s.k
            * len(self.found.products)
            * device.units
            / rate(self.instruction, self.dtype, device)
        )
        multiplying /= self._efficiency(s, together)
        counts = [(s.m if feed.is_row else s.n) * s.k for feed in shape.feeds]
        pairs = list(zip(counts, shape.feeds, strict=True))
        fetching = (
            sum(c * f.itemsize * (1 if f.is_boxed and s.tma else 1.15) for c, f in pairs)
            * device.units
            / (device.bandwidth * _CACHE_SPEEDUP)
        )
        fetching *= 1.3 if s.k * self.dtype.itemsize < 64 else 1
        handling = sum(count * feed.cycles for count, feed in pairs) / hertz
        is_async = all(feed.is_async for feed in shape.feeds)
        waiting = LATENCY / (max(s.stages - 1, 1) if is_async else 1) / together / s.unroll
        step = (
            max(multiplying + handling / math.sqrt(together), handling, fetching, waiting)
            + 25 / hertz / together
        )
        store_cycles = (
            0.02
            if shape.store_lane < 2 and shape.is_store_aligned
            else 0.08
            if shape.store_lane < 2
            else 0.2
        )
        ending = s.m * s.n * (self.epilogue / 128 + store_cycles) / hertz + LATENCY * (
            0.5 if s.resident else 2
        )
        busy = turns * (steps * step + ending / together)
        moving = (
            self.bytes
            / device.bandwidth
            * (1 + 0.1 * device.units / min(blocks, device.units * together))
        )
        total = max(busy, moving) + 0.15 * min(busy, moving) + LAUNCH
        total *= 3 if self._registers(s) > MOST_REGISTERS else 1
        if s.split > 1:
            total += LAUNCH + copy_seconds(device, 4 * s.split * points(self.group.axes))
        copied = sum(feed.copied for feed in shape.feeds)
        return total + (LAUNCH + LATENCY + copy_seconds(device, copied) if any(s.staged) else 0)

    def _efficiency(self, s: Schedule, together: int) -> float:
        """The share of the instruction's peak that shared memory lets this tile reach."""
        if not self.instruction.is_matrix_unit:
            side = math.sqrt(s.m * s.n / (s.warps * self.device.warp))
            return 0.8 * side / (side + 3) * (1 if together * s.warps >= 8 else 0.75)
        if s.m < self.instruction.shape[0]:
            return 0.45 * s.n / (s.n + 16)
        width = s.n * min(s.m / (16 * s.warps), 1)
        return min(1.15 * width / (width + 36), 1) * (1 if together * s.warps >= 8 else 0.85)

    def neighbours(self, s: Schedule) -> list[Schedule]:
        if s.skeleton != "contract":
            return self.vector.neighbours(s)
        sizes = [(each.m, each.n, each.k) for each in scaled(s, "m", "n", "k")]
        sizes += [(s.m * 2, s.n // 2, s.k), (s.m // 2, s.n * 2, s.k)]
        most = [
            ceil_pow2(max(size, 16))
            for size in (
                *map(math.prod, (self._shape_of(s).rows, self._shape_of(s).cols)),
                max(self._shape_of(s).depth, 32),
            )
        ]
        near = [
            self._resized(s, *own)
            for own in sizes
            if all(16 <= side <= top for side, top in zip(own, most, strict=True))
        ]
        near += [
            replace(each, stages=max(s.stages - 1, 1)) for each in near if not self._resident(each)
        ]
        near += [*scaled(s, "warps", "split"), replace(s, overlap=not s.overlap)]
        near += [
            replace(s, stages=stages)
            for stages in (s.stages - 1, s.stages + 1, s.stages + 2)
            if 1 <= stages <= 8
        ]
        near += [
            replace(s, resident=each)
            for each in (0, 1, 2, 3, 4)
            if self._counts(s)[0] > each * self.device.units
        ]
        near += [replace(s, swizzle=each) for each in (1, 4, 8, 16) if min(self._grid(s)) > 4]
        near += [replace(s, tma=each) for each in ("", "loads", "all") if self.has_boxes]
        return [
            each
            for each in near
            if self.estimate(each) < 2.5 * self.estimate(s) and 2 <= each.warps <= 16
        ]
