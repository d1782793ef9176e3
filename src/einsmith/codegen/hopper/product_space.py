"""Hopper's tiles, teams and clusters for a contraction, and what each is expected to cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.boxed_products import BoxedProducts
from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, powers, scaled, tiles
from einsmith.codegen.gpu.product_layout import ProductLayout
from einsmith.codegen.gpu.product_work import ProductWork
from einsmith.codegen.gpu.vector_cost import VectorCost
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.codegen.hopper.budget import (
    GROUP_WARPS,
    OTHER_REGISTERS,
    REGISTERS,
    SLAB,
    float8_piece,
    ring_room,
    slowest,
    widest_product,
)
from einsmith.codegen.hopper.schedule import HopperSchedule
from einsmith.devices.device import Device
from einsmith.plan.contraction import Contraction
from einsmith.plan.group import Group
from einsmith.plan.roofline import rate

_GROUPINGS = ((1, False), (2, False), (3, False), (1, True))
"""Warp groups on one tile, and whether a second team takes every other tile."""
_COLUMNS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
_MOST_STAGES = 8
_BAND = 8

# Fitted to an H100. A multiprocessor's bytes a cycle from the second-level cache.
INTAKE = 42.7
# Its cycles for a result's operation, for each way of storing one, and for a step.
OPERATION = 0.00609
BOXED_STORE = 0.033
RAGGED_STORE = 0.557
SCATTERED_STORE = 0.5
STEP_CYCLES = 19.4
# Ratios.
MULTIPLYING = 0.95
NARROW_COLUMNS = 9.33
PROMOTION = 1.0
SHARED_GAIN = 0.193
SHORT_ROWS = 0.107
EXPOSED = 0.248
REREADING = 0.15
MOVING = 0.917
COPYING = 2.41
# Loads' latencies.
WAITING = 0.666
ENDING = 0.0577
START = 0.568
HANDING_OVER = 12.0


class HopperProducts(BoxedProducts[HopperSchedule]):
    """The mappings and pre-passes under which TMA feeds every operand."""

    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.work = ProductWork(group, device, found)
        super().__init__(
            found, VectorSpace(group, device, VectorCost(group, device), HopperSchedule), self.work
        )

    def candidates(self) -> list[HopperSchedule]:
        return [s for s in self._tiled() if math.isfinite(self.estimate(s))]

    def _variants(self, structure: HopperSchedule) -> Iterator[HopperSchedule]:
        for s in super()._variants(structure):
            needs_depth = self.instruction.needs_contiguous_depth
            feeds = self._layout(s).feeds
            if all(f.is_boxed and not f.work and not (f.is_across and needs_depth) for f in feeds):
                yield replace(s, unroll=1)

    def _probes(self, structure: HopperSchedule) -> Iterator[HopperSchedule]:
        k = min(
            self._depths(structure), key=lambda k: tiles(self._layout(structure).depth, k) * (k + 8)
        )
        for m, n, warps in ((64, 64, 4), (128, 64, 8), (128, 128, 8), (128, 256, 8)):
            yield replace(self._resized(structure, m, n, k), warps=warps, stages=3)

    def _depths(self, s: HopperSchedule) -> list[int]:
        itemsize = self.dtype.itemsize
        return powers(32 // itemsize, 256 // itemsize, self._layout(s).depth)[-3:]

    def _shapes(self, s: HopperSchedule) -> Iterator[HopperSchedule]:
        """Every arrangement of warp groups, with each tile that its registers hold."""
        layout = self._layout(s)
        rows, cols = math.prod(layout.rows), math.prod(layout.cols)
        widest = next((n for n in _COLUMNS if n >= cols), _COLUMNS[-1])
        for (groups, alternate), slabs, n in itertools.product(_GROUPINGS, (1, 2, 3, 4), _COLUMNS):
            m = SLAB * groups * slabs
            is_ragged_box = (s.row_box and m & (m - 1)) or (s.col_box and n & (n - 1))
            if (
                m > min(256, 2 * max(rows, 32))
                or n > max(widest, 64 * bool(s.col_box))
                or is_ragged_box
            ):
                continue
            shape = replace(
                self._resized(s, m, n, s.k), warps=GROUP_WARPS * groups, alternate=alternate
            )
            if self._has_registers(shape):
                yield shape

    def _has_registers(self, s: HopperSchedule) -> bool:
        held = s.m * s.n * len(self.found.products) // (32 * s.warps)
        held += float8_piece(s.n) // 2 * self.work.promotes
        is_narrow = s.n <= widest_product(_consumers(s))
        return is_narrow and held + OTHER_REGISTERS <= REGISTERS[_consumers(s)][1]

    def _sized(self, structure: HopperSchedule) -> Iterator[HopperSchedule]:
        layout, units = self._layout(structure), self.device.units
        for shape, k in itertools.product(self._shapes(structure), self._depths(structure)):
            tile = self._filled(replace(shape, k=k))
            yield from self._orders(tile)
            if not tile.alternate and layout.blocks(tile) > units and layout.steps(tile) >= 16:
                yield from self._orders(replace(tile, stream=True))
            parts = min(units // layout.blocks(tile), layout.steps(tile) // 4, 64)
            if parts > 1 and not tile.alternate:
                yield self._filled(replace(tile, split=parts))

    def _filled(self, s: HopperSchedule) -> HopperSchedule:
        """With as many stages as fit and can be used."""
        layout = self._layout(s)
        steps = layout.steps(s) * tiles(layout.blocks(s), self.device.units)
        return replace(s, stages=max(min(self._room(s), steps, _MOST_STAGES), 2))

    def _room(self, s: HopperSchedule) -> int:
        return int(ring_room(self.device, _consumers(s)) // sum(self._fetches(s)))

    def _orders(self, s: HopperSchedule) -> Iterator[HopperSchedule]:
        """Alone, and in clusters where neighbouring tiles pair off down a band or along a row."""
        rows, cols = self._layout(s).grid(s)
        is_large = self._layout(s).blocks(s) > 2 * self.device.units and min(rows, cols) >= _BAND
        yield replace(s, swizzle=_BAND if is_large else 1, cluster=1)
        if rows % 2 == 0:
            band = math.gcd(rows, _BAND * 2 if s.m < s.n else _BAND) if cols > 1 else 1
            yield replace(s, swizzle=band, cluster=2)
        if cols % 2 == 0 and (rows % 2 or s.m > s.n):
            yield replace(s, swizzle=1, cluster=2)

    def _fetches(self, s: HopperSchedule) -> tuple[float, float]:
        """A step's bytes for the rows' side and for the columns'."""
        feeds = self._layout(s).feeds
        row, col = (sum(f.itemsize for f in feeds if f.is_row is side) for side in (True, False))
        return row * s.m * s.k, col * s.n * s.k

    def _seconds(self, s: HopperSchedule, layout: ProductLayout) -> float:
        device, work = self.device, self.work
        if _consumers(s) not in REGISTERS or not self._has_registers(s) or s.stages > self._room(s):
            return math.inf
        turns = tiles(layout.blocks(s), device.units)
        main = layout.steps(s) * self._step(s, layout)
        store = BOXED_STORE if layout.is_store_aligned or s.split > 1 else RAGGED_STORE
        store = SCATTERED_STORE if layout.store_dim is None else store
        cycles = s.m * s.n * (work.epilogue * OPERATION + store)
        ending = cycles / clock(device) + ENDING * LATENCY
        main += self._rereading(s, layout) / turns
        if s.alternate:
            busy = main + ending + (turns - 1) * max(main + EXPOSED * ending, (main + ending) / 2)
        elif s.stream:
            waves = max(layout.blocks(s) / device.units, 1)
            busy = waves * main + turns * ending + HANDING_OVER * LATENCY
        else:
            busy = turns * (main + ending)
        moving = MOVING * work.bytes / device.bandwidth
        return slowest(busy, moving) + LAUNCH + START * LATENCY + COPYING * work.passes(s, layout)

    def _rereading(self, s: HopperSchedule, layout: ProductLayout) -> float:
        """The time to fetch again what one round of tiles leaves no room for in the cache."""
        device, (rows, cols) = self.device, layout.grid(s)
        row, col = (each * layout.steps(s) * s.split for each in self._fetches(s))
        band = min(max(s.swizzle, device.units / cols), rows)
        again = 0.0
        if col * cols > device.cache_bytes:
            again += col * cols * (math.ceil(rows / band) - 1)
        if row * band > device.cache_bytes:
            again += row * rows * max(band * cols / device.units - 1, 0)
        return REREADING * layout.batch * again / device.bandwidth

    def _step(self, s: HopperSchedule, layout: ProductLayout) -> float:
        device, work = self.device, self.work
        operations = 2 * s.m * s.n * s.k * work.products * device.units
        multiplying = MULTIPLYING * operations / rate(self.instruction, self.dtype, device)
        # Each wgmma reads its left operand from shared memory, which a narrow one cannot hide.
        multiplying *= 1 + NARROW_COLUMNS / (float8_piece(s.n) if work.promotes else s.n)
        if work.promotes:
            multiplying *= (
                PROMOTION * (1 if s.warps > GROUP_WARPS else 1.5) * max(128 / s.k, 1) ** 0.5
            )
        row, col = self._fetches(s)
        is_across = s.swizzle == 1 and layout.grid(s)[1] > 1
        saved = SHARED_GAIN * (row if is_across else col) * (s.cluster > 1)
        narrow = 1 + SHORT_ROWS * max(128 / (s.k * self.dtype.itemsize) - 1, 0)
        fetching = (row + col - saved) * narrow / INTAKE / clock(device)
        # A slot is given back only once the next step is under way, but for float8.
        ahead = s.stages - 1 if work.promotes else s.stages - 1.7
        waiting = WAITING * LATENCY / ahead
        return slowest(multiplying, fetching, waiting) + STEP_CYCLES / clock(device)

    def _near(self, s: HopperSchedule) -> list[HopperSchedule]:
        shapes = [
            self._filled(shape)
            for shape in self._shapes(s)
            if 0.45 <= shape.m / s.m <= 2.2 and 0.45 <= shape.n / s.n <= 2.2
        ]
        near = [order for shape in shapes for order in self._orders(shape)]
        near = sorted(near, key=self.estimate)[:16]
        near += [
            self._filled(each) for each in scaled(s, "k", "split") if each.k in self._depths(s)
        ]
        near += [replace(s, stages=stages) for stages in range(max(s.stages - 2, 2), s.stages + 2)]
        near += [
            *self._orders(s),
            *scaled(s, "swizzle"),
            replace(s, overlap=not s.overlap),
            replace(s, stream=not s.stream),
        ]
        return near


def _consumers(s: HopperSchedule) -> int:
    return s.warps // GROUP_WARPS * (1 + s.alternate)
