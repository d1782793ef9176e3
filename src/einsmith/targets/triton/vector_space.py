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
    FAR,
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
    lane: int
    """The lane along which it moves least, by `step` elements, for `length` points."""
    step: int
    length: int
    continues: bool
    """Whether another lane carries on where that run ends."""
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
        if self.group.folds:
            inner = nearest(lead, axes) or axes[-1]
            rest = _without(axes, (inner,))
            yield self._layout(rest[-1:], (inner,))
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
        warp, repeats = self.device.warp, self._repeats(layout)
        least = min(warp, rows * cols * depth // 2)
        for m, n, k in itertools.product(
            powers(1, 256 if cols * depth > 1 else 1024, rows),
            powers(4 if cols > 4 else 1, 4096, cols),
            powers(1 if layout.cols else min(ceil_pow2(depth), 32), _LONGEST_ROW, depth),
        ):
            size = m * n * k
            if least <= size <= (_LONGEST_ROW if m == n == 1 else 8192):
                shares = (1, 4, 8) if len(repeats) > 1 else (4, 16, 32)
                counts = {min(max(size // (warp * share), 1), 16) for share in shares}
                for warps, repeat in itertools.product(sorted(counts), repeats):
                    if repeat == 1 or (size <= 1024 and m * repeat < 2 * rows):
                        sized = replace(layout, m=m, n=n, k=k, warps=warps, repeat=repeat)
                        yield from self._splits(sized)

    def _repeats(self, layout: Schedule) -> list[int]:
        """Copies pay where neighbouring rows share loads, or the rows are too few for a lane."""
        if not layout.rows or self.scan:
            return [1]
        last = points([self.group.axes[layout.rows[-1]]])
        if 1 < last < 8 and len(layout.rows) == 1:
            return [1, last]
        streams = self._streams_of(layout)
        if any(each.slides > 1 or (each.is_inside and not each.lanes[0]) for each in streams):
            even = (each for each in (4, 8, 16) if last % each == 0 or len(layout.rows) == 1)
            return [1, *(each for each in even if each * layout.unroll <= 512)]
        return [1]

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
        r, c, d, o, s = (points(each) for each in (rows, cols, depth, others, serial))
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
        return [self._stream(access, lanes, copied.get(access, "")) for access in self.accesses]

    def _stream(self, access: Read, lanes: list[Axes], mode: str) -> _Stream:
        group = self.group
        if self.scan and lanes[2] and self.scan.axis in access.free:
            lanes = [*lanes[:2], (self.scan.axis,)]
        moves = tuple(not access.free.isdisjoint(lane) for lane in lanes)
        walks = [tail(access, lane) for lane in lanes]
        steps = [stride(access, walk[-1]) or FAR if walk else FAR for walk in walks]
        closest = steps.index(min(steps))
        step, length = steps[closest], points(walks[closest])
        if mode in ("depth", "lane"):
            closest = 2 if mode == "depth" else int(moves[1])
            step, length = 1, points(lanes[closest])
        windows = [index.free for index in access.indices if len(index.free) > 1]
        sliding = [free for free in windows if lanes[0] and lanes[0][-1] in free]
        twins = [r for r in group.reads if r.tensor == access.tensor and r.free == access.free]
        slides = points(sliding[0] & set(group.reduced)) if sliding else math.isqrt(len(twins))
        shifted = any(Linear.of(r.indices[-1]).constant % 8 for r in twins if r.indices)
        is_whole = is_aligned(access.tensor) and not windows and not shifted
        rest = [
            a for a in access.free if a not in walks[closest] and stride(access, a) == step * length
        ]
        return _Stream(
            min(weight(access), self.bytes) // max(len(twins), 1),
            access.dtype.itemsize,
            moves,
            closest,
            step,
            length,
            any(axis in lane[-1:] for axis in rest for lane in lanes),
            step == 1 and (bool(mode) or is_whole),
            bool(self.scan) or not access.free.isdisjoint(group.reduced),
            max(slides, 1) if moves[0] else 1,
            all(walk == lane or not on for walk, lane, on in zip(walks, lanes, moves, strict=True)),
        )

    def _thread_shape(self, s: Schedule) -> tuple[list[float], int]:
        """A thread's elements along each lane, and how many of them are neighbours in memory."""
        threads, sides = s.warps * self.device.warp, (s.m, s.n, s.k)
        itemsize = self.accesses[0].dtype.itemsize if self.accesses else 4
        width = max(min(16 // itemsize, s.m * s.n * s.k // threads), 1)
        shape, step = [1.0] * 3, width
        for lane in (1, 2, 0):
            spread = min(threads, max(sides[lane] // step, 1))
            shape[lane], threads = sides[lane] / spread, threads // spread
            step = 1 if sides[lane] > 1 else step
        return shape, width

    def estimate(self, s: Schedule) -> float:
        device, group = self.device, self.group
        blocks, steps = self._counts(s)
        sides, (shape, neighbours) = (s.m, s.n, s.k), self._thread_shape(s)
        share, turns_inside = math.prod(shape) * s.repeat, tiles(steps, s.unroll)
        rounds = 1 if steps == 1 else max(self.passes, 1)
        outer_steps = steps if group.sweeps or self.scan else 1
        instructions = share * (self.inner_work * steps + self.outer_work * outer_steps)
        instructions += 25 + 8 * turns_inside * rounds
        fastest = 1 if s.n > 1 else 2 if s.k > 1 else 0
        wasted = flight = wavefronts = loaded = 0.0
        for stream in self._streams_of(s):
            own = math.prod(count for count, on in zip(shape, stream.lanes, strict=True) if on)
            count = math.prod(side for side, on in zip(sides, stream.lanes, strict=True) if on)
            copies = (s.repeat + stream.slides - 1) / stream.slides if stream.lanes[0] else 1
            length = min(sides[stream.lane] * (s.repeat if stream.lane == 0 else 1), stream.length)
            is_long = stream.continues and length == stream.length
            run_bytes = stream.itemsize * (256 if is_long else length if stream.step <= 4 else 1)
            is_wide = stream.is_aligned and (stream.lane == fastest or count == s.m * s.n * s.k)
            width = min(16 // stream.itemsize, length, own) if is_wide else 1
            loads = copies * (steps * rounds if stream.is_inside else 1) * own / width
            instructions += loads * (1.5 if stream.is_flat else 6)
            # The lines that one instruction of a warp touches.
            reach = min(count, device.warp * max(neighbours, width)) * stream.itemsize
            lines = reach * min(stream.step, 4) / min(run_bytes * min(stream.step, 4), 128)
            wavefronts += loads * s.warps * min(max(lines, 1) + (not stream.is_aligned) / 2, 32)
            waste = max(32 / run_bytes, 1) * (1 + 8 / max(run_bytes, 32)) - 1
            wasted += stream.size * waste / (1 if stream.size * 4 > self.bytes else 8)
            at_once = copies * (min(s.unroll, steps) if stream.is_inside else 1)
            flight += count * stream.itemsize * at_once * (stream.size * 8 >= self.bytes) / 2
            loaded += own * at_once * (stream.itemsize / 4 if width > 1 else 1)
        if s.k > 1:
            crossing = 2 * math.log2(min(s.k, 32)) + 25 * (s.warps > s.m or s.n > 1)
            crossings = shape[0] * shape[1] * s.repeat * (steps * 3 if self.scan else 1)
            instructions += len(group.folds) * crossing * crossings
        registers = 20 + share * (0.5 + 0.5 * len(group.folds)) + 0.7 * loaded
        resident = resident_blocks(device, s.warps, registers, 0)
        if not resident:
            return math.inf
        active, turns = min(blocks, resident * device.units), tiles(blocks, device.units)
        issuing = turns * instructions * max(s.warps, 6 / min(resident, turns)) / 4 / clock(device)
        saturation = active * max(flight, 32) / (device.bandwidth * LATENCY)
        moved = self.bytes * (1 + 0.3 * (rounds - 1)) + wasted
        moving = moved / device.bandwidth * (1 + 0.25 / saturation)
        waiting = tiles(blocks, active) * turns_inside * rounds * LATENCY * 0.6
        parts = (0.7 * issuing, turns * wavefronts / clock(device), moving, waiting, blocks * 1e-9)
        total = (0.9 * max(parts) + 0.1 * sum(parts)) * max(registers / 160, 1) ** 2 + LAUNCH
        if s.split > 1:
            parts_size = 4 * s.split * points(self.axes)
            total += LAUNCH + (total if self.scan else copy_seconds(device, parts_size))
        if any(s.staged):
            reads = (
                main_read(o) for o, mode in zip(operands(group), s.staged, strict=False) if mode
            )
            total += LAUNCH + copy_seconds(device, sum(weight(read) for read in reads if read))
        return total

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
        near += scaled(s, "repeat") if s.rows and not self.scan else ()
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
