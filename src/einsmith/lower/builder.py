"""The builder that skeletons write a kernel with: names, loops, the grid and stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, TRUE, all_of, maximum, minimum
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Expr, Size, Tensor, as_expr, as_size, ceil_div, product
from einsmith.ir.walk import substitute
from einsmith.lower.aligned_tiles import row_origin
from einsmith.lower.peeling import peeled
from einsmith.lower.scalars import machine, narrowed, within
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, ReductionNest, Span, by_contiguity, digits
from einsmith.lower.tile import Assign, Bind, Check, If, Kernel, Loop, Step, Store, Tile, TileDim
from einsmith.plan.group import Group, Write, label
from einsmith.plan.range_tiling import range_axes


class KernelBuilder:
    """`part` is the axis over the blocks that share a split reduction."""

    def __init__(
        self, name: str, group: Group, schedule: Schedule, device: Device, part: Axis | None = None
    ) -> None:
        self.name, self.group, self.schedule, self.device = name, group, schedule, device
        self.part = part
        self._nest_part = None if group.kind == "chain" else part  # a chain's nests are its scores'
        self._bodies: list[list[Step]] = [[]]
        self._names: set[str] = set()
        self._faults: list[str] = []
        self._block = Axis("block", 1)
        self._local: list[Tensor] = []

    def kernel(self) -> Kernel:
        body, faults, local = tuple(self._bodies[0]), tuple(self._faults), tuple(self._local)
        kernel = Kernel(self.name, self._block, body, self.schedule, faults, local=local)
        has_dots = self.schedule.skeleton in ("contract", "chain")
        return peeled(kernel) if self.schedule.peel and not has_dots else kernel

    @property
    def block(self) -> Axis:
        """Only within `grid`."""
        return self._block

    def emit(self, step: Step) -> None:
        self._bodies[-1].append(step)

    def _fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        return name

    def tile(self, name: str, dims: tuple[TileDim, ...], dtype: DType) -> Tile:
        return Tile(self._fresh(name), dims, dtype)

    def local(self, tensor: Tensor) -> Tensor:
        """Gives each block one of its own."""
        self._local.append(tensor)
        return tensor

    def let(self, name: str, value: Expr, dims: tuple[TileDim, ...]) -> Tile:
        tile = self.tile(name, dims, value.dtype)
        self.emit(Assign(tile, value))
        return tile

    def bind(self, name: str, value: Size, extent: Size) -> Size:
        """Names a scalar index that lies below `extent`."""
        value = as_size(value)
        if isinstance(value, int) or extent == 1:
            return value if isinstance(value, int) else 0
        axis = Axis(self._fresh(name), extent)
        self.emit(Bind(axis, value))
        return axis

    def span(
        self, axes: tuple[Axis, ...], size: int, box: tuple[int, ...] = (), copies: int = 1
    ) -> Span:
        dim = TileDim(self._fresh(f"{_labels(axes)}_lane"), size) if size > 1 else None
        return Span(axes, dim, box, copies)

    def spans(self) -> tuple[Span, Span]:
        """The schedule's rows and columns."""
        axes, schedule = self.group.axes, self.schedule
        rows, cols = (tuple(axes[at] for at in side) for side in (schedule.rows, schedule.cols))
        tall = self.span(rows, schedule.m, schedule.row_box, schedule.repeat)
        return (
            replace(tall, is_interleaved=schedule.interleave),
            self.span(cols, schedule.n, schedule.col_box),
        )

    def aligned(self, span: Span, places: Callable[[Size], dict[Expr, Size]] | None = None) -> Span:
        """With its tiles aligned, if the schedule asks. `places` gives axes for a position."""
        if self.schedule.align == 1:
            return span
        position = Axis("place in the row", span.total)
        own = zip(span.axes, digits(position, [axis.extent for axis in span.axes]), strict=True)
        origin = row_origin(self.group, position, places(position) if places else dict(own))
        return span if origin is None else replace(span, align=self.schedule.align, origin=origin)

    def nest(self) -> ReductionNest:
        reduced, schedule = self.group.reduced, self.schedule
        axes = tuple(reduced[at] for at in schedule.depth)
        depth = self.span(axes, schedule.k, schedule.depth_box)
        return ReductionNest.of(reduced, depth, schedule.unroll)

    def value(self, expr: Expr, env: IndexEnv) -> Expr:
        return machine(substitute(expr, env.values), self.group.approx_division, self.device)

    @contextmanager
    def loop(
        self,
        name: str,
        extent: Size,
        start: Size = 0,
        stop: Size | None = None,
        *,
        unroll: int = 1,
        step: int = 1,
        persistent: bool = False,
    ) -> Iterator[Size]:
        if extent == 1 and start == 0 and stop in (None, 1):
            yield 0
            return
        axis = Axis(self._fresh(name), extent)
        self._bodies.append([])
        yield axis
        body = tuple(self._bodies.pop())
        self.emit(
            Loop(axis, start, extent if stop is None else stop, body, step, unroll, persistent)
        )

    @contextmanager
    def branch(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = tuple(self._bodies.pop())
        self.emit(If(condition, body))

    def share(self, steps: Size, outer: IndexEnv) -> tuple[Size, Size]:
        """The steps of a reduction that this block takes."""
        if self._nest_part is None:
            return 0, steps
        each = self.most_steps(steps)
        start = outer.values[self._nest_part] * each
        return start, minimum(start + each, steps)

    def most_steps(self, steps: Size) -> Size:
        """How many steps of a reduction the busiest block takes."""
        return steps if self._nest_part is None else ceil_div(steps, self._nest_part.extent)

    @contextmanager
    def steps(
        self, nest: ReductionNest, outer: IndexEnv, within: tuple[Size, int] | None = None
    ) -> Iterator[list[IndexEnv]]:
        """This block's steps, or only those `within` an offset and a count."""
        name = f"{_labels((*nest.looped, *nest.span.axes))}_step"
        start, stop = self.share(nest.steps, outer)
        most = replace(nest, stops={}).steps
        if within is None:
            with self.loop(name, most, start, stop, unroll=nest.unroll) as step:
                yield nest.envs(step)
            return
        start, count = start + within[0], within[1]
        if self.part is None and isinstance(stop, int) and stop % count == 0:
            with self.loop(name, count, unroll=nest.unroll) as step:
                yield nest.envs(start + step)
            return
        stop = minimum(start + count, stop)
        with self.loop(name, most, start, stop, unroll=nest.unroll) as step:
            yield nest.envs(step)

    @contextmanager
    def grid(
        self, rows: Span, cols: Span, skip: Iterable[Axis] = (), more: tuple[Axis, ...] = ()
    ) -> Iterator[tuple[IndexEnv, Size, Size]]:
        """Maps tiles to blocks. Gives the other axes' values, and the row and column tile.

        Those others leave out `skip`, and have `more` besides, which change fastest.
        """
        taken = {*rows.axes, *cols.axes, *skip}
        others = [a for a in (self.part, *self.group.axes) if a is not None and a not in taken]
        extents = [*(axis.extent for axis in others), rows.count * cols.count]
        inner = [axis.extent for axis in more]
        total, resident = product([*extents, *inner]), self.schedule.resident * self.device.units
        band = self.schedule.swizzle
        is_persistent = resident > 0 and (not isinstance(total, int) or total > resident)
        self._block = Axis(
            self._fresh("block"), minimum(total, resident) if is_persistent else total
        )
        with self._turns(total, resident if is_persistent else 0) as position:
            position, *fastest = digits(position, [product(extents), *inner])
            *indices, plane = digits(position, extents)
            row, col = _swizzled(plane, rows.count, cols.count, band)
            if band > 1 and (ranges := range_axes(self.group)) and others[-1:] == [ranges[0]]:
                *indices, plane = digits(position, [*extents[:-2], product(extents[-2:])])
                number, row, col = _across_ranges(plane, ranges, rows, cols, band)
                indices.append(number)
            values: dict[Expr, Size] = {
                axis: self.bind(label(axis), index, axis.extent)
                for axis, index in zip((*others, *more), (*indices, *fastest), strict=True)
            }
            yield (
                IndexEnv(values),
                self.bind(f"{_labels(rows.axes)}_tile", row, rows.count),
                self.bind(f"{_labels(cols.axes)}_tile", col, cols.count),
            )

    @contextmanager
    def _turns(self, total: Size, resident: int) -> Iterator[Size]:
        if not resident:
            yield self._block
            return
        with self.loop("turn", total, self._block, step=resident, persistent=True) as turn:
            yield turn

    def write(self, write: Write, env: IndexEnv, dims: tuple[TileDim, ...]) -> None:
        value, mask = self.value(write.value, env), self.value(write.guard, env)
        if write.fault:
            if write.fault not in self._faults:
                self._faults.append(write.fault)
            failed = all_of([env.valid, mask, value])
            self.emit(Check(failed, dims, self._faults.index(write.fault) + 1))
            return
        tensor = write.tensor
        indices = tuple(self.value(index, env) for index in write.indices)
        # An axis is in range wherever `env` is valid; any other index has to be tested.
        inside = within(tensor, indices) if _may_stray(write) else env.valid
        mask = all_of([env.valid, mask, inside])
        if mask is not FALSE:
            order = by_contiguity(dims, as_expr(tensor.offset(indices)))
            value = narrowed(value, tensor.dtype)
            self.emit(Store(tensor, indices, value, order, mask, write.combine, write.shared))


def _may_stray(write: Write) -> bool:
    are_axes = all(isinstance(index, Axis) for index in write.indices)
    return not are_axes and within(write.tensor, write.indices) is not TRUE


def _labels(axes: tuple[Axis, ...]) -> str:
    return "".join(map(label, axes)) or "one"


def _across_ranges(
    position: Size, ranges: tuple[Axis, Axis], rows: Span, cols: Span, band: int
) -> tuple[Size, Size, Size]:
    """A range, a row and a column: a band of the matrices stays in L2 while the ranges pass."""
    short, long = (rows, cols) if ranges[1] in rows.axes else (cols, rows)
    along, rest = _swizzled(position, long.count, ranges[0].extent * short.count, band)
    number, within = digits(rest, [ranges[0].extent, short.count])
    return (number, within, along) if short is rows else (number, along, within)


def _swizzled(position: Size, rows: Size, cols: Size, band: int) -> tuple[Size, Size]:
    """Thread block swizzling: goes down a band of rows, then right, to reuse operands in L2."""
    if band == 1 or rows == 1 or cols == 1:
        row, col = digits(position, [rows, cols])
        return row, col
    which, inside = digits(position, [rows, cols * band])
    is_even = isinstance(rows, int) and rows % band == 0
    height = band if is_even else maximum(minimum(rows - which * band, band), 1)
    return which * band + inside % height, inside // height
