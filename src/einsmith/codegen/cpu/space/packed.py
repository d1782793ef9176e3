"""Products with constant weights, which are packed ahead and stream through the cache.

A thread's time is that of its arithmetic and of the bytes that come from beyond its cache. The two
overlap, since each tile's panels are prefetched while the tile before is multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from einsmith.codegen.access import accesses, main_read, stride, weight
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.model import (
    Axes,
    count,
    in_memory_order,
    is_fixed,
    is_padded,
    size,
    tile_for,
    walk_of,
)
from einsmith.codegen.cpu.space.operands import padded_axes
from einsmith.codegen.cpu.space.product import (
    CpuProductSpace,
    micro_cycles,
    register_tiles,
    tile_of,
)
from einsmith.codegen.cpu.space.sweep import outer_reads
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.ir.constants import is_constant
from einsmith.ir.expr import Read
from einsmith.ir.walk import find
from einsmith.lower.loop_bounds import loop_bounds
from einsmith.lower.staging import operands, plain_read
from einsmith.plan.contraction import Contraction, contraction
from einsmith.plan.cost import loaded_bytes
from einsmith.plan.group import Group, elements
from einsmith.plan.mapping import exact_type, usable
from einsmith.plan.winograd import POINTS, filtering

_KEPT, _HEIGHTS, _DEPTHS = 6, (48, 96, 192, 384, 768), (128, 256, 512, 1024)
_STREAM = 5.0
"""The bytes a cycle that reach a core from beyond its cache."""
_EXPOSED = 0.25
"""The share of the shorter of arithmetic and memory that the longer does not hide."""
RESIDENT = 0.7
"""The share of the cache that data can fill and stay there."""
_TEAM_SECONDS = 1.5e-6
_AMX_SLOWNESS = 2.0
"""The tile registers wait for the second cache."""
_LEAST_CHANNELS = 32
"""With fewer, Winograd's transforms cost more than they save, and would outgrow the error bound."""


def constant_sides(group: Group) -> Contraction | None:
    """The contraction with constant weights on the right, if packing does not multiply them."""
    found = contraction(group)
    for sides in (found, found.swapped()) if found and not found.scales else ():
        rights = [product.b for product in sides.products]
        if all(is_constant(b) and not any(b is p.a for p in sides.products) for b in rights):
            stored = [max(elements(read.tensor) for read in find(Read, b)) for b in rights]
            if all(size(b.free) <= 2 * most for b, most in zip(rights, stored, strict=True)):
                return sides
    return None


