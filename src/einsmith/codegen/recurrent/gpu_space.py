"""The schedules of a recurrence on a GPU, for per-thread code and for Triton."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from einsmith.codegen.gpu.machine import LAUNCH, powers, scaled, tiles
from einsmith.codegen.gpu.schedule import GpuSchedule, PipelinedSchedule
from einsmith.codegen.recurrent.gpu_cost import GpuStepCost, ThreadTile
from einsmith.codegen.recurrent.work import StepWork
from einsmith.codegen.simt.collective import least_bytes
from einsmith.codegen.simt.limits import most_warps, shared_limit
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, ceil_pow2
from einsmith.lower.recurrent.banks import MOST_GROWTH
from einsmith.lower.recurrent.validate import recurrence_problem
from einsmith.plan.group import points
from einsmith.plan.recurrent.group import RecurrenceGroup, capacity

_BLOCKS = (8, 16, 32, 64, 128, 256)
"""The threads that may share a tile of the state."""
_MOST_STEPS, _DIRECT_STEPS = 128, 64
_MOST_IN_A_THREAD = 256
_UNROLLED_OPERATIONS = 1200
_SHORTLIST, _STAGES = 10, 3
_DIRECT, _TRITON = 2.0, 2.5
"""Without buffers, accesses are narrow. Triton also passes tiles between layouts of its own."""

_Layout = dict[Axis, tuple[int, int]]
"""For each axis of a tile, the outermost first: its threads, and a thread's elements."""


