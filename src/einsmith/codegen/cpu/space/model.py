"""What every CPU space shares: the cost of an access in cycles, of threads, and of pre-passes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from einsmith.codegen.access import FAR, accesses, stride, weight
from einsmith.codegen.cpu.library import has_mask_registers
from einsmith.codegen.cpu.pieces import LONGEST_CUT_RUN, SHORTEST_RUN
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Expr, Read
from einsmith.ir.walk import hint
from einsmith.lower.panels import runs_once
from einsmith.lower.scalars import within
from einsmith.lower.staging import stage
from einsmith.plan.cost import traffic
from einsmith.plan.group import Group
from einsmith.plan.states import state_of

Axes = tuple[Axis, ...]

_TEAM_SECONDS = 4e-6
"""Starting the threads, allowing for the times when they must be woken."""
_BLOCK_CYCLES = 15
_PIECE_CYCLES = 9
"""To find a piece of a vector that straddles runs."""


def size(axes: Iterable[Axis]) -> int:
    """Their points, taking a run-time size at its hint and an empty axis as 1."""
    return math.prod(max(hint(axis.extent), 1) for axis in axes)


def is_fixed(axes: Axes) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes)


def count(total: int, tile: int) -> int:
    """The tiles that cover `total`."""
    return -(-total // tile)


def balanced(total: int, most: int, unit: int = 1) -> int:
    """The tile, a multiple of `unit` and about `most` at most, that cuts `total` evenly."""
    return round_up(count(total, count(total, most)), unit)


def tile_for(axes: Axes, most: int, unit: int = 1) -> int:
    """A size known only at run time may outgrow its hint, and a tile's spare room is cheap."""
    if is_fixed(axes):
        return 1 if size(axes) == 1 else balanced(size(axes), most, unit)
    return round_up(max(balanced(size(axes), most, unit), min(most, 1024)), unit)


def walk_of(access: Read, axes: Axes) -> tuple[int, float]:
    """The stride along a dim of `axes`, and for how many points it holds."""
    if not axes:
        return 0, math.inf
    step, length = stride(access, axes[-1]), size(axes[-1:])
    for axis in reversed(axes[:-1]):
        if stride(access, axis) != step * length:
            return step, length
        length *= size([axis])
    return step, math.inf


def in_memory_order(access: Read, axes: Iterable[Axis]) -> Axes:
    return tuple(sorted(axes, key=lambda axis: -(stride(access, axis) or math.inf)))


def resized(value: int, unit: int, whole: int) -> list[int]:
    """Sizes near `value`."""
    near = (balanced(whole, max(int(value * by), 1), unit) for by in (2, 0.5, 1.5, 0.75))
    return [each for each in near if each != value]


