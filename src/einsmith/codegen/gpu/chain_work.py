"""How much work a chain is, for any emitter's schedules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from einsmith.codegen.access import positions
from einsmith.codegen.gpu.chain_feeding import ChainFeeding, aligning_copies
from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, tiles
from einsmith.codegen.gpu.schedule import GpuScheduleT
from einsmith.devices.device import Device
from einsmith.devices.instructions import Instruction
from einsmith.ir.expr import Axis, Read
from einsmith.ir.walk import find
from einsmith.lower.chain_block import score_depth
from einsmith.lower.masks import block_sides, in_full_blocks, tile_edges, tilings
from einsmith.lower.schedule import Schedule
from einsmith.plan.chain import Chain
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import rate, usable
from einsmith.plan.score_terms import score_reads
from einsmith.plan.states import state_of

_STRADDLING = 0.5
"""A tile that straddles a mask's blocks does the work of both, and looks up each element's."""
_STORED_SHARE = 0.75
"""Of the blocks that a stored mask leaves: most are causal, or hide no whole block."""
_RESIDENT = (1, 2, 4)
"""Blocks for each multiprocessor, in a split chain."""
_MOST_PARTS = 128
_FEW_ROWS, _GROWN_CACHE = 64, 1024
_DECODING_ROWS = 16
_SOFTMAX_WORK = 10
_SOFTMAX_WAITS, _OWN_PRODUCTS = 0.89, 0.91
"""Fitted to an H200."""
_UNIT_BYTES = 27
"""What one multiprocessor reads from memory in a cycle, as measured on an H200."""


class ChainWork:
    def __init__(self, group: Group, device: Device, found: Chain) -> None:
        self.group, self.device, self.found = group, device, found
        self.depth = sum(points(fold.axes) for fold in found.scores)
        self.passes = found.passes
        self.bytes = traffic(group)
        self.score_reads = score_reads(found)
        self.is_forward = len(found.scores) == len(found.wide) == 1
        """Whether it has the two products of attention's forward pass."""
        self.has_few_rows = points(found.rows) <= _FEW_ROWS
        indices = (i for read in find(Read, *(p.b for p in found.products)) for i in read.indices)
        self.is_gathered = not all(index.is_index for index in indices)
        """Whether data says where the keys lie, as in a paged cache."""
        self.tilings = tilings(self.passes[0], found.middle)
        slacks = tile_edges(self.passes[0], self.tilings[0]).values()
        self.edges = len(slacks)
        self._ends_evenly = not found.wide and all(
            slack.terms.keys().isdisjoint(found.rows) for slack in slacks
        )
        self._blocks = block_sides(self.passes[0], self.tilings[0][-1])
        self.work = operations(*in_full_blocks(self.passes[0], self.tilings[0][-1])) / 2 + 2

    def structures(self, schedule_type: type[GpuScheduleT]) -> list[GpuScheduleT]:
        """Schedules without sizes: the innermost row axis on the dim, and all of them."""
        group, rows = self.group, self.found.rows
        return [
            schedule_type(
                "chain",
                positions(own, group.axes),
                positions(group.wide, group.axes),
                positions(depth, group.reduced),
            )
            for own in dict.fromkeys([rows[-1:], rows])
            for depth in self.tilings
        ]

    def length(self, tiled: Sequence[Axis]) -> int:
        """The points of these reduced axes that a schedule is chosen for."""
        return points(tiled)

    def blocks(self, s: Schedule) -> int:
        group = self.group
        rows, wide = points(group.axes[at] for at in s.rows), points(group.wide)
        return points(group.axes) // (rows * wide) * tiles(rows, s.m) * tiles(wide, s.n) * s.split

    def splits(self, s: GpuScheduleT, resident: Sequence[int] = _RESIDENT) -> list[GpuScheduleT]:
        """`s`, and where its blocks leave the device idle, with blocks that share their steps."""
        room = self.device.units / self.blocks(s)
        steps = tiles(self.length([self.group.reduced[at] for at in s.depth]), s.k)
        counts = (min(int(room * each), steps, _MOST_PARTS) for each in resident)
        is_open = room >= 1 and state_of(self.group)
        return [s, *(replace(s, split=n) for n in dict.fromkeys(counts) if n > 1 and is_open)]

    def streaming(self, count: float) -> float:
        """The seconds in which one multiprocessor reads so many bytes that no other one does."""
        return count / (_UNIT_BYTES * clock(self.device))

    def merging(self, s: Schedule) -> float:
        """The seconds of the kernel that merges the parts."""
        stored = 4 * s.split * points(self.group.axes)
        return (LAUNCH + LATENCY + 2 * stored / self.device.bandwidth) * (s.split > 1)

    def steps(self, s: Schedule) -> float:
        """The tiles of scores that a block makes, on average, once masks have skipped theirs."""
        reduced = self.group.reduced
        tiled = tuple(reduced[at] for at in s.depth)
        # A few rows have no triangle to skip, and a cache's length may leave all of its steps.
        edges = self.edges * (tiled == self.tilings[0] and not self.has_few_rows)
        steps = tiles(self.length(tiled), s.k) * len(self.passes)
        turns = points(reduced) // points(tiled)
        visited = steps / (1 << edges) + (0.5 + s.m / s.k / 2) * edges
        visited = min(visited, steps) if self._ends_evenly else visited
        rows = [self.group.axes[at] for at in s.rows]
        if self._blocks and self.score_reads:
            visited = steps * _STORED_SHARE
        sides = [(axis, s.m) for axis in rows] + [(axis, s.k) for axis in tiled]
        straddling = sum(self._blocks.get(axis, side) % side != 0 for axis, side in sides)
        return turns * max(visited / s.split, min(visited, 1)) * (1 + _STRADDLING * straddling)


