"""The loops over a tile's members, which every kernel of the ragged skeleton has.

    J in range(start, stop)   ->   for step < the longest lane's:  J = start + step * k + lane

A lane whose range has ended is masked, and loads nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from einsmith.devices.device import Device
from einsmith.ir.build import (
    FALSE,
    TRUE,
    all_of,
    apply,
    cast,
    conjuncts,
    const,
    in_range,
    maximum,
    minimum,
    promote,
    select,
)
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Size, as_expr, ceil_div
from einsmith.ir.linear import bounds
from einsmith.ir.ragged import AxisRange
from einsmith.ir.walk import rewrite_each, substitute
from einsmith.lower.accumulate import Accumulator, fold_dim
from einsmith.lower.blocking import block_length, may_drift
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.gathers import with_narrow_gathers
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Assign, Load, TileDim, dims_of
from einsmith.plan.group import Group, Write, label
from einsmith.plan.ragged_group import RaggedNest

Dims = tuple[TileDim, ...]


@dataclass(frozen=True)
class TileRanges:
    """A tile's ranges, inside the axis's extent. None is longer than `longest`."""

    start: Size
    length: Size
    longest: int


def clamped_range(loop: AxisRange, gate: Expr) -> tuple[Expr, Expr]:
    """A start and a length inside the extent, whatever the data. It is empty where `gate` fails."""
    extent = loop.axis.extent
    start, stop = (maximum(minimum(end, extent), 0) for end in (loop.start, loop.stop))
    return as_expr(start), select(gate, maximum(stop - start, 0), 0)


def flat(dims: Sequence[TileDim]) -> Size:
    position: Size = 0
    for dim in dims:
        position = position * dim.extent + dim
    return position


def width(dims: Sequence[TileDim]) -> int:
    return math.prod(dim.extent for dim in dims)


class RaggedBuilder(KernelBuilder):
    """Its loads are masked by the environment too, since a range ends long before its tensor."""

    def __init__(
        self, name: str, group: Group, schedule: Schedule, device: Device, nest: RaggedNest
    ) -> None:
        super().__init__(name, group, schedule, device)
        self.ragged = nest
        self.order: Dims = ()
        """All of the kernel's dims."""
        self.columns: Dims = ()
        self._implied: dict[Expr, list[Expr]] = {}
        """For the condition that a lane has a member, the bounds that follow."""

    def value(self, expr: Expr, env: IndexEnv) -> Expr:
        conditions = [TRUE, *conjuncts(env.valid)]

        def masked(load: Load) -> Expr:
            own = [each for each in conditions if dims_of(each) <= dims_of(load)]
            known = {part for each in own for part in self._implied.get(each, ())}
            rest = (part for part in conjuncts(load.mask) if part not in known)
            return Load(load.tensor, load.indices, all_of([*own, *rest]), load.other)

        expr = with_narrow_gathers(expr) if self.order else expr
        return rewrite_each(Load, super().value(expr, env), masked)

    def dims(self, *values: Size) -> Dims:
        used = dims_of(*map(as_expr, values))
        return tuple(dim for dim in self.order if dim in used)

    def folded(self, combine: Combine, value: Expr, dims: Dims, over: Dims) -> Expr:
        for dim in reversed(over):
            value = fold_dim(self, combine, value, dims, dim)
            dims = tuple(each for each in dims if each is not dim)
        return value

    def index(self, name: str, value: Size, most: int) -> Size:
        """A variable for a value from 0 to `most`, whose bounds the index arithmetic knows."""
        if not (dims := self.dims(value)):
            return self.bind(name, value, most + 1)
        dtype = INT32 if most < 2**31 else INT64
        tile = self.let(name, cast(value, dtype), dims)
        return cast(apply("min", apply("max", tile, const(0, dtype)), const(most, dtype)), INT64)

    def total(self, name: str, combine: Combine, value: Size, most: int) -> Size:
        """A tile of values from 0 to `most` folded to one, which is no greater."""
        dims = self.dims(value)
        narrow = cast(value, INT32 if most < 2**31 and dims else INT64)
        return self.bind(name, cast(self.folded(combine, narrow, dims, dims), INT64), most + 1)

    def without_columns(self, valid: Expr, *values: Expr) -> Expr:
        """The conditions in `valid` that matter to the values: on the columns only if they are."""
        idle = set(self.columns) - dims_of(*values)
        return all_of(each for each in conjuncts(valid) if idle.isdisjoint(each.free))

    def ranges(self, loop: AxisRange, env: IndexEnv, gate: Expr = TRUE) -> TileRanges:
        most, name = bounds(loop.axis.extent)[1], label(loop.axis)
        start, length = (self.value(each, env) for each in clamped_range(loop, gate))
        length = select(self.without_columns(env.valid, start, length), length, 0)
        first = self.index(f"{name}_start", start, most)
        return TileRanges(first, self.index(f"{name}_length", length, most), most)

    @contextmanager
    def positions(
        self, name: str, ends: TileRanges, lanes: Dims, unroll: int = 1
    ) -> Iterator[tuple[Expr, Expr]]:
        """A plain loop over a range: each lane's position, and whether that is in the range."""
        most = ceil_div(ends.longest, width(lanes))
        with self.loop(
            f"{name}_step", most, stop=self.trips(name, ends, lanes), unroll=unroll
        ) as step:
            yield self.place(ends, lanes, step)

    def trips(self, name: str, ends: TileRanges, lanes: Dims) -> Size:
        longest = self.total(f"{name}_count", Combine.MAX, ends.length, ends.longest)
        return ceil_div(longest, width(lanes))

    def place(self, ends: TileRanges, lanes: Dims, step: Size) -> tuple[Expr, Expr]:
        offset = step * width(lanes) + flat(lanes)
        is_exact = not lanes and not self.dims(ends.length)
        return as_expr(ends.start + offset), TRUE if is_exact else apply("lt", offset, ends.length)

    def imply(self, condition: Expr, position: Expr, extent: Size) -> None:
        self._implied.setdefault(condition, []).extend(conjuncts(in_range(position, extent)))

    def checks(self, axes: Sequence[Axis], known: Sequence[Axis]) -> list[Write]:
        """The index checks that need some of `axes`, or none at all, and no axis but `known`."""
        looped = [
            (write, write.value.free & set(self.group.reduced)) for write in self.ragged.checks
        ]
        ready = ((write, own) for write, own in looped if own <= {*axes, *known})
        return [write for write, own in ready if (own & set(axes) if axes else not own)]

    def failure(self, check: Write, env: IndexEnv) -> Expr:
        entered = {each.test: TRUE for each in self.ragged.loops if each.axis in env.values}
        failed = self.value(substitute(check.value, entered), env)
        return all_of([self.without_columns(env.valid, failed), failed])

    def fail(self, check: Write, failed: Expr) -> None:
        self.write(replace(check, value=failed), IndexEnv({}), self.dims(failed))


