"""Load balancing for ragged loops: the longest rows are cut into pieces, each for one block.

Lay the rows end to end, counting only their whole units of length, and put a mark at every so many
units. A row is cut into as many equal pieces as it has marks:

    units 0, 7, 0, 2 with 3 pieces   ->   marks at 0, 3 and 6:  row 1 has them all, and row 3 none

A block finds its piece by running sums, so the ranges may come in any order and may overlap. Pieces
are merged in their order, by the block that has their row, which gives the same bits on every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from einsmith.devices.device import Device
from einsmith.ir.build import all_of, apply, cast, const, maximum, minimum, select
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import (
    Axis,
    Combine,
    Expr,
    Fold,
    Read,
    Size,
    Tensor,
    as_expr,
    ceil_div,
    ceil_pow2,
)
from einsmith.ir.linear import bounds
from einsmith.ir.walk import hint, substitute
from einsmith.lower.ragged_loops import MemberLoops, RaggedBuilder, TileRanges, clamped_range, width
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Assign, Kernel, Scan, Tile, TileDim
from einsmith.plan.group import Group, Write, points
from einsmith.plan.ragged_group import ragged_nest

MOST_PIECES = 1 << 12
_UNIT_STEPS, _CPU_UNIT = 4, 1 << 14
"""A unit takes a GPU's block so many steps, or a core so many terms."""
_SEARCH_LANES = {True: 512, False: 64}
"""On a GPU and on a CPU."""
_DIRECT_STEPS = 4
"""Rows that a search covers in so many steps need no cells."""
_MOST_UNITS = 2**60
_ROW, _START, _LENGTH, _CELL = range(4)


