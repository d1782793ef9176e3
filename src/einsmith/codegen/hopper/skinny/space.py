"""Schedules for a product with few columns, and what each is expected to cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from einsmith.codegen.access import main_read, positions, stride
from einsmith.codegen.gpu.machine import (
    LATENCY,
    LAUNCH,
    MOST_REGISTERS,
    clock,
    resident_blocks,
    scaled,
    tiles,
)
from einsmith.codegen.hopper.budget import slowest
from einsmith.codegen.hopper.skinny.emit import MOST_POINTS, MOST_RUN
from einsmith.codegen.hopper.skinny.schedule import SkinnySchedule
from einsmith.devices.device import Device
from einsmith.plan.contraction import Contraction
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points

MOST_COLUMNS = 32

# Fitted to an H100. A multiprocessor's cycles for an operation on a term of the long side, for a
# read of that side, and for a term of the short one.
OPERATION = 0.00518
READ = 0.34
SHORT_TERM = 0.0365
# The warps at which half of the issue slots are used; a step's and the ending's waits, in loads'
# latencies; and the loss against TMA where there is nothing to unpack.
HALF_BUSY = 3.54
WAITING = 1.09
ENDING = 0.102
MOVING = 1.08


class SkinnySpace:
    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.group, self.device, self.products = group, device, len(found.products)
        is_transposed = points(found.rows) < points(found.cols)
        self.rows, self.cols = (
            (found.cols, found.rows) if is_transposed else (found.rows, found.cols)
        )
        sides = found.products[0].a, found.products[0].b
        long, short = sides[::-1] if is_transposed else sides
        self.work, self.bytes = min(operations(long), 12) / 1.5, traffic(group)
        reads = [read for side in (long, short) if (read := main_read(side))]
        self.is_contiguous = all(stride(read, group.reduced[-1]) in (0, 1) for read in reads)
        indices = (index.free for read in reads for index in read.indices)
        self.slides = any(
            not (own.isdisjoint(group.reduced) or own.isdisjoint(group.axes)) for own in indices
        )

    def candidates(self) -> list[SkinnySchedule]:
        group, columns = self.group, points(self.cols)
        if columns > MOST_COLUMNS or self.slides or not self.is_contiguous:
            return []
        base = SkinnySchedule(
            "contract",
            positions(self.rows, group.axes),
            positions(self.cols, group.axes),
            positions(group.reduced, group.reduced),
            n=16 if columns <= 16 else 32,
            instruction="mma",
            overlap=True,
        )
        found = [
            replace(base, m=m, k=4 * run * warps, warps=warps, stages=stages)
            for m, run, warps, stages in itertools.product(
                (16, 32, 64), (8, 16, 32), (2, 4, 8, 16), (1, 2)
            )
        ]
        return sorted((s for s in found if math.isfinite(self.estimate(s))), key=self.estimate)[:24]

    def estimate(self, s: SkinnySchedule) -> float:
        device, group, run = self.device, self.group, s.k // (4 * s.warps)
        ahead = s.n / 16 * s.stages + 0.5 + s.m / (48 if self.work else 16)
        registers = 56 + s.m * s.n * self.products / 32 + run * ahead
        shared = 4 * self.products * s.warps * s.m * (s.n + 1)
        resident = resident_blocks(device, s.warps, registers, shared)
        fits = resident and registers <= MOST_REGISTERS and s.m * s.n <= MOST_POINTS
        if self.slides or not fits or not 4 <= run <= MOST_RUN:
            return math.inf
        batch = points(group.axes) // max(points(self.rows) * points(self.cols), 1)
        turns = tiles(batch * tiles(points(self.rows), s.m) * s.split, device.units)
        steps = tiles(tiles(points(group.reduced), s.k), s.split)
        # A packed word's terms come in one read only where the run is long.
        each = OPERATION * (self.work + s.n / 32) + READ / run * (self.work > 0)
        cycles = turns * steps * s.k * self.products * (s.m * each + s.n * SHORT_TERM)
        computing = cycles / clock(device) * (1 + HALF_BUSY / (min(resident, turns) * s.warps))
        waiting = tiles(turns, resident) * steps * WAITING * LATENCY / (1 + s.stages)
        ending = LATENCY * (1 + ENDING * s.warps * s.m / 64 + 3 * (s.split > 1))
        return slowest(computing, waiting, MOVING * self.bytes / device.bandwidth) + LAUNCH + ending

    def neighbours(self, s: SkinnySchedule) -> list[SkinnySchedule]:
        near = [*scaled(s, "m", "k", "split"), replace(s, stages=3 - s.stages)]
        near += [replace(each, k=s.k * each.warps // s.warps) for each in scaled(s, "warps")]
        return [each for each in near if self.estimate(each) < 3 * self.estimate(s)]