class CpuCostModel:
    """A subclass gives `candidates`, `neighbours`, and the `cycles` that `estimate` starts from."""

    def __init__(self, group: Group, device: Device) -> None:
        self.group, self.device = group, device
        self.hertz = device.peak("float32") / device.units / device.vector_bytes
        types = [access.dtype for access in accesses(group) if access.dtype.is_float]
        types += [each.dtype for each in (*group.folds, *(w.value for w in group.writes))]
        self.itemsize = max([4, *(dtype.itemsize for dtype in types)])
        self.width = device.vector_bytes // self.itemsize
        self._staged: dict[object, tuple[Group, float]] = {}
        self._estimates: dict[CpuSchedule, float] = {}
        self._traffic = traffic(group)

    def cycles(self, group: Group, schedule: CpuSchedule) -> tuple[float, float]:
        """The work of all blocks, and how many blocks of the largest size it amounts to."""
        raise NotImplementedError

    def estimate(self, schedule: CpuSchedule) -> float:
        if schedule not in self._estimates:
            group, copies = self.staged(schedule)
            cycles, blocks = self.cycles(group, schedule)
            units = self.device.units if schedule.threaded else 1
            busy = max(blocks, 1) / math.ceil(max(blocks, 1) / units - 0.02)
            compute = (cycles + blocks * _BLOCK_CYCLES) / self.hertz / min(busy, units)
            compute *= 1 + 0.12 * (units > 1) * units / max(blocks, units)  # a thread may lag
            memory = self._traffic / self.device.bandwidth * (self.device.units / busy) ** 0.7
            memory *= 0.25 if self._traffic < self.device.cache_bytes else 1
            parts = schedule.split * size(group.axes) * len(group.folds) * self.itemsize
            merge = (1e-6 + 2 * parts / self.device.bandwidth) * (schedule.split > 1)
            overlapped = max(compute, memory) + 0.3 * min(compute, memory)
            self._estimates[schedule] = overlapped + copies + merge + _TEAM_SECONDS * (units > 1)
        return self._estimates[schedule]

    def staged(self, schedule: CpuSchedule) -> tuple[Group, float]:
        """The group as it reads from its pre-passes, and their seconds."""
        if not any(schedule.staged):
            return self.group, 0.0
        key = schedule.staged, schedule.rows, schedule.cols, schedule.depth, schedule.direct
        if key not in self._staged:
            copies, group = stage(self.group, schedule, "staged")
            copies = [copy for copy in copies if not runs_once(copy)]
            moved: float = sum(map(traffic, copies))
            reordered = 1.5 if set(schedule.staged) - {"", "pad"} else 1
            moved *= 1.7 if moved > 8 * self.device.cache_bytes else 1  # a store reads its line too
            seconds = 3e-6 * len(copies) + reordered * moved / self.device.bandwidth
            self._staged[key] = group, seconds
        return self._staged[key]

    def axes(self, schedule: CpuSchedule) -> tuple[Axes, Axes, Axes]:
        """Those on the schedule's rows, columns and depth. `placed` is its inverse."""
        rows = tuple(self.group.axes[at] for at in schedule.rows)
        cols = tuple(self.group.axes[at] for at in schedule.cols)
        return rows, cols, tuple(self.group.reduced[at] for at in schedule.depth)

    def placed(self, skeleton: str, rows: Axes, cols: Axes, depth: Axes) -> CpuSchedule:
        axes, reduced = self.group.axes, self.group.reduced
        return CpuSchedule(
            skeleton,
            tuple(map(axes.index, rows)),
            tuple(map(axes.index, cols)),
            tuple(map(reduced.index, depth)),
        )

    def with_threads(self, schedules: Iterable[CpuSchedule]) -> list[CpuSchedule]:
        """Each with threads or without, whichever is faster. A size may outgrow its hint."""
        is_small = is_fixed((*self.group.axes, *self.group.reduced))

        def better(schedule: CpuSchedule) -> CpuSchedule:
            if not is_small or self.estimate(schedule) > 10 * _TEAM_SECONDS:
                return schedule
            return min(replace(schedule, threaded=False), schedule, key=self.estimate)

        return [better(schedule) for schedule in dict.fromkeys(schedules)]

    def splits(self, blocks: int, terms: int) -> list[int]:
        """Ways to share a reduction, where the blocks are too few for the threads."""
        units = self.device.units
        if not state_of(self.group) or units == 1 or blocks >= 2 * units or terms < 64:
            return [1]
        return [1, min(max(count(units, blocks), 2), terms // 16)]

    def common_neighbours(self, schedule: CpuSchedule) -> Iterator[CpuSchedule]:
        if self.estimate(schedule) < 25 * _TEAM_SECONDS:
            yield replace(schedule, threaded=not schedule.threaded)
        if schedule.split > 1:
            yield replace(schedule, split=schedule.split * 2)
            yield replace(schedule, split=schedule.split // 2)

    def access_cycles(
        self, access: Read, dim: Axes, across: Axes = (), store: bool = False
    ) -> float:
        """For one vector along `dim`, in a tile that also spans `across`."""
        width = self.width
        step, length = walk_of(access, dim)
        if any(stride(access, axis) == FAR for axis in dim):
            return 3 * width  # each lane finds its own address
        gather = width * (1.5 if store else 1)
        if step in (0, 1):
            cost = 1 if store else 0.5
        elif step <= 4 and (not store or has_mask_registers(self.device)):
            cost = step * (2 if store else 1)
        elif across and walk_of(access, across)[0] == 1 and size(across) * 2 >= width:
            cost = 4.5 * round_up(size(across), width) / size(across)
            cost += 10 * self._broken(walk_of(access, across)[1])
        else:
            is_far = step * access.dtype.itemsize >= 64 and weight(access) > self.device.cache_bytes
            cost = gather * (8 if is_far else 1)
        if length == math.inf:
            return cost
        if (0 < step <= 4 and length >= SHORTEST_RUN) or (step == 0 and length >= width):
            if length < LONGEST_CUT_RUN // 4 and size(across) >= 4 and is_fixed(dim[1:]):
                return self.pieces(length) * (cost + 1.5)  # all the rows share their pieces
            finding, broken = _PIECE_CYCLES * (1 if is_fixed(dim[1:]) else 4), self._broken(length)
            in_pieces = (self.pieces(length) - 1 + broken) * (2 * cost + finding)
            return in_pieces + (1 - broken) * (cost + finding / 6)
        if not is_fixed(dim[1:]):  # it takes true divisions to find each element
            return cost + 60 + 20 * width * min(width / length, 1)
        return cost + 1.5 + self._broken(length) * (2 * gather + 16)

    def pieces(self, length: float) -> float:
        """How many runs of this length an average vector has a part of."""
        if length == math.inf:
            return 1
        return 1 + (self.width - math.gcd(int(length), self.width)) / max(length, 1)

    def _broken(self, length: float) -> float:
        """The share of vectors that straddle the end of a run."""
        return min(self.pieces(length) - 1, 1)


def is_padded(read: Read) -> bool:
    """Whether it reaches outside its tensor, so that its loads need masks."""
    return within(read.tensor, read.indices) is not TRUE and all(i.is_index for i in read.indices)


def spans(expr: Expr, axes: Axes) -> bool:
    return not expr.free.isdisjoint(axes)