class GpuRecurrences:
    def __init__(self, group: RecurrenceGroup, device: Device, kind: type[GpuSchedule]) -> None:
        self._group, self._device, self._kind = group, device, kind
        self._work = StepWork(group)
        self._cost = GpuStepCost(self._work, device)
        self._estimates: dict[GpuSchedule, float] = {}
        self._most_threads = most_warps(device) * device.warp

    def _tile(self, s: GpuSchedule) -> ThreadTile:
        return ThreadTile.of(s, self._group.axes, self._device)

    def estimate(self, schedule: GpuSchedule) -> float:
        if schedule not in self._estimates:
            tile = self._tile(schedule)
            seconds = self._cost.seconds(tile) * self._work.memory_penalty(tile.sides)
            seconds *= 1 if schedule.buffers else _DIRECT if schedule.has_local_memory else _TRITON
            # A kernel that seldom runs costs its launch. Among those, the faster is still better.
            is_rare = self._group.condition is not TRUE
            self._estimates[schedule] = LAUNCH + seconds * 1e-6 if is_rare else seconds
        return self._estimates[schedule]

    def _fits(self, s: GpuSchedule) -> bool:
        if recurrence_problem(self._group, s, self._device) or s.warps > most_warps(self._device):
            return False
        if not s.has_local_memory:
            return True
        tile, room = self._tile(s), shared_limit(self._device)
        closed = [m for m in self._work.folds if m.name not in self._work.flow.open_folds]
        exchanges = closed or (self._work.folds and (s.shuffled > 1 or not s.buffers))
        needed = self._cost.shared_bytes(tile) * (MOST_GROWTH if s.buffers else 1)
        needed += least_bytes(s.block_threads(self._device)) * bool(exchanges)
        staged = s.k * max(s.row_box, default=1) * bool(s.buffers) // s.block_threads(self._device)
        return needed <= room and staged <= _MOST_IN_A_THREAD

    def _whole_layouts(self) -> Iterator[_Layout]:
        """An axis that the cycle folds goes innermost, where threads exchange by shuffles."""
        group, work = self._group, self._work
        folded = {axis for each in work.folds if each.name in work.cyclic for axis in each.reduced}
        axes = sorted(group.whole, key=lambda axis: axis in folded)
        choices = [powers(1, self._most_threads, points([axis])) for axis in axes]
        most = min(self._most_threads, 2 * _BLOCKS[-1])
        for threads in product(*choices):
            if math.prod(threads) <= most:
                sizes = (self._padded(capacity(axis)) for axis in axes)
                pairs = zip(threads, sizes, strict=True)
                yield dict(zip(axes, ((n, tiles(size, n)) for n, size in pairs), strict=True))

    def _padded(self, size: int) -> int:
        return ceil_pow2(size) if self._kind.needs_powers_of_two else size

    def _orders(self) -> list[list[Axis]]:
        """The parallel axes, in the orders in which a tile may take them."""
        group, work = self._group, self._work

        def weight(axis: Axis) -> float:
            own = (each for each in work.accesses if axis in each.run[:2])
            return sum(
                points(each.axes) * each.itemsize / (1 + each.run.index(axis)) for each in own
            )

        by_memory = sorted(group.parallel, key=lambda a: (weight(a), points([a])))[::-1]
        shared = [a for each in work.folds if group.time not in each.reduced for a in each.reduced]
        sparse = [a for a in by_memory if any(a not in axes for axes, _ in work.feeds)]
        leads = [a for a in (*by_memory[:1], *shared, *sparse[:1]) if a in group.parallel]
        leads = [*dict.fromkeys(leads)]
        return [[lead, *(a for a in by_memory if a is not lead)] for lead in leads] or [[]]

    def _layouts(self) -> Iterator[_Layout]:
        largest = [{*each.axes, *each.reduced} for each in self._group.named.values()]
        wholes = [*self._whole_layouts()]

        def load(layout: _Layout) -> int:
            return max(math.prod(layout[a][1] for a in axes if a in layout) for axes in largest)

        least = min(map(load, wholes))
        wholes = [each for each in wholes if load(each) <= max(least, 64)]
        is_folded = any(each.name in self._work.cyclic for each in self._work.folds)
        counts = (1, 2, 4) if len(wholes) < 24 else (1,)
        blocks = (1, 2, 4, *_BLOCKS) if self._group.rings and not self._group.whole else _BLOCKS
        for whole, order, block, count in product(wholes, self._orders(), blocks, counts):
            room = max(block // math.prod(n for n, _ in whole.values()), 1)
            layout = dict(whole)
            for axis in order:
                size = ceil_pow2(points([axis]))
                own = min(count, size) if axis is order[0] else 1
                if (threads := min(room, size // own)) * own > 1:
                    layout = {axis: (threads, own), **layout}
                room //= threads
            if load(layout) <= max(least, 128):
                yield layout
                # Neighbours may share the whole axes' operands, unless a step would wait for warps.
                if not is_folded or math.prod(n for n, _ in layout.values()) <= self._device.warp:
                    yield whole | layout

    def _placed(self, layout: _Layout) -> GpuSchedule:
        threads = tuple(n for n, _ in layout.values())
        box = tuple(n * count for n, count in layout.values())
        s = self._kind(
            "recurrence",
            rows=tuple(map(self._group.axes.index, layout)),
            m=math.prod(box),
            row_box=box,
            warps=max(math.prod(threads) // self._device.warp, 1),
        )
        return replace(s, threads=threads) if s.has_local_memory else s

    def _with_steps(self, s: GpuSchedule, k: int) -> GpuSchedule:
        if not s.buffers:
            is_held = bool(self._group.period) and s.has_local_memory
            return replace(s, k=k, unroll=self._group.period if is_held else 1)
        plain, _ = self._work.inside.count(self._tile(s).counts)
        most = ceil_pow2(_UNROLLED_OPERATIONS // (plain + 8) + 1) // 2
        return replace(s, k=k, unroll=self._group.period or min(max(most, 2), k))

    def _turns(self, s: GpuSchedule, is_thorough: bool) -> Iterator[GpuSchedule]:
        group, length = self._group, points([self._group.time])
        lengths = powers(group.period or 2, _MOST_STEPS, length)[::-1]
        exchanges = (1, 4, self._device.warp) if self._work.flow.open_folds else (1,)
        for shuffled in exchanges if s.has_local_memory else ():
            own = (self._with_steps(replace(s, buffers=2, shuffled=shuffled), k) for k in lengths)
            fitting = [each for each in own if self._fits(each)]
            yield from fitting[: 4 if is_thorough else 3]
            yield from (replace(each, buffers=1) for each in fitting[: 2 * is_thorough])
            if fitting and not is_thorough and (shuffled > 1 or fitting[0].k > 8):
                return
        direct = self._with_steps(s, min(_DIRECT_STEPS, lengths[0]))
        if isinstance(direct, PipelinedSchedule) and not s.has_local_memory:
            # Triton would load from the block's scratch ahead of the barriers.
            direct = replace(direct, stages=1 if group.rings or group.period else _STAGES)
        if self._fits(direct):
            yield direct

    def candidates(self) -> list[GpuSchedule]:
        placed = dict.fromkeys(map(self._placed, self._layouts()))
        best = {s: min(map(self.estimate, self._turns(s, False)), default=math.inf) for s in placed}
        shortlist = sorted(best, key=best.__getitem__)[:_SHORTLIST]
        found = [each for s in shortlist for each in self._turns(s, True)]
        return list(map(self._overlapping, found))

    def _overlapping(self, s: GpuSchedule) -> GpuSchedule:
        """An early launch would crowd a long kernel's blocks onto a few multiprocessors."""
        if not isinstance(s, PipelinedSchedule) or "pdl" not in self._device.features:
            return s
        return replace(s, overlap=self.estimate(s) < 10 * LAUNCH)

    def neighbours(self, schedule: GpuSchedule) -> list[GpuSchedule]:
        s = schedule
        near = [*scaled(s, "unroll", "warps", "shuffled")]
        near += (self._with_steps(s, each.k) for each in scaled(s, "k"))
        near += (replace(s, buffers=3 - s.buffers) for _ in range(bool(s.buffers)))
        tile = self._tile(s)
        layout = {axis: (tile.threads[axis], tile.counts[axis]) for axis in tile.sides}
        for axis, (n, count) in layout.items():
            others = [(2 * n, tiles(count, 2)), (max(n // 2, 1), 2 * count)]
            if axis not in self._group.whole:
                others += [(2 * n, count), (max(n // 2, 1), count), (n, 2 * count)]
            for other in (self._placed(layout | {axis: each}) for each in others):
                tiling = {
                    name: getattr(other, name) for name in ("m", "row_box", "threads", "warps")
                }
                near.append(replace(s, **tiling))
        return [each for each in near if self._fits(each)]
