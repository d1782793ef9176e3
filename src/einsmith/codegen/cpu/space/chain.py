"""Chains: tiles of scores that stay in cache between two products."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.model import CpuCostModel, count, resized, size, tile_for
from einsmith.codegen.cpu.space.product import fitted, micro_cycles, register_tiles, tile_of
from einsmith.lower.masks import tile_edges, tilings
from einsmith.plan.chain import chain
from einsmith.plan.cost import operations
from einsmith.plan.group import Group
from einsmith.plan.states import state_of


class ChainSpace(CpuCostModel):
    def candidates(self) -> list[CpuSchedule]:
        group, found = self.group, chain(self.group)
        assert found is not None
        micro = register_tiles(self.device)[0]
        panel, options = micro[1] * self.width, []
        depth = tilings([*found.narrow, *found.wide], found.middle)[0]
        base = self.placed("chain", found.rows, group.wide, depth)
        n = max(tile_for(group.wide, min(size(group.wide), 1024)), 2) if group.wide else 1
        for flip, m, k in itertools.product((True, False), (64, 128, 256), (128, 256)):
            m = tile_for(found.rows, m, panel if flip else micro[0])
            if size(depth) % k:
                k = tile_for(depth, k, micro[0] if flip else panel)
            options.append(
                replace(base, m=max(m, 2), n=n, k=max(k, 2), flip=flip, micro=micro, peel=True)
            )
        return self.with_threads(s for each in options for s in self._split(self._fitted(each)))

    def _split(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        """With the keys shared out too, where the blocks do not fill the threads evenly."""
        units, blocks = self.device.units, round(self.cycles(self.group, schedule)[1])
        parts = min(units // math.gcd(units, blocks), size(self.axes(schedule)[2]) // schedule.k)
        is_worth = parts > 1 and blocks < 4 * units and state_of(self.group)
        return [schedule, replace(schedule, split=parts)] if is_worth else [schedule]

    def _fitted(self, schedule: CpuSchedule) -> CpuSchedule:
        rows, _, middle = self.axes(schedule)
        micro = tile_of(schedule, self.device)
        if schedule.flip:
            return replace(schedule, m=fitted(schedule.m, rows, micro, self.width))
        return replace(schedule, k=fitted(schedule.k, middle, micro, self.width))

    def cycles(self, group: Group, schedule: CpuSchedule) -> tuple[float, float]:
        found = chain(group)
        assert found is not None
        rows, wide, middle = map(size, self.axes(schedule))
        m, k, width = min(schedule.m, rows), min(schedule.k, middle), self.width
        micro = tile_of(schedule, self.device)

        def tile(across: int) -> float:
            return micro_cycles(*((across, m) if schedule.flip else (m, across)), micro, width)

        depth = sum(size(fold.axes) for fold in found.scores)
        wide *= len(found.wide)
        vectors = k * count(m, width) if schedule.flip else m * count(k, width)
        pointwise = operations(*(fold.body for fold in (*found.narrow, *found.wide))) / 2 + 6
        step = tile(k) * depth + (tile(wide) * k + wide * m / width * 4 if wide else 0)
        outgrows_l1 = m * k * self.itemsize > self.device.local_bytes
        step += vectors * pointwise * (1.2 if outgrows_l1 else 1)
        step += k * (depth + wide) / width * (1 if schedule.flip else 4) + 200
        step += 0 if schedule.flip else m * 15 * len(found.narrow)
        step *= 1 + 0.2 * m * (k + depth + wide) * self.itemsize / self.device.cache_bytes
        if tile_edges([*found.narrow, *found.wide], self.axes(schedule)[2]):
            step *= (1 + (m + k) / middle) / 2  # tiles outside the mask are skipped
        blocks = size(group.axes) / size(group.wide) / rows * count(rows, m)
        blocks, steps = blocks * schedule.split, size(group.reduced) / k / schedule.split
        return blocks * (step * steps + m * (depth + wide) / width * 5), blocks

    def neighbours(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        rows, _, middle = map(size, self.axes(schedule))
        micro = tile_of(schedule, self.device)
        height, panel = micro[0], micro[1] * self.width
        m_unit, k_unit = (panel, height) if schedule.flip else (height, panel)
        found = [replace(schedule, peel=not schedule.peel), *self.common_neighbours(schedule)]
        found += [replace(schedule, m=m) for m in resized(schedule.m, m_unit, rows)]
        found += [replace(schedule, k=k) for k in resized(schedule.k, k_unit, middle)]
        found += [replace(schedule, k=k) for k in (64, 128, 256) if k < middle and not middle % k]
        return [each for each in map(self._fitted, found) if each != schedule]