def unit_length(group: Group, s: Schedule, device: Device) -> int:
    """The members in a unit. A shorter row is never cut."""
    nest = ragged_nest(group)
    lanes = s.m * (s.k if group.reduced[s.depth[0]] is nest.loops[0].axis else 1)
    if device.is_gpu:
        return _UNIT_STEPS * max(lanes, 64)
    return max(_CPU_UNIT // (s.n * points(nest.inner)), 64, lanes)


class LongRows:
    def __init__(self, name: str, group: Group, schedule: Schedule, device: Device) -> None:
        self.name, self.group, self.schedule, self.device = name, group, schedule, device
        self.nest, self.unit = ragged_nest(group), unit_length(group, schedule, device)
        self.piece, self.rows = Axis("piece", schedule.split), Span(self.nest.rows, None)
        self.others = tuple(axis for axis in group.axes if axis not in self.nest.rows)
        self.longest = bounds(self.nest.loops[0].axis.extent)[1]
        self.most_rows = bounds(self.rows.total)[1]
        rows, lanes = hint(self.rows.total), _SEARCH_LANES[device.is_gpu]
        self.cells = 0 if rows <= _DIRECT_STEPS * lanes else ceil_pow2(math.isqrt(rows))
        """How many runs of rows have their units summed first."""
        self.table = Tensor.dense(f"{name} pieces", INT64, (3 * schedule.split + self.cells,))
        """The pieces' rows, starts and lengths, and then the cells' units. A spare piece's row is
        past the last. As one tensor, it is all kept until the last kernel ends."""
        fold, shape = self.nest.fold, tuple(a.extent for a in (self.piece, *self.others))
        self.parts = fold and Tensor.dense(f"{name} parts", fold.dtype.computed, shape)
        self.results = (self.table, self.parts) if self.parts else (self.table,)

    def _entry(self, column: int, at: Size) -> Read:
        return Read(self.table, (as_expr(column * self.schedule.split + at),))

    def kernels(self, helper: Callable[[str, Group], list[Kernel]]) -> list[Kernel]:
        found = helper(f"{self.name} units", self._census()) if self.cells else []
        s, loop = self.schedule, self.nest.loops[0]
        is_along = self.group.reduced[s.depth[0]] is loop.axis
        cols = tuple(self.group.axes[at] for at in s.cols)
        builder = self._builder("parts", self.others)
        lanes = builder.span((loop.axis,), s.m * (s.k if is_along else 1)).dims
        inner, across = (
            builder.span(self.nest.inner, 1 if is_along else s.k),
            builder.span(cols, s.n),
        )
        builder.order = lanes + inner.dims + across.dims
        builder.columns = across.dims
        # With lanes enough and none of another kind, a piece's block can do the search itself.
        searches = builder.order == lanes and not self.others and width(lanes) >= 64
        with builder.grid(Span((), None), across) as (others, _, col):
            piece = others.values[self.piece]
            if searches:
                row, ends = self._search(builder, lanes[0], piece)
            else:
                found.append(self._search_kernel())
                row, ends = self._look_up(builder, piece)
            with builder.branch(apply("lt", row, self.rows.total)):
                own = builder.bind("own_row", row, self.rows.total)
                env = others & across.env(col) & self.rows.env(own)
                loops = MemberLoops(builder, lanes, inner, across.dims, self.longest)
                loops.add(env, ends)
                if self.parts:
                    place = (self.piece, *self.others)
                    builder.write(Write(self.parts, place, loops.result()), env, across.dims)
        return [*found, builder.kernel()]

    def _builder(self, role: str, axes: tuple[Axis, ...]) -> RaggedBuilder:
        group = replace(self.group, axes=(self.piece, *axes))
        # A piece has all of its block's threads, however few an emitter's `lanes` give a row.
        freed: dict[str, Any] = {"lanes": 0} if "lanes" in self.schedule.chosen() else {}
        schedule = replace(self.schedule, **freed)
        return RaggedBuilder(f"{self.name} {role}", group, schedule, self.device, self.nest)

    def _range(self, row: Size) -> tuple[Expr, Expr]:
        """That of a row past the last is empty."""
        env = self.rows.env(row)
        start, length = clamped_range(self.nest.loops[0], all_of([env.valid, self.nest.gate]))
        return substitute(start, env.values), substitute(length, env.values)

    def _units(self, row: Size) -> Expr:
        return as_expr(self._range(row)[1] // self.unit)

    def _census(self) -> Group:
        cell, row = Axis("cell", self.cells), Axis("row", ceil_div(self.rows.total, self.cells))
        units = Fold(Combine.SUM, (row,), self._units(cell * row.extent + row))
        write = Write(self.table, self._entry(_CELL, cell).indices, units)
        return Group("reduce", (cell,), (write,), (row,))

    def _search_kernel(self) -> Kernel:
        builder = self._builder("pieces", ())
        builder.order = builder.span(self.nest.rows, _SEARCH_LANES[self.device.is_gpu]).dims
        with builder.grid(Span((), None), Span((), None)) as (others, _, _):
            self._search(builder, builder.order[0], others.values[self.piece])
        return builder.kernel()

    def _look_up(self, builder: RaggedBuilder, piece: Size) -> tuple[Size, TileRanges]:
        def entry(name: str, at: int, most: int) -> Size:
            read = self._entry(at, piece)
            return builder.bind(name, builder.value(read, IndexEnv({})), most + 1)

        start, length = entry("start", _START, self.longest), entry("length", _LENGTH, self.longest)
        return entry("row", _ROW, self.most_rows), TileRanges(start, length, self.longest)

    def _search(self, builder: RaggedBuilder, dim: TileDim, piece: Size) -> tuple[Size, TileRanges]:
        """Finds a piece, and enters it in the table."""
        plain, cells = IndexEnv({}), self.cells

        def first_units(at: Size) -> Expr:
            return (
                select(apply("lt", at, cells), self._entry(_CELL, at), 0)
                if cells
                else self._units(at)
            )

        count = cells or self.rows.total
        sums = builder.let("units", const(0, INT64), (dim,))
        with builder.loop("chunk", ceil_div(count, dim.extent)) as chunk:
            units = builder.value(first_units(chunk * dim.extent + dim), plain)
            builder.emit(Assign(sums, apply("add", sums, units)))
        total = builder.total("all_units", Combine.SUM, sums, _MOST_UNITS)
        gap = builder.bind(
            "gap",
            maximum(ceil_div(total, self.piece.extent), 1),
            _MOST_UNITS // self.piece.extent + 2,
        )
        mark = piece * gap
        is_used = apply("lt", mark, total)
        row, before = _holder(builder, dim, count, first_units, mark, is_used)
        if cells:
            each = ceil_div(self.rows.total, cells)
            first, skipped = row * each, before

            def cell_units(at: Size) -> Expr:
                return select(apply("lt", at, each), self._units(first + at), 0)

            row, before = _holder(builder, dim, each, cell_units, mark - skipped, is_used)
            row, before = first + row, skipped + before
        row = builder.bind("row", select(is_used, row, self.rows.total), self.most_rows + 1)
        start, length = (
            builder.bind(name, builder.value(each, plain), self.longest + 1)
            for name, each in zip(("row_start", "row_length"), self._range(row), strict=True)
        )
        earlier = ceil_div(before, gap)
        marks = maximum(ceil_div(before + length // self.unit, gap) - earlier, 1)
        share = builder.bind("share", ceil_div(length, marks), self.longest + 1)
        offset = minimum(select(is_used, piece - earlier, 0) * share, length)
        begin = builder.bind("start", start + offset, self.longest + 1)
        own = builder.bind("length", minimum(share, length - offset), self.longest + 1)
        for column, value in ((_ROW, row), (_START, begin), (_LENGTH, own)):
            place = self._entry(column, piece).indices
            builder.write(Write(self.table, place, as_expr(value)), plain, ())
        return row, TileRanges(begin, own, self.longest)

    def add_pieces(
        self, loops: MemberLoops, env: IndexEnv, ends: TileRanges, row: Size
    ) -> TileRanges:
        """Merges a row's pieces, and gives what is left of its range: all of it, if it has none."""
        builder, count = loops.builder, self.schedule.split
        lanes = tuple(dim for dim in loops.dims if dim not in loops.kept)
        is_cut = apply("le", self.unit, ends.length)
        # One sum counts the pieces of earlier rows, in the high digits, and this row's.
        counts = builder.let("pieces", const(0, INT32), loops.dims)
        every = TileRanges(0, builder.bind("searched", select(is_cut, count, 0), count + 1), count)
        with builder.positions("piece", every, loops.dims, _UNIT_STEPS) as (piece, is_inside):
            owner = builder.value(self._entry(_ROW, piece), IndexEnv({}, is_inside))
            digit = select(apply("lt", owner, row), count + 1, cast(apply("eq", owner, row), INT64))
            builder.emit(
                Assign(counts, apply("add", counts, cast(select(is_inside, digit, 0), INT32)))
            )
        both = builder.total("pieces", Combine.SUM, cast(counts, INT64), count * (count + 1))
        first, own = both // (count + 1), both % (count + 1)
        if self.parts and (state := loops.state) and isinstance(state.total, Tile):
            taken = TileRanges(first, own, count)
            with builder.positions("part", taken, lanes, _UNIT_STEPS) as (piece, is_inside):
                at = env & IndexEnv({}, is_inside)
                part = builder.value(Read(self.parts, (piece, *self.others)), at)
                merged = apply(
                    state.combine.value, state.total, select(at.valid, part, state.neutral)
                )
                builder.emit(Assign(state.total, merged))
        left = select(apply("lt", 0, own), 0, ends.length)
        return replace(ends, length=builder.bind("left", left, self.longest + 1))


def _holder(
    builder: RaggedBuilder,
    dim: TileDim,
    count: Size,
    units: Callable[[Size], Expr],
    mark: Size,
    is_used: Expr,
) -> tuple[Size, Size]:
    """Which of `count` runs of units holds the mark, and the units before that one."""
    zero, chunks = const(0, INT64), ceil_div(count, dim.extent)
    passed, before = (builder.let(name, zero, (dim,)) for name in ("passed", "before"))
    carried = builder.let("carried", zero, ())
    most = max(bounds(chunks)[1], 2)
    with builder.loop("chunk", most, stop=select(is_used, chunks, 0)) as chunk:
        own = builder.let(
            "units", builder.value(units(chunk * dim.extent + dim), IndexEnv({})), (dim,)
        )
        running = builder.tile("running", (dim,), INT64)
        builder.emit(Scan(running, Combine.SUM, own, dim))
        is_passed = apply("le", running + carried, mark)
        builder.emit(Assign(passed, as_expr(passed + cast(is_passed, INT64))))
        builder.emit(Assign(before, as_expr(before + select(is_passed, own, zero))))
        builder.emit(
            Assign(carried, as_expr(carried + builder.folded(Combine.SUM, own, (dim,), (dim,))))
        )
    place = builder.total("holder", Combine.SUM, passed, bounds(count)[1] + dim.extent)
    return place, builder.total("before", Combine.SUM, before, _MOST_UNITS)