@dataclass
class MemberLoops:
    """Folds or scatters the members of a tile's ranges. `lanes` run along the first range."""

    builder: RaggedBuilder
    lanes: Dims
    inner: Span
    """The dense reduced axes, which may have a dim."""
    kept: Dims
    """The dims of the result."""
    longest: int
    """The most members that the first range has here."""

    def __post_init__(self) -> None:
        builder, nest = self.builder, self.builder.ragged
        own = {*self.lanes, *self.inner.dims, *self.kept}
        self.dims = tuple(dim for dim in builder.order if dim in own)
        self._steps = [
            -(-self.longest // width(self.lanes)),
            *(bounds(each.axis.extent)[1] for each in nest.loops[1:]),
            bounds(self.inner.count)[1],
        ]
        fold = nest.fold
        self.state = Accumulator(builder, fold, self.dims, None, early=False) if fold else None
        if self.state:
            self.state.declare(may_drift(self.state.fold, math.prod(self._steps)))

    def add(self, env: IndexEnv, ends: TileRanges, trips: Size | None = None) -> None:
        """In a tile, failed checks are gathered in flags: a branch would hold up the loads."""
        builder, nest = self.builder, self.builder.ragged
        ranged = [each.axis for each in nest.loops]
        flags = {
            check: builder.let("failed", FALSE, self._dims_of(check, env))
            for check in builder.checks([*ranged, *nest.inner], nest.outer)
            if builder.order
        }

        def note(axes: Sequence[Axis]) -> None:
            for check in builder.checks(
                axes, [a for a in builder.group.reduced if a in env.values]
            ):
                failed = builder.failure(check, env)
                if flag := flags.get(check):
                    builder.emit(Assign(flag, apply("or", flag, failed)))
                else:
                    builder.fail(check, failed)

        with ExitStack() as stack:
            for level, loop in enumerate(nest.loops):
                if level:
                    note([ranged[level - 1]])
                    ends, trips = builder.ranges(loop, env), None
                lanes, name = () if level else self.lanes, label(loop.axis)
                count = builder.trips(name, ends, lanes) if trips is None else trips
                step = stack.enter_context(self._loop(f"{name}_step", count, level))
                position, is_member = builder.place(ends, lanes, step)
                builder.imply(is_member, position, loop.axis.extent)
                env &= IndexEnv({loop.axis: position}, is_member)
            if self.inner.axes:
                note(ranged[-1:])
                step = stack.enter_context(self._loop("step", self.inner.count, len(ranged)))
                env &= self.inner.env(step)
            if self.state:
                self.state.add([env])
            else:
                builder.write(nest.write, env, self.dims)
            note(self.inner.axes or ranged[-1:])
        for check, flag in flags.items():
            builder.fail(check, flag)

    def _dims_of(self, check: Write, env: IndexEnv) -> Dims:
        free = check.value.free.union(*(each.owners for each in self.builder.ragged.loops))
        used = dims_of(*(as_expr(env.values[axis]) for axis in free if axis in env.values))
        return tuple(dim for dim in self.dims if dim in used or dim not in self.builder.columns)

    @contextmanager
    def _loop(self, name: str, count: Size, level: int) -> Iterator[Size]:
        """In blocks, if it is the level at which a running sum would get too long."""
        builder, state, most = self.builder, self.state, self._steps[level]
        inside = math.prod(self._steps[level + 1 :])
        unroll = builder.schedule.unroll if inside == 1 else 1
        length = block_length(state.fold) // max(inside, 1) if state and state.earlier else 0
        if not state or length == 0 or most <= length:
            with builder.loop(name, max(most, 2), stop=count, unroll=unroll) as step:
                yield step
            return
        with builder.loop("sum_block", -(-most // length), stop=ceil_div(count, length)) as block:
            stop = minimum(count - block * length, length)
            with builder.loop(name, max(length, 2), stop=stop, unroll=unroll) as step:
                yield block * length + step
            state.end_block()

    def result(self) -> Expr:
        """The fold over all but the kept dims, in the machine's type."""
        assert self.state is not None
        total = self.builder.value(self.state.result(), IndexEnv({}))
        over = tuple(dim for dim in self.dims if dim not in self.kept)
        return self.builder.folded(self.state.combine, total, self.dims, over)

    def store(self, write: Write, env: IndexEnv) -> None:
        if self.state:
            value = promote(self.result(), self.state.fold.dtype)
            self.builder.write(write, env & IndexEnv({self.state.fold: value}), self.kept)
