"""Schedules for a chain on a GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.chain_work import MatrixChainWork
from einsmith.codegen.gpu.machine import (
    LATENCY,
    LAUNCH,
    MOST_REGISTERS,
    clock,
    powers,
    resident_blocks,
    scaled,
    tiles,
)
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.devices.device import Device
from einsmith.plan.chain import Chain
from einsmith.plan.distances import distances_of
from einsmith.plan.group import Group, points
from einsmith.plan.states import state_of

_GATHERING = 1.6
"""Triton does not pipeline the loads of a paged cache. Measured on an H200."""
_MOST_SINGLE_ROWS, _SINGLE_BLOCKS = 4, 8
"""The rows that may each have blocks of their own, and such blocks for each multiprocessor."""
_FORWARD, _IN_STEP = 1.2, 1.15
"""For one score and a second product, to agree with times on an H200."""
_DEEP_FMAS = 4.5
"""Measured on an H200, for scores without a matrix unit that take a loop of their own."""
_DISTANCES = 3.5
"""Measured on an H200: each term of a distance loads both of its operands."""
_UNALIGNED = 2
"""Triton does not pipeline the loads of operands whose rows are not aligned."""
_TILED_CYCLES, _LOOSE_CYCLES = 0.05, 0.25
"""A multiprocessor's for each score's mask or bias: for an aligned byte, and any other element."""


class TritonChains(MatrixChainWork):
    def __init__(self, group: Group, device: Device, found: Chain) -> None:
        super().__init__(group, device, found)
        self._has_distances = bool(distances_of(found))
        # Triton's pass for AMD fails to pipeline a chain's loads unless a matrix unit takes them.
        has_unit = self.is_fast or "mfma" in device.features
        self.most_stages = 5 if device.target != "rocm" or has_unit else 1

    def candidates(self) -> list[TritonSchedule]:
        group, features = self.group, self.device.features
        widths = (
            powers(16, 256, points(group.wide))[-3 if self.found.scores else 0 :]
            if group.wide
            else [1]
        )
        found = []
        for structure, staged in itertools.product(self.structures(TritonSchedule), self.stagings):
            rows = points(group.axes[at] for at in structure.rows)
            base = replace(
                structure,
                staged=staged,
                peel=self.edges < 2,
                tma="all" * ("tma" in features and self.is_fast),
                overlap="pdl" in features,
            )
            sizes = powers(16, 256, rows), widths, powers(32, 256, points(group.reduced))
            for m, n, k, stages in itertools.product(*sizes, (1, 2, 3, 4)[: self.most_stages]):
                for warps in {4, min(max(m // 16, 4), 16), 4 if self.is_fast else 8}:
                    found += self.splits(replace(base, m=m, n=n, k=k, warps=warps, stages=stages))
        return [*sorted(found, key=self.estimate)[:60], *self._single_rows()]

    def _single_rows(self) -> Iterator[TritonSchedule]:
        """Without a matrix unit, a tile of 16 rows would mostly be padding."""
        group, units = self.group, self.device.units
        is_served = all(self.found.scores.values()) and self.found.scores and group.wide
        if self.is_fast or not is_served or points(self.found.rows) > _MOST_SINGLE_ROWS:
            return
        n = powers(16, 256, points(group.wide))[-1]
        base = replace(self.structures(TritonSchedule)[0], rows=(), n=n)
        for k in (16, 32, 64):
            s = replace(base, k=k, overlap="pdl" in self.device.features)
            parts = min(_SINGLE_BLOCKS * units // self.blocks(s), int(self.steps(s)) // 2, 128)
            yield replace(s, split=max(parts, 1) if state_of(group) else 1)

    def _single_row_seconds(self, s: TritonSchedule) -> float:
        """Each step waits for its keys, and then for its values."""
        device, blocks, terms = self.device, self.blocks(s), s.k * (self.held + s.n)
        registers = 40 + terms * self.itemsize / 4 / (s.warps * device.warp)
        if not (resident := resident_blocks(device, s.warps, registers, 0)):
            return 1
        waiting = tiles(blocks, device.units * resident) * self.steps(s) * 3 * LATENCY
        fetching = self.streaming(
            tiles(blocks, device.units) * self.steps(s) * terms * self.itemsize
        )
        # Deep steps fold across their warps less often.
        main = max(math.hypot(waiting, fetching), self.bytes / device.bandwidth) * (1 + 4 / s.k)
        return main * max(registers / MOST_REGISTERS, 1) ** 4 + LAUNCH + self.merging(s)

    def estimate(self, s: TritonSchedule) -> float:
        if s.m == 1:
            return self._single_row_seconds(s)
        device, threads = self.device, s.warps * self.device.warp
        wide = s.n * len(self.found.wide)
        held = s.m * (wide + s.k * (len(self.found.scores) + 0.25)) / threads
        registers = 36 + held * (1 if self.is_fast else 3)
        shared = self.itemsize * (s.m * self.held + s.stages * s.k * (self.held + wide))
        resident = resident_blocks(device, s.warps, registers, shared)
        if not resident:
            return 1 + shared * 1e-9  # nothing fits, as far as the model knows: the smallest first
        turns = tiles(self.blocks(s), device.units)
        together = min(resident, turns)
        multiplying = 2 * s.m * s.k * (self.depth + wide) * device.units / self.rate
        multiplying *= (1 + 12 / s.k) * (1 if s.m >= 64 and self.is_fast else 2)
        vector = (s.m * (s.k * self.work + wide + 100) / 128 + 60) / clock(device)
        fetching = (
            self.itemsize * s.k * (self.depth + wide) * device.units / (3.2 * device.bandwidth)
        )
        if self.has_few_rows:
            fetching = self.streaming(self.itemsize * s.k * (self.depth + wide))
        # Warps of one block move in step, so only another block hides a softmax behind a product.
        overlap = 0.25 if together > 1 else 0.75 if s.warps > 4 else 1
        waiting = LATENCY / together / max(s.stages - 1, 0.5) * (0.2 if s.stages > 1 else 0.5)
        step = (
            max(max(multiplying, vector) + overlap * min(multiplying, vector), fetching) + waiting
        )
        feeding = self.feeding(s)
        cycles = _TILED_CYCLES * max(feeding.tiled, 2) * bool(feeding.tiled)
        cycles += _LOOSE_CYCLES * feeding.has_loose_terms
        step += s.m * s.k * cycles / clock(device)
        step *= _UNALIGNED if self.is_fast and feeding.has_loose_operands else 1
        step *= _DEEP_FMAS if not self.is_fast and self.depth > self.held else 1
        step *= _DISTANCES if self._has_distances else 1
        if self.is_fast and self.is_forward and not self.has_few_rows:
            groups = together * max(min(s.warps // 4, s.m // 64), 1)
            step = _FORWARD * max(step, _IN_STEP * self.own_path(vector, multiplying) / groups)
        busy = turns * (self.steps(s) * step + 3 * LATENCY / together)
        busy *= _GATHERING if self.has_few_rows and self.is_gathered else 1
        # Short of registers, the assembler runs the products one at a time.
        spills = max((registers + 30 * bool(self.edges)) / MOST_REGISTERS * 1.08, 1) ** 4
        main = (math.hypot(busy, self.bytes / device.bandwidth) + LAUNCH) * spills
        return main + feeding.seconds + self.merging(s)

    def neighbours(self, s: TritonSchedule) -> list[TritonSchedule]:
        near = [
            *scaled(s, "m", "k", "warps", *["split"] * (s.split > 1)),
            replace(s, peel=not s.peel),
            replace(s, overlap=not s.overlap),
        ]
        near += [
            replace(s, m=s.m * 2, warps=s.warps * 2),
            replace(s, m=s.m // 2, warps=max(s.warps // 2, 4)),
        ]
        near += [
            replace(s, stages=stages)
            for stages in (s.stages - 1, s.stages + 1)
            if 1 <= stages <= self.most_stages
        ]
        near += [
            replace(s, tma=each) for each in ("", "loads", "all") if "tma" in self.device.features
        ]
        near += [replace(s, resident=each) for each in (0, 1, 2, 4)]
        return [
            each
            for each in near
            if (each.m >= 16 or each.m == s.m) and self.estimate(each) < 3 * self.estimate(s)
        ]