class MatrixChainWork(ChainWork):
    """With its products on the best instructions that the device has for them."""

    depth_multiple = 0

    def __init__(
        self, group: Group, device: Device, found: Chain, named: Instruction | None = None
    ) -> None:
        """`named` is an instruction that a schedule gets only on request."""
        super().__init__(group, device, found)
        self.instruction = named.name if named else ""
        self._feedings: dict[tuple[str, ...], ChainFeeding] = {}
        offered = filter(None, (usable(each, device, group.tf32) for each in found.products))
        choices = [min(own, key=lambda choice: choice[0] != named) for own in offered]
        self.rate = min((rate(*each, device) for each in choices), default=device.peak("float32"))
        self.is_fast = bool(choices) and all(each.is_matrix_unit for each, _ in choices)
        self.itemsize = max((dtype.itemsize for _, dtype in choices), default=4)
        self.held = sum(score_depth(fold, 16, True, self.depth_multiple) for fold in found.scores)
        """The depth of the rows' operands, which stay in shared memory."""
        if self.has_few_rows and self.is_gathered:  # each tile has keys of its own
            keys = points(group.axes) // points((*found.rows, *group.wide)) * points(group.reduced)
            self.bytes = max(self.bytes, keys * (self.depth + points(group.wide)) * self.itemsize)

    @cached_property
    def stagings(self) -> list[tuple[str, ...]]:
        """No pre-pass; and those that align what the steps load, unless that is read once."""
        may_pay = not self.is_gathered and points(self.found.rows) > _DECODING_ROWS
        staged = aligning_copies(self.group, self.found, self.is_fast) if may_pay else ()
        return [(), staged] if any(staged) else [()]

    @property
    def softmax_share(self) -> float:
        """Of the vector work. The rest waits for no fold or exponential."""
        return min(_SOFTMAX_WORK / self.work, 1)

    def own_path(self, vector: float, multiplying: float) -> float:
        """The seconds of a forward step, if its warp groups had no others to hide their waits."""
        return (1 + _SOFTMAX_WAITS * self.softmax_share) * vector + _OWN_PRODUCTS * multiplying

    def feeding(self, s: Schedule) -> ChainFeeding:
        if s.staged not in self._feedings:
            self._feedings[s.staged] = ChainFeeding.of(
                self.group, self.found, s.staged, self.device
            )
        return self._feedings[s.staged]

    def length(self, tiled: Sequence[Axis]) -> int:
        """A few queries' keys of run-time length are a cache, which will outgrow its hint."""
        may_grow = self.has_few_rows and not all(isinstance(a.extent, int) for a in tiled)
        is_cache = may_grow and all(isinstance(a.extent, int) for a in self.found.rows)
        return max(points(tiled), _GROWN_CACHE * is_cache)
