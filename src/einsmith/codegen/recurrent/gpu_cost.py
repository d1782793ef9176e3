"""The time of a recurrence's kernel on a GPU.

A turn takes the longest of three: one block's own chain of waits, the instructions of all that
share its multiprocessor, and their bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, resident_blocks, tiles
from einsmith.codegen.gpu.schedule import GpuSchedule
from einsmith.codegen.recurrent.work import Sizes, StepWork, size_of
from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.expr import Axis
from einsmith.lower.recurrent.tiles import word_type
from einsmith.plan.group import points
from einsmith.plan.recurrent.group import LONGEST_HELD_LAG, Member

_OPERATION, _SHUFFLE, _BARRIER, _SHARED_LOAD, _TURN = 5, 28, 30, 30, 250
"""Cycles of waiting."""
_SCHEDULERS, _SPECIAL_CYCLES = 4, 8
_LONE_ISSUE = 1.6
"""The cycles of an instruction, in a warp that has its scheduler to itself."""
_BASE_REGISTERS, _USABLE_REGISTERS = 36, 235
_SECTOR, _BURST, _CACHE_GAIN = 32, 24, 2.0
_DIRECT_LOADS = 3
"""The steps whose loads are in flight together, without buffers."""


@dataclass(frozen=True)
class ThreadTile:
    """A schedule by axes: the tile's sides, its threads, and a thread's elements."""

    schedule: GpuSchedule
    sides: Sizes
    threads: Sizes
    counts: Sizes
    lanes: Sizes
    """The threads that exchange a fold's parts at each step, even if an epilogue follows."""
    warps: Sizes

    @staticmethod
    def of(s: GpuSchedule, axes: tuple[Axis, ...], device: Device) -> ThreadTile:
        sides = {axes[at]: side for at, side in zip(s.rows, s.row_box, strict=True)}
        threads, lanes, warps, stride = {}, {}, {}, 1
        for at, (axis, side) in reversed(list(enumerate(sides.items()))):
            own = s.threads[at] if s.threads else min(side, s.block_threads(device) // stride)
            threads[axis], lanes[axis] = own, min(max(s.shuffled // stride, 1), own)
            warps[axis] = own // min(max(device.warp // stride, 1), own)
            stride *= own
        counts = {axis: side // threads[axis] for axis, side in sides.items()}
        return ThreadTile(s, sides, threads, counts, lanes, warps)


class GpuStepCost:
    def __init__(self, work: StepWork, device: Device) -> None:
        self.work, self.group, self.device = work, work.group, device
        self._slowness = 2 if any(m.dtype is FLOAT64 for m in self.group.members) else 1

    def _is_open(self, member: Member, tile: ThreadTile) -> bool:
        return bool(tile.schedule.buffers) and member.name in self.work.flow.open_folds

    def _exported(self, tile: ThreadTile) -> list[tuple[int, int]]:
        """For each export: the words of a block, and of a thread."""
        found = []
        for read in self.work.flow.exports:
            member, words = self.group.named[read.name], word_type(read.dtype).itemsize // 4
            apart = size_of(member.reduced, tile.threads) // size_of(member.reduced, tile.lanes)
            whole = size_of(member.axes, tile.sides) * (apart if self._is_open(member, tile) else 1)
            found.append((words * whole, words * size_of(member.axes, tile.counts)))
        return found

    def shared_bytes(self, tile: ThreadTile) -> int:
        """Without padding."""
        group, s, words = self.group, tile.schedule, 0
        if s.buffers:
            words += sum(n * size_of(axes, tile.sides) for axes, n in self.work.feeds)
            words += sum(whole for whole, _ in self._exported(tile))
        rings = ((group.named[name], slots) for name, slots in group.rings.items())
        return 4 * s.k * words + sum(
            slots * word_type(each.dtype).itemsize * size_of(each.axes, tile.sides)
            for each, slots in rings
        )

    def registers(self, tile: ThreadTile) -> float:
        group, work, counts, s = self.group, self.work, tile.counts, tile.schedule
        held = 0
        for member in group.named.values():
            copies = min(group.depths[member.name], LONGEST_HELD_LAG)
            copies += 2 * (group.time in member.reduced) + bool(member in group.replayed and copies)
            held += copies * size_of((*member.axes, *member.reduced), counts)
        kept = {read.name: group.named[read.name].axes for read in work.flow.histories}
        held += group.period * sum(size_of(axes, counts) for axes in kept.values())
        held += sum(size_of(axes, counts) for axes, _ in work.invariants)
        held += 2 * max((size_of(axes, counts) for axes, _ in work.feeds), default=0)
        loads = (each for each in work.accesses if not each.is_stored and s.buffers)
        flying = sum(s.k * size_of(each.axes, tile.sides) * each.itemsize / 4 for each in loads)
        flying /= s.block_threads(self.device)
        return _BASE_REGISTERS + held * self._slowness + (flying if s.buffers > 1 else flying / 2)

    def _folds(self, tile: ThreadTile) -> tuple[float, float, float]:
        """A step's instructions, its shuffles, and the cycles that the next step waits for them."""
        issued = shuffles = waits = 0.0
        for member in self.work.folds:
            kept, terms = (size_of(own, tile.counts) for own in (member.axes, member.reduced))
            issued += kept * terms * (4 if member.combine and member.combine.gives_index else 0.5)
            if self.group.time in member.reduced:
                continue
            is_open = self._is_open(member, tile)
            warps = 1 if is_open else size_of(member.reduced, tile.warps)
            across = size_of(member.reduced, tile.lanes if is_open else tile.threads)
            levels = math.log2(max(across // warps, 1))
            shuffles += kept * (levels + (warps + 1) * (warps > 1))
            own = levels * _SHUFFLE + (warps > 1) * (2 * _BARRIER + 2 * _SHARED_LOAD)
            waits += own + terms * _OPERATION if member.name in self.work.cyclic else own / 2
        return issued + 2 * shuffles, shuffles, waits

    def _block_memory(self, tile: ThreadTile) -> tuple[float, float]:
        """A step's loads and stores of the block's memory, and their passes through its banks."""
        group, s, warp = self.group, tile.schedule, self.device.warp
        moved = [(axes, words) for axes, words in self.work.feeds if s.buffers]
        moved += moved * bool(group.replayed)
        for read in (read for read in group.member_reads if not group.is_held(read)):
            moved.append((read.free, 2))
        issued = passes = 0.0
        for axes, words in moved:
            count = words * size_of(axes, tile.counts)
            inner = next((axis for axis in reversed([*tile.sides]) if axis in axes), None)
            width = math.gcd(tile.counts[inner], 4) if inner else 1
            distinct = size_of(axes, tile.threads) / size_of(axes, tile.warps)
            issued += count / width
            passes += max(count / min(width, 2), count * distinct / warp)
        for _, count in self._exported(tile) if s.buffers else ():
            issued, passes = issued + max(count / 4, 1), passes + count
        return issued, passes

    def _edge(self, tile: ThreadTile) -> tuple[float, float]:
        """A thread's share of a step's feeds and epilogue: instructions, and passes."""
        work, s = self.work, tile.schedule
        if not s.buffers:
            moves = sum(3 * size_of(each.axes, tile.counts) for each in work.accesses)
            return work.outside.count(tile.counts)[0] + moves, moves
        moved = sum(size_of(each.axes, tile.sides) for each in work.accesses)
        words = sum(size_of(axes, tile.sides) for axes, _ in work.feeds)
        words += sum(whole for whole, _ in self._exported(tile))
        threads = s.block_threads(self.device)
        issued = work.outside.count(tile.sides)[0] + 1.5 * moved + 0.8 * words
        return issued / threads, (words + moved / 2) / threads

    def _memory_seconds(self, tile: ThreadTile) -> float:
        work, s, steps = self.work, tile.schedule, points([self.group.time])
        sides = {**tile.sides, self.group.time: s.k if s.buffers else _DIRECT_LOADS}
        total: float = work.merged_bytes(tile.sides)
        for each in work.accesses:
            run, size = each.run_bytes(sides), points(each.axes) * steps * each.itemsize
            size *= (max(run, _SECTOR) + _BURST) / run
            others = (axis for axis in self.group.parallel if axis not in each.axes)
            sharers = math.prod(tiles(points([a]), tile.sides.get(a, 1)) for a in others)
            total += size * (1 + (sharers - 1) * (not each.is_stored) / _CACHE_GAIN)
        return total / self.device.bandwidth

    def seconds(self, tile: ThreadTile) -> float:
        work, device, s = self.work, self.device, tile.schedule
        registers, blocks = self.registers(tile), work.blocks(tile.sides)
        resident = resident_blocks(device, s.warps, registers, 1.1 * self.shared_bytes(tile))
        plain, costly = work.inside.count(tile.counts)
        folding, shuffles, waits = self._folds(tile)
        moving, passes = self._block_memory(tile)
        edge, edge_passes = self._edge(tile)
        spilled = 2 * max(registers - _USABLE_REGISTERS, 0) / max(self.group.period / 2, 1)
        issued = (plain + folding) * self._slowness + moving + spilled + 3 / s.unroll
        passes += shuffles + edge_passes + spilled
        waits += work.path * _OPERATION + len(self.group.rings) * (_BARRIER + _SHARED_LOAD)
        steps = max(issued * _LONE_ISSUE, costly * _SPECIAL_CYCLES, waits + issued / 2)
        latency = LATENCY * clock(device)
        if not s.buffers:
            idle = s.k * latency / _DIRECT_LOADS
        else:
            idle = max(latency - s.k * steps, 0) if s.buffers > 1 else 2 * latency
        alone = s.k * (steps + edge * _LONE_ISSUE) + idle + _TURN
        each = tiles(blocks, device.units)
        waves = tiles(each, max(resident, 1))
        warps = each / waves * s.warps
        sharing = math.ceil(warps / _SCHEDULERS - 0.01)
        busy = s.k * max(sharing * max(issued + edge, costly * _SPECIAL_CYCLES), warps * passes)
        turns = tiles(points([self.group.time]), s.k)
        cycles = waves * (turns * _overlapped(alone, busy) + 2 * latency)
        merges = sum(work.parts(each, tile.sides) > 1 for each in work.folds)
        return _overlapped(cycles / clock(device), self._memory_seconds(tile)) + LAUNCH * (
            1 + merges
        )


def _overlapped(first: float, second: float) -> float:
    """A little more than the longer of the two."""
    return float((first**3 + second**3) ** (1 / 3))
