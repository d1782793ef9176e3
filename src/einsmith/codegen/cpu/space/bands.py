"""A product with its stencil tail: how many rows a band has, and how many channels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.access import accesses, stride, weight
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.model import count, size
from einsmith.codegen.cpu.space.packed import RESIDENT, PackedSpace, busiest, constant_sides
from einsmith.codegen.cpu.space.product import is_product
from einsmith.codegen.cpu.space.sweep import outer_reads
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.ir.constants import is_constant
from einsmith.plan.bundles import Bundle
from einsmith.plan.cost import operations
from einsmith.plan.group import Group
from einsmith.plan.stencil_tails import StencilTail

_KEPT = 8
_STRIP = 4
"""The register tiles in a strip of a long band."""


def band_space_for(bundle: Bundle, device: Device) -> BandSpace | None:
    tail = bundle.tail
    if not isinstance(tail, StencilTail) or not is_product(tail.product, device):
        return None
    results = accesses(tail.reader)[: len(tail.reader.writes)]
    is_along = all(stride(each, tail.channel) == 1 for each in results)
    return BandSpace(tail, device) if is_along and constant_sides(tail.unstored) else None


class BandSpace(PackedSpace):
    def __init__(self, tail: StencilTail, device: Device) -> None:
        super().__init__(tail.unstored, device)
        self._tail, reader = tail, tail.reader
        around = [*accesses(reader)[: len(reader.writes)], *outer_reads(*reader.expressions)]
        self._moved = sum(weight(each) for each in around if not is_constant(each))
        taps = size(reader.reduced) * (1 if tail.weights else 1.5)
        self._window_cycles = max((taps + operations(*reader.expressions)) / 2 + 2, 5)

    def candidates(self) -> list[CpuSchedule]:
        whole = (base for base in self._bases() if len(base.depth) == len(self.group.reduced))
        found = sorted((each for base in whole for each in self._bands(base)), key=self.estimate)
        return self.with_threads(found[:_KEPT])

    def _bands(self, base: CpuSchedule) -> Iterator[CpuSchedule]:
        tail, cols = self._tail, self.axes(base)[1]
        height, width = size([tail.down.pixel]), size([tail.along.source])
        bands = {count(height, parts) for parts in (1, 2, 4, 7, 8, 14, 16, 28, 32, 56, height)}
        for micro in self._shapes(base, height * width, size(cols)):
            panel, word, depths = self._panels(base, micro)
            widths = self._cuts(cols, panel, panel, 2 * panel, 256)
            for band, n in itertools.product(sorted(bands), sorted(widths)):
                pixels = tail.rows_for(band) * width
                m = round_up(pixels, micro[0] * (_STRIP if pixels > 8 * micro[0] else 1))
                if m * n * self.itemsize <= RESIDENT * self.device.cache_bytes:
                    tile = replace(base, m=m, n=n, k=max(depths), micro=micro, panel=(panel, word))
                    yield replace(tile, band=band, bundled=True)

    def _product_cycles(self, group: Group, s: CpuSchedule, units: int) -> tuple[float, ...]:
        tail, product, cols = self._tail, self._tile_cycles(group, s), size([self._tail.channel])
        height, length = size([tail.down.pixel]), size([tail.along.pixel])
        pixels = tail.rows_for(s.band) * size([tail.along.source])
        images, n = size(own for _, own in tail.shared[:-1]), min(s.n, cols)
        held = pixels * s.n * self.itemsize
        waiting = 1.5 * (held > self.device.local_bytes) + 4 * (held > self.device.cache_bytes / 3)

        def block(rows: int, channels: int) -> float:
            vectors = count(channels, self.width)
            windows = rows * (length * self._window_cycles + 15) + 2 * size(tail.reader.reduced)
            return product(pixels, channels) + vectors * (windows + pixels * waiting)

        work, turns = busiest(block, (height, s.band), (cols, s.n), images, units)
        across, tile = count(cols, s.n), size(group.reduced) * n * self._stored.itemsize
        lefts = self._left_bytes * pixels / size(self._sides.rows) * count(turns, across)
        stored = turns * self._moved * s.band / height / images * n / cols
        return work, min(turns, across) * tile + lefts + stored * (1 + 16 / n * (n < cols)), tile

    def neighbours(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        others = self._bands(replace(schedule, threaded=True))
        near = (each for each in others if each.band == schedule.band or each.n == schedule.n)
        return sorted((each for each in near if each != schedule), key=self.estimate)[: 2 * _KEPT]
