"""The schedules of a recurrence on a CPU: which axis fills the vectors, and how wide a tile is."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.gpu.machine import powers, tiles
from einsmith.codegen.recurrent.work import Sizes, StepWork, size_of
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis
from einsmith.lower.recurrent.validate import recurrence_problem
from einsmith.lower.schedule import Schedule
from einsmith.plan.group import points
from einsmith.plan.recurrent.group import RecurrenceGroup, capacity

_WIDEST, _DIRECT_STEPS, _BUFFERED_STEPS = 1024, 64, (16, 64, 256)
_OPERATION, _COSTLY, _WAIT, _FORWARDED = 0.6, 7, 4, 6
"""Cycles: of a vector's operation and costly function; of waiting for a register and a store."""
_GATHERED, _TRANSPOSED, _ACROSS = 1.5, 5, 10
"""The same for an element on its own, a vector's transposition, and its fold."""
_TEAM_SECONDS, _STREAM_BYTES = 4e-6, 192


class CpuRecurrences:
    def __init__(self, group: RecurrenceGroup, device: Device, kind: type[Schedule]) -> None:
        self._group, self._device, self._kind = group, device, kind
        self._work = StepWork(group)
        itemsize = max(4, *(each.dtype.computed.itemsize for each in group.members))
        self._width = max(device.vector_bytes // itemsize, 1)
        self._hertz = device.peak("float32") / device.units / device.vector_bytes

    def _tiled(self, sides: Sizes) -> Schedule:
        """The last axis is the vectors'."""
        rows, box = tuple(map(self._group.axes.index, sides)), tuple(sides.values())
        return self._kind("recurrence", rows, m=math.prod(box), row_box=box)

    def _tilings(self) -> Iterator[Schedule]:
        group = self._group
        whole = {axis: capacity(axis) for axis in group.whole}
        if not whole:
            yield self._tiled({})
        for axis in group.state_axes:
            others = {each: side for each, side in whole.items() if each is not axis}
            size = points([axis])
            sides = [whole[axis]] if axis in whole else powers(min(self._width, 4), _WIDEST, size)
            for side in sides:
                is_fixed = isinstance(axis.extent, int)
                yield self._tiled(others | {axis: min(side, size) if is_fixed else side})

    def candidates(self) -> list[Schedule]:
        length, least = points([self._group.time]), self._group.period or 2
        found = []
        for s in self._tilings():
            found.append(replace(s, k=powers(least, _DIRECT_STEPS, length)[-1]))
            lengths = {powers(least, k, length)[-1] for k in _BUFFERED_STEPS}
            found += (replace(s, k=k, buffers=1) for k in sorted(lengths))
        return [self._with_threads(s) for s in dict.fromkeys(found) if self._fits(s)]

    def _fits(self, s: Schedule) -> bool:
        return not recurrence_problem(self._group, s, self._device)

    def _with_threads(self, s: Schedule) -> Schedule:
        is_fixed = all(isinstance(axis.extent, int) for axis in self._group.axes)
        if not isinstance(s, CpuSchedule) or not is_fixed:
            return s
        return min(replace(s, threaded=False), s, key=self.estimate)

    def _step_cycles(self, s: Schedule, sides: Sizes) -> float:
        work, group, width = self._work, self._group, self._width
        last = [*sides][-1] if sides else None
        counts = {a: tiles(side, width) if a is last else side for a, side in sides.items()}

        def vectors(axes: frozenset[Axis] | tuple[Axis, ...]) -> float:
            """Without the vectors' axis, it has them along another."""
            return size_of(axes, counts) if last in axes else tiles(size_of(axes, sides), width)

        def cycles(plain: int, costly: int) -> float:
            return _OPERATION * plain + _COSTLY * costly

        state = sum(vectors(each.axes) for each in group.named.values())
        is_held = state <= self._device.registers // 2
        total = cycles(*work.inside.count(counts)) + 2 + state * (0.5 if is_held else 2)
        for member in work.folds:
            total += _OPERATION * vectors((*member.axes, *member.reduced))
            is_across = last in member.reduced and group.time not in member.reduced
            total += _ACROSS * size_of(member.axes, sides) * is_across
        total += sum(vectors(axes) for axes, _ in work.feeds) / 2
        total += 2 * sum(vectors(read.free) for read in work.flow.histories)
        outside = cycles(*work.outside.count(counts))
        total += outside / width if s.buffers and not sides else outside
        for each in work.accesses:
            lead = next((axis for axis in reversed([*sides]) if axis in each.axes), None)
            is_along = lead is None or each.run[:1] == (lead,)
            if s.buffers:
                is_turned = each.run[:1] and sides.get(each.run[0], s.k) >= width // 2
                own = 2 if is_along else _TRANSPOSED if is_turned else _GATHERED * width
                total += own * vectors(each.axes)
            else:
                total += vectors(each.axes) if is_along else _GATHERED * size_of(each.axes, sides)
        held = 4 * sum(size_of(axes, sides) for axes, _ in work.invariants)
        held += 4 * group.period * sum(size_of(read.free, sides) for read in work.flow.histories)
        held += 4 * sum(size_of(each.axes, sides) for each in group.named.values())
        held += 4 * s.k * s.buffers * sum(size_of(each.axes, sides) for each in work.accesses)
        total *= 1 + 0.3 * (held > self._device.local_bytes) + (held > self._device.cache_bytes)
        return max(total, work.path * _WAIT + _FORWARDED * (not is_held))

    def estimate(self, schedule: Schedule) -> float:
        work, group, device, s = self._work, self._group, self._device, schedule
        sides = {group.axes[at]: side for at, side in zip(s.rows, s.row_box, strict=True)}
        blocks, steps = work.blocks(sides), points([group.time])
        units = device.units if getattr(s, "threaded", True) else 1
        rounds = tiles(blocks, units)
        compute = rounds * (steps * self._step_cycles(s, sides) + 50) / self._hertz
        moved: float = work.merged_bytes(sides)
        for each in work.accesses:
            # A core follows a few streams along the steps by itself.
            follows = size_of(each.axes, sides) <= self._width
            run = each.run_bytes({**sides, group.time: steps if follows else s.k})
            moved += points(each.axes) * steps * each.itemsize * (1 + _STREAM_BYTES / max(run, 8))
        memory = moved / device.bandwidth * (device.units * rounds / blocks) ** 0.7
        memory *= 0.25 if moved < device.cache_bytes else 1
        seconds = max(compute, memory) + 0.3 * min(compute, memory) + _TEAM_SECONDS * (units > 1)
        seconds *= work.memory_penalty(sides)
        return seconds if group.condition is TRUE else 1e-6 * (1 + seconds)

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        s = schedule
        near = [replace(s, k=2 * s.k), replace(s, k=max(s.k // 2, 1))]
        near.append(replace(s, buffers=1 - min(s.buffers, 1)))
        for side in (2 * s.row_box[-1], s.row_box[-1] // 2) if s.rows else ():
            box = (*s.row_box[:-1], max(side, 1))
            near.append(replace(s, row_box=box, m=math.prod(box)))
        return [each for each in near if self._fits(each)]
