"""Schedules for a product with few columns, and what each is expected to cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.lower.schedule import Schedule
from einsmith.plan.contraction import Contraction
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points
from einsmith.targets.access import main_read, positions, stride
from einsmith.targets.gpu.machine import (
    LATENCY,
    LAUNCH,
    MOST_REGISTERS,
    clock,
    resident_blocks,
    scaled,
    tiles,
)
from einsmith.targets.hopper.skinny.emit import MOST_RUN

MOST_COLUMNS = 32
_PLAIN_LOSS = 1.12
"""Against the copy engine, where there is nothing to unpack."""


class SkinnySpace:
    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.group, self.device, self.products = group, device, len(found.products)
        is_turned = points(found.rows) < points(found.cols)
        self.rows, self.cols = (found.cols, found.rows) if is_turned else (found.rows, found.cols)
        sides = found.products[0].a, found.products[0].b
        long, short = sides[::-1] if is_turned else sides
        self.work, self.bytes = min(operations(long), 12) / 1.5, traffic(group)
        reads = [read for side in (long, short) if (read := main_read(side))]
        self.is_contiguous = all(stride(read, group.reduced[-1]) in (0, 1) for read in reads)

    def candidates(self) -> list[Schedule]:
        group, columns = self.group, points(self.cols)
        if columns > MOST_COLUMNS or not self.is_contiguous:
            return []
        base = Schedule(
            "contract",
            positions(self.rows, group.axes),
            positions(self.cols, group.axes),
            positions(group.reduced, group.reduced),
            n=16 if columns <= 16 else 32,
            overlap=True,
        )
        found = [
            replace(base, m=m, k=4 * run * warps, warps=warps, stages=stages)
            for m, run, warps, stages in itertools.product(
                (16, 32, 64), (8, 16, 32), (2, 4, 8, 16), (1, 2)
            )
        ]
        return sorted((s for s in found if math.isfinite(self.estimate(s))), key=self.estimate)[:24]

    def estimate(self, s: Schedule) -> float:
        device, group, run = self.device, self.group, s.k // (4 * s.warps)
        registers = (
            40
            + s.m * s.n * self.products / 32
            + run * (s.n / 16 * s.stages + 0.5 + s.m / (48 if self.work else 16))
        )
        shared = 4 * self.products * s.warps * s.m * (s.n + 1)
        resident = resident_blocks(device, s.warps, registers, shared)
        if (
            not resident
            or registers > MOST_REGISTERS
            or not 4 <= run <= MOST_RUN
            or s.m * s.n > 4096
        ):
            return math.inf
        batch = points(group.axes) // max(points(self.rows) * points(self.cols), 1)
        blocks = batch * tiles(points(self.rows), s.m) * s.split
        turns, steps = (
            tiles(blocks, device.units),
            tiles(tiles(points(group.reduced), s.k), s.split),
        )
        warps = min(resident, turns) * s.warps
        # A packed word's terms come in one read only where the run is long.
        reading = 16 / run * (self.work > 0)
        cycles = s.k * self.products * (s.m * (self.work + reading + s.n / 32) / 128 + s.n * 2 / 48)
        computing = turns * steps * cycles / clock(device) * (1 + 3 / warps)
        waiting = tiles(turns, resident) * steps * LATENCY / (1 + s.stages)
        moving = self.bytes / device.bandwidth * (1 if self.work else _PLAIN_LOSS)
        total = (computing**3 + waiting**3 + moving**3) ** (1 / 3) + LAUNCH + LATENCY
        return float(total + 2 * LATENCY * (s.split > 1))

    def neighbours(self, s: Schedule) -> list[Schedule]:
        near = [*scaled(s, "m", "k", "split"), replace(s, stages=3 - s.stages)]
        near += [replace(each, k=s.k * each.warps // s.warps) for each in scaled(s, "warps")]
        return [each for each in near if self.estimate(each) < 3 * self.estimate(s)]
