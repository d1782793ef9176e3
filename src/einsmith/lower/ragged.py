"""The ragged skeleton: loops over ranges from data, with the work shared out by their lengths.

A block takes `m` rows, and gives each `k` lanes. It then takes its longer rows one at a time, with
all its lanes. The longest have been cut into pieces for the whole device: see `ragged_pieces`.

    y[I] +=! v[J] * x[col[J]] where J in range(p[I], p[I + 1])
    ->   for J_step:  sum[I_lane, J_lane] += ...;  y = sum along J_lane, for the short rows
         for each longer row:  for J_step:  sum[I_lane, J_lane] += ...;  y = sum along both
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, apply, cast, const, minimum, select
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Combine, Expr, Size, ceil_div
from einsmith.ir.linear import bounds
from einsmith.lower.ragged_loops import MemberLoops, RaggedBuilder, TileRanges, width
from einsmith.lower.ragged_pieces import MOST_PIECES, LongRows
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Assign, Kernel
from einsmith.plan.group import Group
from einsmith.plan.ragged_group import ragged_nest

_SHORT_STEPS, _LONE_STEPS = 16, 64
"""The most steps that a row takes on its own lanes, beside other rows and with none."""
_USUAL_LENGTHS = 3


def lower_ragged(
    name: str,
    group: Group,
    schedule: Schedule,
    device: Device,
    helper: Callable[[str, Group], list[Kernel]],
) -> list[Kernel]:
    """`helper` lowers a plain group under a default schedule."""
    long_rows = LongRows(name, group, schedule, device) if schedule.split > 1 else None
    builder = RaggedBuilder(name, group, schedule, device, ragged_nest(group))
    _RowBlock(builder, long_rows).run()
    if long_rows is None:
        return [builder.kernel()]
    return [*long_rows.kernels(helper), replace(builder.kernel(), awaited=long_rows.results)]


def ragged_problem(group: Group, s: Schedule, device: Device) -> str:
    """Why the schedule does not fit the group, if it does not."""
    if s.skeleton != group.kind:
        return f"the kernel is a {group.kind}, not a {s.skeleton}"
    nest = ragged_nest(group)
    if not set(s.rows + s.cols) <= set(range(len(group.axes))) or len({*s.cols}) < len(s.cols):
        return "it names axes that the kernel does not have"
    if tuple(group.axes[at] for at in s.rows) != nest.rows or set(s.rows) & set(s.cols):
        return "its rows are not the axes that the range varies with"
    sides = ((nest.loops[0].axis,), nest.inner)
    if s.depth not in (tuple(map(group.reduced.index, axes)) for axes in sides if axes):
        return "its depth is neither the range nor the other reduced axes"
    own = {
        "skeleton",
        "rows",
        "cols",
        "depth",
        "m",
        "n",
        "k",
        "turns",
        "split",
        "unroll",
        "emitter",
    }
    if unused := (s.chosen().keys() & vars(Schedule(s.skeleton)).keys()) - own:
        return f"a ragged loop has no {min(unused)!r}"
    if min(s.m, s.n, s.k, s.turns, s.split, s.unroll) < 1 or s.m * s.n * s.k * s.unroll > 1 << 16:
        return "its sizes must be positive, and its tile small"
    if (
        (s.n > 1 and not s.cols)
        or (s.m > 1 and (s.turns > 1 or not s.rows))
        or s.split > MOST_PIECES
    ):
        return "its tile does not fit a ragged loop"
    is_spread = s.m > 1 or s.split > 1 or (s.k > 1 and not has_lanes_in_order(group, s, device))
    return "a scatter without atomics takes its points in order" * (nest.is_serial and is_spread)


def has_lanes_in_order(group: Group, s: Schedule, device: Device) -> bool:
    """Whether a serial scatter's depth may be a vector, whose lanes write different elements."""
    indices = ragged_nest(group).write.indices
    return not device.is_gpu and all(group.reduced[at] in indices for at in s.depth)


