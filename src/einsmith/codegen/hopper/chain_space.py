"""Hopper's schedules for a chain, and what each is expected to cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import cached_property

from einsmith.codegen.gpu.chain_work import MatrixChainWork
from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, tiles
from einsmith.codegen.hopper.budget import (
    COLUMN_REGISTERS,
    COLUMN_SLOTS,
    GROUP_WARPS,
    OTHER_REGISTERS,
    REGISTERS,
    SLAB,
    column_slot_bytes,
    ring_room,
    slowest,
    widest_product,
)
from einsmith.codegen.hopper.schedule import HopperSchedule
from einsmith.ir.expr import Fold, Read, ceil_pow2
from einsmith.ir.walk import find, walk
from einsmith.plan.group import points

_GROUPINGS = ((1, 1), (2, 1), (3, 1), (2, 2))
"""Warp groups, and the slabs of rows in each."""
_DEPTHS = (32, 64, 96, 128, 160, 192, 256)

# Fitted to an H100. Ratios: to the matrix unit's peak time, and the share of the shorter of that
# and the vector work that is not hidden.
MULTIPLYING = 0.973
NARROW_DEPTH = 9.23
VECTOR = 1.12
EXPOSED = 0.424
EXPOSED_IF_DELAYED = 0.083
EXPOSED_WITH_TWO_SCORES = 0.15
# A multiprocessor's cycles for a step, and a tile's ending in loads' latencies.
STEP_CYCLES = 61.4
ENDING = 0.248


class HopperChains(MatrixChainWork):
    @cached_property
    def reuses_operands(self) -> bool:
        """Whether the second products read only tiles that the scores have loaded."""
        scores = (product.b for product in self.found.scores.values() if product)
        loaded = {read.tensor for read in find(Read, *scores)}
        seconds = find(Read, *(product.b for product in self.found.wide.values()))
        return bool(seconds) and all(read.tensor in loaded for read in seconds)

    @cached_property
    def step_reads(self) -> list[Read]:
        """What a step reads beside its products' operands."""
        found, reduced = self.found, set(self.group.reduced)
        values = [*(fold.body for fold in found.narrow), *(each.a for each in found.wide.values())]
        own = walk(*values, stop=lambda node: isinstance(node, Fold))
        return [node for node in own if isinstance(node, Read) and node.free & reduced]

    @cached_property
    def column_bytes(self) -> int:
        """Of the reads that have one value for each column of the scores."""
        reads = (read for read in self.step_reads if read.free.isdisjoint(self.found.rows[-1:]))
        return sum(max(read.dtype.itemsize, 4) for read in reads)

    def _fits(self, s: HopperSchedule) -> bool:
        groups, seconds, scores = (
            s.warps // GROUP_WARPS,
            len(self.found.wide),
            len(self.found.scores),
        )
        live = scores + 0.5 * s.delay * seconds
        if scores > 1:  # one score dies as it is read, which leaves room for what else is read
            live += sum(not read.free.isdisjoint(self.found.rows[-1:]) for read in self.step_reads)
            live += len(self.found.narrow)
        registers = s.m * (s.n * seconds + s.k * live) / (32 * s.warps) + OTHER_REGISTERS
        limits = COLUMN_REGISTERS if self.column_bytes else REGISTERS
        streamed = self.held + s.n * seconds * (not self.reuses_operands)
        shared = self.itemsize * (s.m * self.held + s.stages * s.k * streamed)
        shared += column_slot_bytes(s.k * self.column_bytes) * COLUMN_SLOTS
        # A late product holds on to a second slot, and a third must be on its way.
        has_slots = s.stages > 2 or not (s.delay and self.reuses_operands)
        if groups not in limits or registers > limits[groups][1] or not has_slots:
            return False
        return shared <= ring_room(self.device, groups) and s.k <= widest_product(groups)

    def candidates(self) -> list[HopperSchedule]:
        group, found = self.group, []
        n = min(max(ceil_pow2(points(group.wide)), 16), 256) if group.wide else 1
        for structure, (groups, slabs), k in itertools.product(
            self.structures(HopperSchedule), _GROUPINGS, _DEPTHS
        ):
            if k < 2 * max(points(group.reduced), 32):
                s = replace(
                    structure,
                    m=SLAB * groups * slabs,
                    n=n,
                    k=k,
                    warps=GROUP_WARPS * groups,
                    peel=True,
                    tma="all",
                    overlap=True,
                    alternate=groups > 1,
                )
                for delay, stages in itertools.product({False, bool(group.wide)}, (2, 3, 4)):
                    found.append(replace(s, delay=delay, stages=stages))
        return sorted((s for s in found if math.isfinite(self.estimate(s))), key=self.estimate)[:40]

    def estimate(self, s: HopperSchedule) -> float:
        device, groups = self.device, s.warps // GROUP_WARPS
        wide = s.n * len(self.found.wide)
        if not self._fits(s):
            return math.inf
        multiplying = 2 * s.m * s.k * (self.depth + wide) * device.units / self.rate
        multiplying *= MULTIPLYING * (1 + NARROW_DEPTH / s.k)
        vector = VECTOR * s.m * (s.k * self.work + wide + 100) / 128 / clock(device)
        is_delayed = s.delay or not wide
        prompt = EXPOSED if len(self.found.scores) < 2 else EXPOSED_WITH_TWO_SCORES
        exposed = min((EXPOSED_IF_DELAYED if is_delayed else prompt) + 0.6 * (groups == 1), 1)
        step = max(multiplying, vector) + exposed * min(multiplying, vector)
        step += STEP_CYCLES / clock(device) * (1 + 0.1 / s.stages)
        if self.has_few_rows:
            step = max(step, self.streaming(self.itemsize * s.k * (self.depth + wide)))
        # A mask's edge cuts more tiles where they do not line up with the rows'.
        steps = self.steps(s) + 0.5 * self.edges * bool(s.m % s.k)
        busy = tiles(self.blocks(s), device.units) * (steps * step + ENDING * LATENCY)
        return slowest(busy, self.bytes / device.bandwidth) + LAUNCH + LATENCY

    def neighbours(self, s: HopperSchedule) -> list[HopperSchedule]:
        near = [replace(s, alternate=not s.alternate), replace(s, cluster=3 - s.cluster)]
        near += [replace(s, peel=not s.peel), replace(s, overlap=not s.overlap)]
        near += [replace(s, delay=not s.delay)] * bool(self.group.wide)
        near += [replace(s, stages=stages) for stages in (s.stages - 1, s.stages + 1) if stages > 1]
        near += [
            replace(s, k=k) for k in (s.k - 32, s.k - 16, s.k + 16, s.k + 32) if 32 <= k <= 256
        ]
        near += [
            replace(s, m=SLAB * groups * slabs, warps=GROUP_WARPS * groups)
            for groups, slabs in _GROUPINGS
        ]
        return [each for each in near if self.estimate(each) < 2 * self.estimate(s)]
