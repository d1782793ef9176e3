"""Maps, reductions on the vector unit, and scans."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.access import accesses, main_read, nearest, run, stride, weight
from einsmith.codegen.cpu.nests import UNROLL_BUDGET
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.model import (
    Axes,
    CpuCostModel,
    count,
    in_memory_order,
    is_fixed,
    is_padded,
    resized,
    size,
    spans,
    tile_for,
    walk_of,
)
from einsmith.ir.expr import Apply, Axis, Expr, Fold, Read, as_expr
from einsmith.ir.walk import find, hint, substitute, walk
from einsmith.lower.parts import most_turns
from einsmith.lower.scalars import within
from einsmith.lower.span import ReductionNest, Span
from einsmith.lower.staging import operands
from einsmith.plan.contraction import matrix_vector
from einsmith.plan.cost import node_cost, operations, size_in_bytes
from einsmith.plan.group import Group, elements
from einsmith.plan.scan import running_fold

_BLOCK = 8192
"""Elements in a block of a map."""
_SCANNED = 128
"""Elements in a tile of a scan. In a longer one, reading and writing no longer overlap."""
_LONGEST_KEPT_ROW = 1 << 15
_MOST_COPIES = 3
"""Each is a kernel to build, and a small product that is written out has dozens of reads."""
_LATENCY = 4
"""The cycles from one addition to the next that needs its result."""
_REFETCH = 0.2
"""The cycles for an element that another block has read, and that has left the cache since."""
_PRIVATE_RUN, _SHARED_LINE = 256, 200
"""A run of fewer bytes shares lines, or prefetched ones, with its neighbour, at so many cycles."""
_GATHERS_AHEAD = 32
"""How many turns early a row that data picks is prefetched."""
_STREAMS, _LINES_AHEAD, _LEAST_STREAMED = 8, 12, 64 << 10
"""For a matrix of at least so many bytes: the rows in flight, and how far each is prefetched."""
_STREAMED = 0.75
"""The time that they take, beside neighbouring rows with no prefetch."""


class SweepSpace(CpuCostModel):
    def candidates(self) -> list[CpuSchedule]:
        if self.group.kind != "reduce":
            return self.with_threads(map(self._in_turns, [*self._summing_maps()] or self._maps()))
        usual = map(self._in_turns, [*self._along_terms(), *self._along_results()])
        return [*self._streams(), *self.with_threads(usual)]

    def _streams(self) -> Iterator[CpuSchedule]:
        """A matrix times a vector, as a few long streams through the matrix for each thread.

        A core keeps more reads in flight on several pages than on one. The matrix is taken to be in
        memory whatever its size, since a model's other weights pass through the cache between uses.
        """
        found = matrix_vector(self.group)
        if found is None or self.group.partials or size(found.rows) < size(self.group.axes):
            return
        matrices = [read for product in found.products if (read := main_read(product.a))]
        if sum(map(weight, matrices)) < _LEAST_STREAMED:
            return
        height, rows = max(_STREAMS // len(matrices), 2), run(matrices[0], found.rows)
        if size(rows) < 4 * height * self.device.units:
            return
        depth = run(matrices[0], self.group.reduced) or self.group.reduced[-1:]
        if all(depth and _is_contiguous(each, depth[-1], self.width) for each in matrices):
            base = self.placed("reduce", rows, (), depth)
            k = self._tile(depth, self.width)
            yield replace(base, m=height, k=k, interleave=True, stages=_LINES_AHEAD)

    def estimate(self, schedule: CpuSchedule) -> float:
        if not schedule.interleave:
            return super().estimate(schedule)
        plain = replace(schedule, interleave=False, stages=1)
        return _STREAMED * min(map(super().estimate, [plain, replace(plain, threaded=False)]))

    def _summing_maps(self) -> Iterator[CpuSchedule]:
        """One row at a time, which is added to a row of partial sums that stays in the cache."""
        if partials := self.group.partials:
            kept = tuple(axis for axis in self.group.axes if axis not in partials.summed)
            is_dense = nearest(max(accesses(self.group), key=weight), self.group.axes) in kept
            for cols in self._dims(kept) if is_dense else ():
                base = self.placed("map", partials.summed, cols, ())
                yield replace(base, n=self._tile(cols, _BLOCK // 4))

    def _in_turns(self, schedule: CpuSchedule) -> CpuSchedule:
        """With as few partial sums as leave each thread some blocks."""
        rows = count(size(self.axes(schedule)[0]), schedule.m)
        turns = min(most_turns(self.group, schedule), rows // (4 * self.device.units))
        return replace(schedule, turns=max(turns, 1))

    def _dims(self, axes: Axes) -> list[Axes]:
        """The runs of `axes` that are worth a vector."""
        every = accesses(self.group)
        found = []
        for access in sorted(every, key=weight, reverse=True)[:3] + every[:1]:
            found += [run(access, axes, every), run(access, axes), run(access, axes)[-1:]]
        return [dim for dim in dict.fromkeys(found) if dim] or [axes[-1:]]

    def _rows(self, cols: Axes) -> list[Axes]:
        rest = tuple(axis for axis in self.group.axes if axis not in cols)
        every = sorted(accesses(self.group), key=weight, reverse=True)[:3]
        found = [(axis,) for access in every if (axis := nearest(access, rest))]
        transposed = [a for a in every if cols and stride(a, cols[-1]) > 4]
        return list(dict.fromkeys([*(run(a, rest) for a in transposed), *found, rest[-1:]]))

    def _maps(self) -> Iterator[CpuSchedule]:
        for cols in self._dims(self.group.axes):
            for rows in self._rows(cols):
                base = self.placed("map", rows, cols, ())
                is_transposed = any(
                    cols and stride(each, cols[-1]) > 1 for each in self.group.reads
                )
                for most in (_BLOCK // 2, 128, 32) if is_transposed else (_BLOCK // 2,):
                    n = self._tile(cols, most)
                    m = tile_for(rows, max(_BLOCK // n, 1), self.width if n <= 128 else 1)
                    yield replace(base, m=min(m, size(rows)) if is_fixed(rows) else m, n=n)

    def _tile(self, dim: Axes, most: int) -> int:
        tile = tile_for(dim, most, self.width)
        return min(tile, size(dim)) if is_fixed(dim) else tile

    def _along_terms(self) -> Iterator[CpuSchedule]:
        """Reductions whose vectors hold terms of one total."""
        group, width, terms = self.group, self.width, size(self.group.reduced)
        for depth in self._dims(group.reduced):
            for rows in self._rows(())[:2]:
                base = self.placed("reduce", rows, (), depth)
                for m, vectors in ((1, 4), (1, 8), (4, 2), (4, 1), (8, 1)):
                    tile = replace(base, m=tile_for(rows, m), k=self._tile(depth, vectors * width))
                    yield from self._split(tile, count(size(group.axes), tile.m))
            whole = self._tile(group.reduced, _LONGEST_KEPT_ROW)
            is_whole = len(depth) == len(group.reduced) and is_fixed(depth) and whole >= terms
            if is_whole and not group.is_single_pass:
                summed = group.partials.summed if group.partials else ()
                yield replace(self.placed("reduce", summed, (), depth), k=whole)

    def _along_results(self) -> Iterator[CpuSchedule]:
        """Reductions whose vectors hold a term each of several totals."""
        group, width = self.group, self.width
        if not group.axes:
            return
        terms, held = size(group.reduced), self.device.registers * 3 // 4
        fixed = [axis.extent for axis in reversed(group.reduced) if isinstance(axis.extent, int)]
        unroll = terms if terms <= 9 else fixed[0] if fixed and 1 < fixed[0] <= 9 else 1
        ahead = _GATHERS_AHEAD if self._looks_up() else 1
        unroll = 2 if ahead > 1 and unroll == 1 else unroll
        # Tiles of totals that fill the registers, and then rows that are kept in cache.
        tiles = [(1, held * width), (held // 4, 4 * width), (held // 2, 2 * width)]
        tiles += [(held // 3, 2 * width), (held * 2 // 3, width), (held // 3, width)]
        tiles += [(2, 4 * width)] * (unroll > 1)  # few enough to unroll with a wide window
        tiles += [(1, 8 * width), (1, 512), (1, 4096)]
        for cols in self._dims(group.axes):
            for rows in self._rows(cols)[:3]:
                base = replace(self.placed("reduce", rows, cols, ()), unroll=unroll, stages=ahead)
                for m, n in tiles:
                    tile = replace(base, m=tile_for(rows, m), n=self._tile(cols, n))
                    for staged in self._stagings(cols):
                        blocks = count(size(group.axes), tile.m * tile.n)
                        yield from self._split(replace(tile, staged=staged), blocks)

    def _looks_up(self) -> bool:
        """Whether data picks rows of a tensor that is too large for the cache."""
        picked = (r for r in self.group.reads if not all(index.is_index for index in r.indices))
        return any(size_in_bytes(read.tensor) > self.device.cache_bytes for read in picked)

    def _split(self, schedule: CpuSchedule, blocks: int) -> Iterator[CpuSchedule]:
        parts = self.splits(blocks, size(self.group.reduced) // schedule.k)
        return (replace(schedule, split=each) for each in parts)

    def _stagings(self, cols: Axes) -> list[tuple[str, ...]]:
        """A copy pays only where each element is then read several times."""
        visits = size(self.group.axes) * size(self.group.reduced)

        def mode(operand: object) -> str:
            if not isinstance(operand, Read) or not all(i.is_index for i in operand.indices):
                return ""
            if visits < 4 * _elements_read(operand):
                return ""
            return "lane" if stride(operand, cols[-1]) > 1 else "pad" * is_padded(operand)

        modes = tuple(map(mode, operands(self.group)))
        reordered = tuple(each * (each == "lane") for each in modes)
        few = (each for each in (reordered, modes) if 0 < sum(map(bool, each)) <= _MOST_COPIES)
        return [(), *dict.fromkeys(few)]

    def cycles(self, group: Group, schedule: CpuSchedule) -> tuple[float, float]:
        rows, cols, depth = self.axes(schedule)
        m, n, k, width = schedule.m, schedule.n, schedule.k, self.width
        dim, length = (cols, n) if n > 1 else (depth, k) if k > 1 else (rows, m)
        across, height = (rows, m) if n > 1 or k > 1 else ((), 1)
        vectors = count(length, width)
        tiles = count(size(rows), m) * count(size(cols), n)
        blocks = size(group.axes) / size(rows) / size(cols) * tiles
        steps = size(group.reduced) / size(depth) * count(size(depth), k)
        held = height * vectors * len(group.folds) if group.is_single_pass else height * vectors
        in_registers = held + min(height, vectors) * (height > 1) + 2 <= self.device.registers

        taps = _written_out(group.reduced, depth, schedule.unroll)
        statement = held * size(taps) * operations(*(fold.body for fold in group.folds))
        is_unrolled = in_registers and statement <= UNROLL_BUDGET

        def readers(access: Read) -> float:
            """How many blocks read each of its elements."""
            absent = size(axis for axis in group.axes if axis not in access.free)
            shared = 1 if spans(access, rows) else min(m, size(rows))
            return max(absent / shared / (1 if spans(access, cols) else min(n, size(cols))), 1)

        def masking(access: Read) -> float:
            """For a vector. Masks are constants where one tile spans all that they depend on."""
            inside = within(access.tensor, access.indices)
            if spans(inside, dim):
                return 0.1 if len(dim) == 1 and length >= size(dim) and is_fixed(dim) else 1.5
            return 0.3 if is_unrolled and len(across) == 1 else 2

        def touch(access: Read, shared: bool, store: bool = False) -> float:
            copies: float = 1 if shared and not spans(access, across) else height
            if not spans(access, dim):
                return copies * 0.5
            each = self.access_cycles(access, dim, across, store)
            if is_padded(access):
                each += masking(access)
            if is_unrolled and (slid := _sliding(access, across, taps)):
                further = (height - 1) * stride(access, across[-1]) / slid / size(taps[-1:])
                copies = min(1 + further, copies)
            fresh = min(elements(access.tensor) / size(access.free), 1)  # windows overlap in cache
            # The prefetchers need long runs, and a short one wastes part of a cache line.
            step, restart = walk_of(access, dim)[0], 0.0
            if weight(access) > self.device.cache_bytes:
                is_huge = size_in_bytes(access.tensor) > 4 * self.device.cache_bytes
                each += _REFETCH * (1 + 2 * is_huge) * width * (1 - 1 / readers(access)) * fresh
                if step > 4 and across and walk_of(access, across)[0] == 1:
                    restart = 40 * length / height**2
                elif step <= 4 and length < size(dim) and dim is not depth:
                    restart = 40 * (steps > 1 or height > 4)
            return copies * (vectors * each + restart * fresh)

        def work(roots: list[Expr], reads: list[Read], shared: bool) -> float:
            once = 0 if shared or height == 1 else _operations_without(roots, across)
            arithmetic = (
                vectors * (height * max(operations(*roots) - len(reads) - once, 1) + once) / 2
            )
            memory = sum(touch(read, shared) for read in reads)
            return max(arithmetic, memory) + 0.3 * min(arithmetic, memory) + 1

        total = 0.0
        for fold in group.folds:
            reads = find(Read, fold.body) if group.is_single_pass else outer_reads(fold.body)
            step = work([fold.body], reads, is_unrolled) + height * vectors * 0.25
            spill = 0 if is_unrolled or steps == 1 else height * vectors / schedule.unroll
            total += steps * max(step + spill, _LATENCY) + height * 12 * (dim is depth)
        values = [write.value for write in group.writes]
        stores = sum(touch(place, False, True) for place in accesses(group)[: len(group.writes)])
        finish = work(values, outer_reads(*values), False) + stores
        if group.sweeps and steps == 1:
            finish *= 0.7  # what is costly was kept
        if not group.is_single_pass and dim is depth:
            is_reread = m * size(depth) * self.itemsize > self.device.local_bytes / 2
            total *= 1.5 if is_reread and m > 1 else 1
        total += finish * (steps if group.sweeps or group.kind == "map" else 1)
        ragged = size(dim) % length != 0 or length % width != 0
        edges = 0.15 + (0.5 if group.folds else 2) / vectors
        total *= 1 + edges * ragged / count(size(dim), length)
        total += self._false_sharing(group, schedule)
        return total * blocks, blocks * schedule.split

    def _false_sharing(self, group: Group, schedule: CpuSchedule) -> float:
        """A block's cycles spent on cache lines that other threads write too.

        A norm of channels-last images has them, if each block takes a few of the channels.
        """
        rows, cols, _ = self.axes(schedule)
        total = 0.0
        for write in (each for each in group.writes if each.sweeps and self.device.units > 1):
            place = Read(write.tensor, write.indices)
            for axis in (axis for axis in group.axes if stride(place, axis) == 1):
                side = schedule.n if axis in cols else schedule.m if axis in rows else 1
                if side < size([axis]) and side * place.dtype.itemsize < _PRIVATE_RUN:
                    total += _SHARED_LINE * size(group.reduced)
        return total

    def neighbours(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        rows, cols, depth = self.axes(schedule)
        found = list(self.common_neighbours(schedule))
        found += [replace(schedule, m=m) for m in resized(schedule.m, 1, size(rows))]
        if cols:
            found += [replace(schedule, n=n) for n in resized(schedule.n, self.width, size(cols))]
        if self.group.partials:
            found += [
                replace(schedule, turns=each) for each in resized(schedule.turns, 1, size(rows))
            ]
        if depth:
            found += [replace(schedule, k=k) for k in resized(schedule.k, self.width, size(depth))]
        if cols and self._looks_up():
            found += [replace(schedule, stages=each) for each in (1, 8, 16, 64)]
        if schedule.interleave:
            found += [replace(schedule, stages=each) for each in (1, 6, 24)]
        if self.group.folds:
            inner = [size(self.group.reduced[at:]) for at in range(len(self.group.reduced))]
            unrolls = {1, 2, 4, *(terms for terms in inner if terms <= 64)}
            found += [replace(schedule, unroll=each) for each in sorted(unrolls)]
            if cols:
                found += [replace(schedule, staged=each) for each in self._stagings(cols)]
        if (
            rows
            and not schedule.interleave
            and any(read.indices[0].free for read in self.group.reads if read.indices)
        ):
            found += [replace(schedule, m=1, repeat=r) for r in (2, 4) if r <= size(rows)]
        return found


class ScanSpace(CpuCostModel):
    def candidates(self) -> list[CpuSchedule]:
        found = running_fold(self.group.folds[0])
        assert found is not None
        along, result = (found.axis,), accesses(self.group)[0]
        batch = tuple(axis for axis in self.group.axes if axis is not found.axis)
        k = tile_for(along, _SCANNED, self.width)
        parts = self.splits(size(batch), size(along) // k) if size(along) > 1 << 16 else [1]
        options = [CpuSchedule("scan", k=k, split=each) for each in parts]
        sides = (result, max(accesses(self.group), key=weight), *self.group.reads[:1])
        for cols in dict.fromkeys(filter(None, (in_memory_order(s, batch)[-1:] for s in sides))):
            placed = self.placed("scan", (), cols, ())
            options += [replace(placed, n=tile_for(cols, n, self.width)) for n in (64, 512)]
        return self.with_threads(options)

    def cycles(self, group: Group, schedule: CpuSchedule) -> tuple[float, float]:
        found = running_fold(group.folds[0])
        assert found is not None
        cols = self.axes(schedule)[1]
        dim, length = (cols, schedule.n) if cols else ((found.axis,), schedule.k)
        each = self.access_cycles(accesses(group)[0], dim, store=True) + (3.5 if cols else 7.5)
        each += sum(self.access_cycles(read, cols or group.reduced) for read in group.reads)
        each += operations(found.term) / 2 + 30 / count(length, self.width)
        tiles = size(group.axes) / size(dim) * count(size(dim), length)
        vectors = tiles * count(length, self.width)
        blocks = math.ceil(size(group.axes) / size([found.axis]) / schedule.n) * schedule.split
        return vectors * each * (1.5 if schedule.split > 1 else 1), blocks

    def neighbours(self, schedule: CpuSchedule) -> list[CpuSchedule]:
        cols, longest = self.axes(schedule)[1], max(size([axis]) for axis in self.group.axes)
        if cols:
            found = [replace(schedule, n=n) for n in resized(schedule.n, self.width, size(cols))]
        else:
            found = [replace(schedule, k=k) for k in resized(schedule.k, self.width, longest)]
        return [*found, *self.common_neighbours(schedule)]


def _is_contiguous(read: Read, axis: Axis, width: int) -> bool:
    """Whether a vector along `axis` lies in one run of memory, where points may share a byte."""
    offset = as_expr(read.tensor.offset(read.indices))
    first, last = ({a: at * (a is axis) for a in offset.free} for at in (0, width - 1))
    if not offset.is_index or size([axis]) < width:
        return False
    return 0 < hint(substitute(offset, last)) - hint(substitute(offset, first)) < width


def _operations_without(roots: list[Expr], rows: Axes) -> int:
    """Those that all the rows of a tile share."""
    visited = walk(*roots, stop=lambda node: isinstance(node, Fold))
    return sum(node_cost(n) for n in visited if isinstance(n, Apply) and not spans(n, rows))


def _written_out(reduced: Axes, depth: Axes, unroll: int) -> Axes:
    return ReductionNest.of(reduced, Span(depth, None), unroll).written_out


def _sliding(read: Read, rows: Axes, taps: Axes) -> int:
    """The stride of a window's last tap, where the next row's window overlaps this one."""
    step = stride(read, taps[-1]) if len(rows) == 1 and taps else 0
    return step if step and stride(read, rows[0]) in (step, 2 * step) else 0


def _elements_read(read: Read) -> int:
    return min(size(read.free), elements(read.tensor))


def outer_reads(*roots: Expr) -> list[Read]:
    """Those that are not inside a fold."""
    visited = walk(*roots, stop=lambda node: isinstance(node, Fold))
    return [node for node in visited if isinstance(node, Read)]