class _RowBlock:
    def __init__(self, builder: RaggedBuilder, long_rows: LongRows | None) -> None:
        self.builder, self.nest, self.long_rows = builder, builder.ragged, long_rows
        schedule, loop = builder.schedule, self.nest.loops[0]
        self.rows, self.cols = builder.spans()
        is_along = builder.group.reduced[schedule.depth[0]] is loop.axis
        self.lanes = builder.span((loop.axis,), schedule.k if is_along else 1).dims
        self.inner = builder.span(self.nest.inner, 1 if is_along else schedule.k)
        builder.order = self.rows.dims + self.lanes + self.inner.dims + self.cols.dims
        builder.columns = self.cols.dims
        self.longest = bounds(loop.axis.extent)[1]
        usual = -(-_USUAL_LENGTHS * self.nest.usual_lengths[0] // width(self.lanes))
        steps = min(max(_SHORT_STEPS, usual), _LONE_STEPS) if self.rows.dims else _LONE_STEPS
        self.limit = min(steps * width(self.lanes), long_rows.unit if long_rows else self.longest)
        if self.nest.is_serial or not (self.rows.dims or self.nest.fold or long_rows):
            self.limit = self.longest

    def run(self) -> None:
        builder, rows, turns = self.builder, self.rows, self.builder.schedule.turns
        with builder.grid(replace(rows, copies=turns), self.cols) as (others, row, col):
            across = others & self.cols.env(col)
            if turns == 1:
                self._tile(across, row, rows.env(row))
                return
            with builder.loop("turn", turns, stop=minimum(rows.count - row * turns, turns)) as turn:
                tile = builder.bind("row", row * turns + turn, rows.count)
                self._tile(across, tile, rows.env(tile))

    def _tile(self, across: IndexEnv, tile: Size, down: IndexEnv) -> None:
        builder, nest = self.builder, self.nest
        env, outer = across & down, Span(nest.outer, None)
        for check in builder.checks((), ()):
            builder.fail(check, builder.failure(check, env))
        with builder.loop("owner", outer.count) if nest.outer else nullcontext(0) as owner:
            if nest.outer:
                env &= outer.env(owner)
                for check in builder.checks(nest.outer, ()):
                    builder.fail(check, builder.failure(check, env))
            ends = builder.ranges(nest.loops[0], env, nest.gate)
            is_short = apply("le", ends.length, self.limit)
            if self.limit >= self.longest:
                self._short_rows(env, ends)
            elif not self.rows.dims:
                with builder.branch(is_short):
                    self._short_rows(env, ends, minimum(ends.length, self.limit))
                with builder.branch(apply("not", is_short)):
                    self._long_row(env, ends, tile)
            else:
                self._mixed_rows(across, env, ends, tile)

    def _short_rows(
        self, env: IndexEnv, ends: TileRanges, longest: Size | None = None, is_short: Expr = TRUE
    ) -> None:
        kept = self.rows.dims + self.cols.dims
        loops = MemberLoops(self.builder, self.lanes, self.inner, kept, self.limit)
        loops.add(env, ends, None if longest is None else ceil_div(longest, width(self.lanes)))
        loops.store(self.nest.write, env & IndexEnv({}, is_short))

    def _mixed_rows(self, across: IndexEnv, env: IndexEnv, ends: TileRanges, tile: Size) -> None:
        builder, (dim,) = self.builder, self.rows.dims
        is_long, is_short = (
            apply("lt", self.limit, ends.length),
            apply("le", ends.length, self.limit),
        )
        longest = builder.total("longest", Combine.MAX, ends.length, self.longest)
        length = builder.index("short_length", select(is_short, ends.length, 0), self.limit)
        self._short_rows(env, replace(ends, length=length), minimum(longest, self.limit), is_short)
        with builder.branch(apply("lt", self.limit, longest)):
            none = const(dim.extent, INT32)
            waiting = builder.let("waiting", select(is_long, cast(dim, INT32), none), (dim,))
            flags = cast(apply("lt", waiting, none), INT64)
            count = builder.total("long_rows", Combine.SUM, flags, dim.extent)
            with builder.loop("long_row", dim.extent, stop=count):
                lane = builder.total("lane", Combine.MIN, cast(waiting, INT64), dim.extent)
                is_taken = apply("eq", waiting, cast(lane, INT32))
                builder.emit(Assign(waiting, select(is_taken, none, waiting)))
                row = builder.bind("row", tile * dim.extent + lane, self.rows.total)
                own = across & Span(self.rows.axes, None).env(row)
                self._long_row(own, builder.ranges(self.nest.loops[0], own, self.nest.gate), row)

    def _long_row(self, env: IndexEnv, ends: TileRanges, row: Size) -> None:
        lanes = self.rows.dims + self.lanes
        loops = MemberLoops(self.builder, lanes, self.inner, self.cols.dims, self.longest)
        if self.long_rows:
            ends = self.long_rows.add_pieces(loops, env, ends, row)
        loops.add(env, ends)
        loops.store(self.nest.write, env)
