"""Schedules for the vector unit: maps, reductions, windows, other semirings and scans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from einsmith.devices.device import Device
from einsmith.ir.expr import Axis, Read
from einsmith.ir.linear import Linear
from einsmith.lower.schedule import Schedule
from einsmith.lower.staging import operands
from einsmith.plan.contraction import has_reuse
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.rescale import in_passes
from einsmith.plan.scan import running_fold
from einsmith.targets.access import (
    accesses,
    is_aligned,
    main_read,
    nearest,
    positions,
    run,
    stride,
    tail,
    weight,
)
from einsmith.targets.triton.machine import (
    LATENCY,
    LAUNCH,
    MOST_REGISTERS,
    ceil_pow2,
    clock,
    copy_seconds,
    powers,
    resident_blocks,
    scaled,
    tiles,
)

_WINDOW = 128
"""A reduction of up to this many terms can be written out whole."""
_LONGEST_ROW = 1 << 15
Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class _Stream:
    """One access as a layout sees it. Lanes are numbered rows, columns, depth."""

    size: int
    itemsize: int
    lanes: tuple[bool, ...]
    contiguous: int | None
    length: int
    """Elements in a contiguous run."""
    is_aligned: bool
    is_inside: bool
    """Whether it happens at each step of the reduction."""
    slides: int
    """The extent of the window that it moves along the rows."""
    is_flat: bool
    """Whether its address needs no division."""


class VectorSpace:
    def __init__(self, group: Group, device: Device) -> None:
        self.group, self.device = group, device
        self.accesses = accesses(group)
        self.scan = running_fold(group.folds[0]) if group.kind == "scan" else None
        self.axes = tuple(a for a in group.axes if not (self.scan and a is self.scan.axis))
        self.bytes = traffic(group)
        self.inner_work = sum(operations(fold.body) + 1 for fold in group.folds)
        self.outer_work = operations(*group.expressions) + 2
        self.passes = len(in_passes(group.folds)) + group.sweeps
        self._streams = cache(self._find_streams)
        self._sizes = cache(self._find_sizes)

    def candidates(self) -> list[Schedule]:
        found = []
        for layout in dict.fromkeys(self._layouts()):
            best = sorted(self._sized(layout), key=self.estimate)
            found += best[:12] + [s for s in best if s.split == 1][:1]
        return found

    def _layout(self, rows: Axes, cols: Axes, depth: Axes = (), unroll: int = 1) -> Schedule:
        group = self.group
        return Schedule(
            group.kind,
            positions(rows, group.axes),
            positions(cols, group.axes),
            positions(depth, group.reduced),
            unroll=unroll,
            overlap="pdl" in self.device.features,
        )

    def _layouts(self) -> Iterator[Schedule]:
        group, axes = self.group, self.axes
        if not self.accesses:
            yield self._layout((), axes[-1:], group.reduced if group.folds else ())
            return
        lead = self.accesses[0]
        moving = [read for read in group.reads if not read.free.isdisjoint(group.reduced)]
        heavy = max(moving or group.reads or [lead], key=weight)
        if not group.folds:
            yield from self._map_layouts(lead, heavy)
            return
        closest = nearest(heavy, (*axes, *group.reduced))
        cols = run(heavy, axes) or axes[-1:]
        depth = run(heavy, group.reduced) or group.reduced[-1:]
        rest = tuple(axis for axis in group.reduced if axis not in depth)
        if closest in group.reduced or not axes or group.sweeps:
            flat = axes if all(isinstance(axis.extent, int) for axis in axes) else axes[-1:]
            yield self._layout(flat, (), group.reduced)
            if rest and points(rest) <= 16:
                layout = self._layout(flat, (), depth, points(rest))
                yield from (layout, self._staged(layout, "depth", depth))
            elif rest:
                yield self._layout(flat, (), depth)
        if closest not in group.reduced and axes:
            yield self._layout((), cols, group.reduced)
            yield self._layout(_without(axes, cols)[-1:], cols, group.reduced)
        if (
            axes
            and not self.scan
            and (points(group.reduced) <= _WINDOW or any(map(has_reuse, group.folds)))
        ):
            unroll = points(group.reduced) if points(group.reduced) <= _WINDOW else 4
            for layout in self._map_layouts(lead, heavy):
                layout = replace(layout, unroll=max(unroll, 1))
                lanes = tuple(group.axes[at] for at in layout.rows + layout.cols)
                yield from (layout, self._staged(layout, "lane", lanes))
        if self.scan and axes:
            yield self._layout((), cols, unroll=8)

    def _map_layouts(self, lead: Read, heavy: Read) -> Iterator[Schedule]:
        axes = self.axes
        even = run(lead, axes, self.accesses) or axes[-1:]
        for cols in (even, run(lead, axes) or even):
            rest = _without(axes, cols)
            yield self._layout(run(lead, rest, self.accesses) or rest[-1:], cols)
            yield self._layout(run(heavy, rest) or rest[-1:], cols)
        across = run(heavy, _without(axes, even[-1:]))
        if across and nearest(heavy, axes) is not even[-1]:
            yield self._layout(across, run(lead, _without(axes, across)) or even[-1:])
        sideways = [axis for axis in _without(axes, even) if not stride(heavy, axis)]
        if sideways and self.group.folds:
            yield self._layout((sideways[-1],), even)

    def _staged(self, layout: Schedule, mode: str, inner: Axes) -> Schedule:
        """The layout, with a copy of each reused operand that does not run along `inner`."""
        visits = points(self.group.axes) * points(self.group.reduced)

        def needs_copy(read: Read | None) -> bool:
            closest = read and nearest(read, (*self.group.axes, *self.group.reduced))
            is_reused = read is not None and points(read.free) * 16 <= visits
            return (
                is_reused
                and read is not None
                and not read.free.isdisjoint(inner)
                and closest not in inner
            )

        modes = tuple(mode * needs_copy(main_read(each)) for each in operands(self.group))
        return replace(layout, staged=modes) if any(modes) else layout

    def _sized(self, layout: Schedule) -> Iterator[Schedule]:
        rows, cols, depth, _, _ = self._sizes(layout.rows, layout.cols, layout.depth)
        slides = any(stream.slides > 1 for stream in self._streams_of(layout))
        repeats = (
            [1, *powers(4, 16, rows)]
            if layout.rows and (slides or layout.unroll > 1) and not self.scan
            else [1]
        )
        total = rows * cols * depth
        for m, n, k in itertools.product(
            powers(1, 256, rows) if cols > 1 or depth > 1 else powers(1, 1024, rows),
            powers(4 if cols > 4 else 1, 4096, cols),
            powers(min(ceil_pow2(depth), 32) if not layout.cols else 1, _LONGEST_ROW, depth),
        ):
            size = m * n * k
            if (size < 128 and size * 2 <= total and size < 64) or size > (
                _LONGEST_ROW if m == n == 1 else 8192
            ):
                continue
            fitting = {min(max(size // (self.device.warp * each), 1), 16) for each in (8, 32)}
            for warps, repeat in itertools.product(
                fitting | ({4} if 128 <= size <= 1024 else set()), repeats
            ):
                if repeat * layout.unroll <= 512 and (
                    repeat == 1 or (size <= 512 and m * repeat < 2 * rows)
                ):
                    schedule = replace(layout, m=m, n=n, k=k, warps=warps, repeat=repeat)
                    yield from self._splits(schedule)

    def _splits(self, schedule: Schedule) -> Iterator[Schedule]:
        yield schedule
        blocks, steps = self._counts(schedule)
        wanted = self.device.units * 32 // schedule.warps
        if self.group.is_splittable and blocks * 2 <= wanted and steps >= 8:
            yield replace(
                schedule, split=min(wanted // blocks, steps // 2, 256 if self.scan else 1024)
            )

    def _find_sizes(self, *layout: tuple[int, ...]) -> tuple[int, int, int, int, int]:
        """The points on each lane, in the rest of the grid, and in the rest of the reduction."""
        group = self.group
        rows, cols, depth = (
            tuple(pool[at] for at in own)
            for pool, own in zip((group.axes, group.axes, group.reduced), layout, strict=True)
        )
        others, serial = _without(self.axes, rows + cols), _without(group.reduced, depth)
        r, c, d, o, s = (max(points(each), 1) for each in (rows, cols, depth, others, serial))
        return r, c, d, o, s

    def _counts(self, s: Schedule) -> tuple[int, int]:
        rows, cols, depth, others, serial = self._sizes(s.rows, s.cols, s.depth)
        blocks = others * tiles(rows, s.m * s.repeat) * tiles(cols, s.n) * s.split
        return blocks, tiles(serial * tiles(depth, s.k), s.split)

    def _streams_of(self, s: Schedule) -> list[_Stream]:
        return self._streams(s.rows, s.cols, s.depth, s.staged)

    def _find_streams(
        self,
        rows: tuple[int, ...],
        cols: tuple[int, ...],
        depth: tuple[int, ...],
        staged: tuple[str, ...],
    ) -> list[_Stream]:
        group = self.group
        lanes = [tuple(group.axes[at] for at in side) for side in (rows, cols)]
        lanes.append(tuple(group.reduced[at] for at in depth))
        copied = {
            main_read(each): mode
            for each, mode in zip(operands(group), staged, strict=False)
            if mode
        }
        streams = []
        for access in self.accesses:
            own = [
                lane + ((self.scan.axis,) if self.scan and at == 2 and lane else ())
                for at, lane in enumerate(lanes)
            ]
            moves = tuple(not access.free.isdisjoint(lane) for lane in own)
            walks = [tail(access, lane) for lane in own]
            near = [
                at for at, walk in enumerate(walks) if walk and 0 < stride(access, walk[-1]) <= 2
            ]
            if access in copied:
                near = [at for at in ((2,) if copied[access] == "depth" else (1, 0)) if moves[at]]
            windows = [index.free for index in access.indices if len(index.free) > 1]
            sliding = [free for free in windows if not free.isdisjoint(lanes[0])]
            twins = [r for r in group.reads if r.tensor == access.tensor and r.free == access.free]
            slides = points(sliding[0] & set(group.reduced)) if sliding else math.isqrt(len(twins))
            offset = Linear.of(access.tensor.offset(access.indices)).constant
            streams.append(
                _Stream(
                    min(weight(access), self.bytes) // max(len(twins), 1),
                    access.dtype.itemsize,
                    moves,
                    near[0] if near else None,
                    points(walks[near[0]] or own[near[0]]) if near else 1,
                    access in copied
                    or (is_aligned(access.tensor) and not windows and offset % 8 == 0),
                    bool(self.scan) or not access.free.isdisjoint(group.reduced),
                    max(slides, 1),
                    all(
                        len(walk) == len(lane) or not moved
                        for walk, lane, moved in zip(walks, lanes, moves, strict=True)
                    ),
                )
            )
        return streams

    def estimate(self, s: Schedule) -> float:
        device, group = self.device, self.group
        (blocks, steps), threads = self._counts(s), s.warps * device.warp
        sides, size = (s.m, s.n, s.k), s.m * s.n * s.k
        share = max(size / threads, 1) * s.repeat
        rounds = 1 if steps == 1 else max(self.passes, 1)
        instructions = share * (
            self.inner_work * steps + self.outer_work * (steps if group.sweeps or self.scan else 1)
        )
        instructions += 25 + 8 * tiles(steps, s.unroll) * rounds
        wasted = flight = fetches = 0.0
        for stream in self._streams_of(s):
            count = math.prod(
                side for side, moves in zip(sides, stream.lanes, strict=True) if moves
            )
            copies = (s.repeat + stream.slides - 1) / stream.slides if stream.lanes[0] else 1
            length = (
                1 if stream.contiguous is None else min(sides[stream.contiguous], stream.length)
            )
            run_bytes = length * stream.itemsize
            width = (
                min(16 // stream.itemsize, length, max(count // threads, 1))
                if stream.is_aligned
                else 1
            )
            times = copies * (steps * rounds if stream.is_inside else 1)
            instructions += times * max(count / threads / width, 1) * (2 if stream.is_flat else 10)
            fetches += (
                times * count * stream.itemsize / min(run_bytes, 128 if stream.is_aligned else 48)
            )
            wasted += (
                stream.size
                * (max(32 / run_bytes, 1) * (1 + 8 / max(run_bytes, 32)) - 1)
                / (1 if stream.size * 4 > self.bytes else 8)
            )
            flight += (
                count
                * stream.itemsize
                * copies
                * min(s.unroll, 4)
                * (stream.size * 8 >= self.bytes)
                / 2
            )
        if s.k > 1:
            crossing = math.log2(min(s.k, 32)) * 2 + 25 * (s.k * s.n > 256 or s.n > 1)
            instructions += (
                len(group.folds)
                * crossing
                * max(s.m * s.n / threads, 1)
                * (steps * 3 if self.scan else 1)
            )
        registers = 24 + share * (1.2 + 0.5 * len(group.folds)) * (2 if self.scan else 1)
        resident = resident_blocks(device, s.warps, registers, 0)
        if not resident:
            return math.inf
        active = min(blocks, resident * device.units)
        turns = tiles(blocks, device.units)
        issuing = turns * instructions * max(s.warps, 4 / min(resident, turns)) / 4 / clock(device)
        fetching = turns * fetches / clock(device)
        saturation = active * max(flight, 32) / (device.bandwidth * LATENCY)
        moving = (
            (self.bytes + wasted + 0.3 * self.bytes * (rounds - 1))
            / device.bandwidth
            * (1 + 0.25 / saturation)
        )
        waiting = tiles(blocks, active) * tiles(steps, min(s.unroll, 16)) * rounds * LATENCY * 0.6
        parts = (issuing, fetching, moving, waiting, blocks * 0.7e-9)
        total = (max(parts) + 0.1 * sum(parts)) * (3 if registers > MOST_REGISTERS else 1) + LAUNCH
        if s.split > 1:
            total += LAUNCH + (
                total if self.scan else copy_seconds(device, 4 * s.split * points(self.axes))
            )
        copied = (
            [
                weight(r)
                for each, mode in zip(operands(group), s.staged, strict=False)
                if mode and (r := main_read(each))
            ]
            if s.staged
            else []
        )
        return total + (LAUNCH + copy_seconds(device, sum(copied)) if copied else 0)

    def neighbours(self, s: Schedule) -> list[Schedule]:
        fields = [name for name, axes in (("m", s.rows), ("n", s.cols), ("k", s.depth)) if axes]
        near = [*scaled(s, *fields, "warps"), replace(s, overlap=not s.overlap)]
        near += [
            replace(each, warps=each.warps * 2)
            for each in scaled(s, *fields)
            if each.m * each.n * each.k > s.m * s.n * s.k
        ]
        if s.rows and s.cols:
            near += [replace(s, m=s.m * 2, n=s.n // 2), replace(s, m=s.m // 2, n=s.n * 2)]
            near += [
                replace(s, tma="" if s.tma else "all"),
                replace(s, swizzle=1 if s.swizzle > 1 else 8),
            ]
        near += scaled(s, "repeat") if s.rows else ()
        if self._counts(replace(s, split=1))[1] > 1:
            near += [*scaled(s, "split", "unroll"), replace(s, stages=1 if s.stages > 1 else 3)]
            near += [replace(s, staged=("pad",))] * (s.unroll > 1 and not s.staged)
        return [
            each
            for each in near
            if min(each.m, each.n) > 0 and self.estimate(each) < 3 * self.estimate(s)
        ]


def _without(axes: Axes, taken: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in taken)
