"""The time of a recurrence's kernel on a GPU.

A turn takes the longest of three: one block's own chain of waits, the instructions of all that
share its multiprocessor, and their bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, resident_blocks, tiles
from einsmith.codegen.gpu.schedule import GpuSchedule
from einsmith.codegen.recurrent.work import AxisSet, Sizes, StepWork, size_of
from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.expr import Axis, Expr
from einsmith.lower.recurrent.flow import BufferForm, word_type
from einsmith.plan.group import points
from einsmith.plan.recurrent.group import LONGEST_HELD_LAG, MemberRead, StepMember

_OPERATION, _SHUFFLE, _BARRIER, _SHARED_LOAD, _TURN = 5, 28, 30, 30, 250
"""Cycles of waiting."""
_SCHEDULERS, _SPECIAL_CYCLES, _QUEUED = 4, 8, 3
_WIDE = 0.75
_LONE_ISSUE = 1.6
"""The cycles of an instruction, in a warp that has its scheduler to itself."""
_BASE_REGISTERS, _BATCH_REGISTERS, _USABLE_REGISTERS = 44, 8, 235
_VECTOR, _PASS, _SECTOR = 16, 128, 32
_PAGE, _LINE = 60, 16
"""The bytes that a run in memory is charged besides its own."""
_CACHE_GAIN, _PART_OF_A_SECTOR = 2.0, 3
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

    @property
    def fastest(self) -> Axis | None:
        """The axis along which neighbouring threads go."""
        return next((axis for axis, count in self.threads.items() if count > 1), None)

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


class _Buffer(NamedTuple):
    axes: AxisSet
    size: int
    """The elements of one step."""
    itemsize: int
    is_turned: bool
    is_feed: bool


class GpuStepCost:
    def __init__(self, work: StepWork, device: Device) -> None:
        self.work, self.group, self.device = work, work.group, device
        self._forms: dict[AxisSet, dict[Expr, BufferForm]] = {}
        self._slowness = 2 if any(m.dtype is FLOAT64 for m in self.group.members) else 1

    def _is_open(self, member: StepMember, tile: ThreadTile) -> bool:
        return bool(tile.schedule.buffers) and member.name in self.work.flow.open_folds

    def _buffers(self, tile: ThreadTile) -> list[_Buffer]:
        flow, tiled, found = self.work.flow, frozenset(tile.sides), []
        if tiled not in self._forms:
            values = (*flow.feeds, *flow.exports)
            self._forms[tiled] = {each: flow.form(each, tiled, self.device) for each in values}
        for value, form in self._forms[tiled].items() if tile.schedule.buffers else ():
            member, parts = isinstance(value, MemberRead) and self.group.named[value.name], 1
            if member and self._is_open(member, tile):
                parts = size_of(member.reduced, tile.threads) // size_of(member.reduced, tile.lanes)
            axes = value.free & tiled
            size = size_of(axes, tile.sides) * parts
            found.append(_Buffer(axes, size, form.stored.itemsize, form.is_turned, not member))
        return found

    def shared_bytes(self, tile: ThreadTile) -> int:
        """Without padding."""
        group = self.group
        rings = ((group.named[name], slots) for name, slots in group.rings.items())
        return tile.schedule.k * sum(
            each.size * each.itemsize for each in self._buffers(tile)
        ) + sum(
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
        held += _BATCH_REGISTERS * sum(
            each.is_turned or not each.is_feed for each in self._buffers(tile)[:3]
        )
        loads = (each for each in work.accesses if not each.is_stored and s.buffers)
        flying = sum(s.k * size_of(each.axes, tile.sides) * each.registers for each in loads)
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
        group, buffers = self.group, self._buffers(tile)
        moved = buffers + [each for each in buffers if each.is_feed and group.replayed]
        for read in (read for read in group.member_reads if not group.is_held(read)):
            moved += [_Buffer(read.free, size_of(read.free, tile.sides), 4, False, True)] * 2
        issued = passes = 0.0
        for each in moved:
            count = size_of(each.axes, tile.counts)
            inner = next((axis for axis in reversed([*tile.sides]) if axis in each.axes), None)
            width = _VECTOR // each.itemsize
            width = width if each.is_turned else math.gcd(tile.counts[inner], 4) if inner else 1
            lanes = size_of(each.axes, tile.threads) // size_of(each.axes, tile.warps)
            lanes = lanes if each.is_feed else self.device.warp
            issued += count / width + count * (each.itemsize < 4)
            # A wide load takes fewer passes if neighbouring lanes ask for the same vector.
            words = width * each.itemsize / 4 * (_WIDE if tile.fastest in each.axes else 0.5)
            least = count / width * max(words, 1)
            passes += max(least, count * lanes * each.itemsize / _PASS)
        return issued, passes

    def _edge(self, tile: ThreadTile) -> tuple[float, float]:
        """A thread's share of a step's feeds and epilogue: instructions, and passes."""
        work, s = self.work, tile.schedule
        if not s.buffers:
            moves = sum(3 * size_of(each.axes, tile.counts) for each in work.accesses)
            return work.outside.count(tile.counts)[0] + moves, moves
        moved = sum(size_of(each.axes, tile.sides) * each.itemsize for each in work.accesses)
        buffers, threads = self._buffers(tile), s.block_threads(self.device)
        buffered = sum(each.size * each.itemsize for each in buffers)
        converted = sum(each.size for each in buffers if each.itemsize >= 4)
        vectors = sum(size_of(each.axes, tile.sides) / each.width for each in work.accesses)
        issued = work.outside.count(tile.sides)[0] + 4 * vectors + converted
        return issued / threads, max((buffered + moved) / 4, 2 * vectors) / threads

    def _memory_seconds(self, tile: ThreadTile) -> float:
        work, s, steps = self.work, tile.schedule, points([self.group.time])
        sides = {**tile.sides, self.group.time: s.k if s.buffers else _DIRECT_LOADS}
        total = 0.0
        for each in work.accesses:
            # Along the state, the neighbouring blocks take the rest of a page at the same time.
            run, extra = each.run_bytes(sides), _PAGE if self.group.time in each.run[:1] else _LINE
            size = points(each.axes) * steps * each.itemsize * (max(run, _SECTOR) + extra) / run
            size *= _PART_OF_A_SECTOR if each.is_stored and run < _SECTOR else 1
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
        sides = {**tile.sides, self.group.time: s.k}
        is_scattered = any(
            each.is_stored and each.run_bytes(sides) < _SECTOR for each in work.accesses
        )
        idle += 2 * latency * is_scattered
        alone = s.k * (steps + edge * _LONE_ISSUE) + idle + _TURN
        each = tiles(blocks, device.units)
        waves = tiles(each, max(resident, 1))
        warps = each / waves * s.warps
        sharing = math.ceil(warps / _SCHEDULERS - 0.01)
        # The accesses of shared memory wait in one queue with special functions.
        crowded = max(issued + edge, costly * _SPECIAL_CYCLES) + moving * _QUEUED * bool(costly)
        busy = s.k * max(sharing * crowded, warps * passes)
        turns = tiles(points([self.group.time]), s.k)
        cycles = waves * (turns * _overlapped(alone, busy) + 2 * latency)
        merges = sum(work.parts(each, tile.sides) > 1 for each in work.folds)
        merging = merges * LAUNCH + work.merged_bytes(tile.sides) / device.bandwidth
        return _overlapped(cycles / clock(device), self._memory_seconds(tile)) + LAUNCH + merging


def _overlapped(first: float, second: float) -> float:
    """A little more than the longer of the two."""
    return float((first**3 + second**3) ** (1 / 3))