class PackedSpace(CpuProductSpace):
    def __init__(self, group: Group, device: Device) -> None:
        super().__init__(group, device)
        sides = constant_sides(group)
        assert sides is not None
        self._sides, first = sides, sides.products[0]
        self._result_read = accesses(group)[0]
        self._left_read = main_read(first.a) or self._result_read
        self._weights = {plain_read(each.b) or each.b for each in sides.products}
        self._types = {each.name: dtype for each, dtype in usable(first, device, False)}
        self._stored = exact_type(first.b)
        self._left_bytes = loaded_bytes(find(Read, *(each.a for each in sides.products)))
        around = [*accesses(group)[: len(group.writes)], *outer_reads(*group.expressions)]
        self._result_bytes = sum(weight(each) for each in around if not is_constant(each))

    def candidates(self) -> list[CpuSchedule]:
        found: list[CpuSchedule] = []
        for tilings in (*map(self._packed_tilings, self._bases()), *map(self._patches, POINTS)):
            found += sorted(dict.fromkeys(tilings), key=self.estimate)[:_KEPT]
        rows, cols = self._sides.rows, in_memory_order(self._result_read, self._sides.cols)
        is_bounded = loop_bounds(self.group, self.group.reduced, rows + cols)
        suits = walk_of(self._result_read, cols)[0] == 1 and size(cols) >= self.width
        rivals = [] if found and suits and not is_bounded else super().candidates()
        return self.with_threads(found) + rivals

    def _bases(self) -> Iterator[CpuSchedule]:
        sides, a, staged = self._sides, self._left_read, operands(self.group)
        rows, cols = (in_memory_order(self._result_read, each) for each in (sides.rows, sides.cols))
        depth = in_memory_order(a, sides.depth)
        choices = [(depth, "")]
        if is_padded(a):  # with the taps in loops, the rows that meet the padding are skipped
            choices += [(depth, "pad")] * (a in staged)
            choices.append((tuple(axis for axis in depth if axis not in padded_axes(a)), ""))
        for (own, left), name in itertools.product(choices, self._choices):
            modes = ("panels" if x in self._weights else left * (x is a) for x in staged)
            if own and is_fixed(own):
                base = self.placed("contract", rows, cols, own)
                yield replace(base, staged=tuple(modes), instruction=name)

    def _shapes(self, base: CpuSchedule, rows: int, cols: int) -> list[tuple[int, int]]:
        """The register tiles that are worth trying."""
        if base.instruction.startswith("amx"):
            return [(32, 2)]
        shapes = [
            each for each in register_tiles(self.device) if each[1] <= count(cols, self.width)
        ]
        return [(min(height, max(rows, 2)), vectors) for height, vectors in shapes]

    def _cuts(self, dim: Axes, unit: int, *mosts: int) -> set[int]:
        """Tiles of a dim: about so long, and such that the threads get equal shares."""
        parts = {self.device.units * turns // sharers for turns in (1, 2) for sharers in (1, 2, 4)}
        even = (count(size(dim), each) for each in parts if each and is_fixed(dim))
        longest = max(mosts)
        return {round_up(tile_for(dim, x, unit), unit) for x in (*mosts, *even) if x <= longest}

    def _panels(self, base: CpuSchedule, micro: tuple[int, int]) -> tuple[int, int, set[int]]:
        """A panel's columns, the terms in its words, and the depths of tiles to try."""
        depth, dtype = self.axes(base)[2], self._types[base.instruction]
        word = max(4 // dtype.itemsize, 1) if dtype is self._stored else 1
        deep = word * (16 if base.instruction.startswith("amx") else 1)
        ends = (k * word for k in _DEPTHS)
        depths = (tile_for(depth, k, deep if k >= size(depth) else 8 * deep) for k in ends)
        return micro[1] * self.width, word, {round_up(max(k, 2), deep) for k in depths}

    def _packed_tilings(self, base: CpuSchedule) -> Iterator[CpuSchedule]:
        rows, cols, _ = self.axes(base)
        for micro in self._shapes(base, size(rows), size(cols)):
            panel, word, depths = self._panels(base, micro)
            heights = self._cuts(
                rows, micro[0], *(m for m in _HEIGHTS if m < max(2 * size(rows), 200))
            )
            widths = self._cuts(cols, panel, panel, 2 * panel, 256, 512)
            for m, n, k in itertools.product(heights, widths, depths):
                yield replace(base, m=m, n=n, k=k, micro=micro, panel=(panel, word))

    def _patches(self, side: int) -> Iterator[CpuSchedule]:
        found, a, result = filtering(self.group), self._left_read, self._result_read
        if found is None or not found.has_spread_filters:
            return
        channels, filters = size([found.channel]), size([found.filter])
        is_along = stride(a, found.channel) == stride(result, found.filter) == 1
        if not is_along or min(channels, filters) < _LEAST_CHANNELS:
            return
        rows = (*found.images, *found.pixels)
        base = self.placed("contract", rows, (found.filter,), (found.channel,))
        base = replace(base, k=channels, instruction="fma", winograd=side)
        patches, units = self._patch_count(side), self.device.units
        for micro in self._shapes(base, patches, filters):
            panel = micro[1] * self.width
            parts = {count(patches, m) for m in (12, 18, 24, 36, 48, 72)}
            parts |= {units >> shift or 1 for shift in range(4)}
            heights = {round_up(min(count(patches, each), 72), micro[0]) for each in parts}
            for m, n in itertools.product(heights, self._cuts((found.filter,), panel, panel, 2048)):
                yield replace(base, m=m, n=n, micro=micro, panel=(panel, 1))

    def _patch_count(self, side: int) -> int:
        found = filtering(self.group)
        assert found is not None
        return size(found.images) * math.prod(count(size([p]), side) for p in found.pixels)

    def estimate(self, schedule: CpuSchedule) -> float:
        if not schedule.panel:
            return super().estimate(schedule)
        if schedule not in self._estimates:
            units = self.device.units if schedule.threaded else 1
            plain = self._unpacked(schedule)
            group, copies = self.staged(plain)
            timing = self._winograd_cycles if schedule.winograd else self._product_cycles
            work, streamed, first = timing(group, schedule, units)
            memory = streamed / _STREAM
            cycles = max(work, memory) + _EXPOSED * min(work, memory) + first / _STREAM / 2
            self._estimates[schedule] = cycles / self.hertz + copies + _TEAM_SECONDS * (units > 1)
        return self._estimates[schedule]

    def _unpacked(self, schedule: CpuSchedule) -> CpuSchedule:
        return replace(
            schedule, staged=tuple(each * (each != "panels") for each in schedule.staged)
        )

    def _tile_bytes(self, s: CpuSchedule) -> int:
        _, cols, depth = map(size, self.axes(s))
        return min(s.k, depth) * min(s.n, cols) * self._stored.itemsize * len(self._weights)

    def _tile_cycles(self, group: Group, s: CpuSchedule) -> Callable[[int, int], float]:
        """The arithmetic of a tile, by its rows and its columns."""
        (rows, _, depth), tile = self.axes(s), self._tile_bytes(s)
        costs, micro, products = self.costs(group, s), tile_of(s, self.device), len(self._weights)
        speed, terms = self._choices[s.instruction], size(group.reduced) * costs.taken
        steps = terms / size(depth) * count(size(depth), s.k)
        left = max(costs.left, 1.5 / self.width) if speed > 1 else costs.left
        is_converted = self._types[s.instruction] is not self._stored
        is_amx = s.instruction.startswith("amx")
        slow = 1 + 0.015 * (tile > RESIDENT * self.device.local_bytes)
        slow += 0.3 * max(2 * tile / self.device.cache_bytes - 0.5, 0)
        is_even = is_fixed(rows) and walk_of(self._left_read, rows)[1] >= size(rows)
        slow *= _AMX_SLOWNESS if is_amx else _slowness(micro, costs.inside < 1 or not is_even)
        restart = costs.restart if costs.inside < 1 else 3

        def cycles(height: int, breadth: int) -> float:
            padded = round_up(height, micro[0]) if is_amx else height
            term = micro_cycles(padded, breadth, micro, self.width) * slow / speed + height * left
            term = term * min(costs.inside * 1.05, 1) + is_converted * 3 * breadth / self.width
            step = height * (breadth * 2.5 / self.width * costs.inside + restart) + 100
            return (term * terms + step * steps) * products + height * (breadth * costs.result + 8)

        return cycles

    def _product_cycles(self, group: Group, s: CpuSchedule, units: int) -> tuple[float, ...]:
        """The busiest thread's cycles, the bytes that it streams, and those that it waits for."""
        (rows, cols, depth), tile = map(size, self.axes(s)), self._tile_bytes(s)
        cache, others = RESIDENT * self.device.cache_bytes, size(group.axes) // rows // cols
        terms = size(group.reduced) * self.costs(group, s).taken
        steps = terms / depth * count(depth, s.k)
        work, turns = busiest(self._tile_cycles(group, s), (rows, s.m), (cols, s.n), others, units)
        m, n, across = min(s.m, rows), min(s.n, cols), count(cols, s.n)
        weights = tile * terms / min(s.k, depth)
        weights *= min(turns, across) if others == 1 and across * weights < cache / 2 else turns
        strip, results = self._left_bytes * m / rows / others, self._result_bytes / size(group.axes)
        stays = strip + 2 * tile + m * n * (results + 4 * (steps > 1)) < cache
        lefts = strip * (count(turns, across) if stays else turns)
        stored = turns * m * n * results * (1 + 32 / n * (n < cols))
        sums = turns * m * n * 8 * (steps - 1) * (4 * m * n + 2 * tile > cache)
        return work, weights + lefts + stored + sums, tile

    def _winograd_cycles(self, group: Group, s: CpuSchedule, units: int) -> tuple[float, ...]:
        patches, cols = self._patch_count(s.winograd), size(self.axes(s)[1])
        points, results, panel = (s.winograd + 2) ** 2, s.winograd**2, s.panel[0]
        out, micro = self.costs(group, s).result, tile_of(s, self.device)
        slow = _slowness(micro, is_listed=not is_fixed(self.axes(s)[0]))

        def block(height: int, breadth: int) -> float:
            inward = height * points * (6 * s.k / self.width + 8)
            sums = micro_cycles(height, panel, micro, self.width) * s.k * slow
            sums += height * (2 * panel / self.width + 2) + 60
            outward = height * (points * 3 * panel / self.width + results * (panel * out + 8) + 40)
            return inward + count(breadth, panel) * (points * sums + outward)

        work, turns = busiest(block, (patches, s.m), (cols, s.n), 1, units)
        m, n, cache = min(s.m, patches), min(s.n, cols), RESIDENT * self.device.cache_bytes
        inputs, sums, weights = (4 * points * x for x in (m * s.k, m * panel, n * s.k))
        stays = inputs + sums + weights * count(cols, s.n) < cache
        spilled = min(max((inputs + sums) / cache - 0.7, 0), 1) * (inputs * (1 + n / panel) + sums)
        moved = m * (1.5 * self._left_bytes + self._result_bytes * n / cols) / patches + spilled
        weights *= min(turns, count(cols, s.n)) if stays else turns
        return work, weights + turns * moved, 4 * s.k * panel

    def neighbours(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        if not schedule.panel:
            return super().neighbours(schedule)
        tilings = self._patches(schedule.winograd) if schedule.winograd else None
        others = dict.fromkeys(tilings or self._packed_tilings(replace(schedule, threaded=True)))

        def distance(other: CpuSchedule) -> int:
            return sum(getattr(other, x) != getattr(schedule, x) for x in ("m", "n", "k"))

        near = [each for each in others if distance(each) == 1]
        reshaped = (each for each in others if each.micro != schedule.micro)
        near += sorted(reshaped, key=self.estimate)[:_KEPT]
        return [*near, *(x for x in self.common_neighbours(schedule) if x.split == 1)]


def _slowness(micro: tuple[int, int], is_listed: bool) -> float:
    """A tall register tile reads many streams. Listed rows also take a register each."""
    return 1 + max(micro[0] - 6, 0) * (0.04 if is_listed and micro[0] > 8 else 0.008)


def busiest(
    block: Callable[[int, int], float],
    rows: tuple[int, int],
    cols: tuple[int, int],
    others: int,
    units: int,
) -> tuple[float, int]:
    """A thread's most cycles and blocks. The sides are each a length and its tile."""
    heights, breadths = ([(tile, whole // tile), (whole % tile, 1)] for whole, tile in (rows, cols))
    kinds = [
        (block(height, breadth), down * along)
        for (height, down), (breadth, along) in itertools.product(heights, breadths)
        if height and breadth and down and along
    ]
    total = others * sum(cycles * number for cycles, number in kinds)
    blocks, longest = others * sum(number for _, number in kinds), max(kinds)[0]
    turns = count(blocks, units)
    most = min(turns * longest, total / units + longest * (1 - 1 / units))
    return most + 0.05 * longest * (units > 1), turns  # a thread may lag
