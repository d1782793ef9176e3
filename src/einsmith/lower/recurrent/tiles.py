"""The tiles of a recurrence's kernel: the state's, and those that cover a turn of many steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from einsmith.ir.build import all_of, apply, promote
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr, ceil_div
from einsmith.ir.linear import Linear, known_factor, slope
from einsmith.ir.walk import slope_hint, substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.recurrent.banks import Deal, padded_strides
from einsmith.lower.recurrent.flow import widest, word_type
from einsmith.lower.scalars import machine, narrowed
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import PlacedDim, PrivateTensor, Store, TileDim, dims_of
from einsmith.plan.group import label
from einsmith.plan.recurrent.group import RecurrenceGroup

_VECTOR_BYTES, _CPU_LANES = 16, 16
_UNSHARED = Deal()
Dims: TypeAlias = tuple[TileDim, ...]


@dataclass(frozen=True)
class Side:
    """An axis within a tile. On a GPU it may have two dims: `outer` only counts threads."""

    size: int
    place: Size = 0
    dims: tuple[TileDim, ...] = ()
    deal: Deal = _UNSHARED
    outer: PlacedDim | None = None


@dataclass(frozen=True)
class TileSides:
    """A tile over some of a group's axes, the outermost first."""

    sides: Mapping[Axis, Side]

    def __getitem__(self, axis: Axis) -> Side:
        return self.sides.get(axis, Side(1))

    def order(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """Those of `axes` that the tile has."""
        given = set(axes)
        return tuple(axis for axis in self.sides if axis in given)

    def dims(self, axes: Iterable[Axis]) -> tuple[TileDim, ...]:
        return tuple(dim for axis in self.order(axes) for dim in self[axis].dims)


@dataclass(frozen=True)
class BlockBuffer:
    """A block's own tensor, which holds values of `dtype` for tiles over `axes`."""

    builder: KernelBuilder
    tensor: Tensor
    axes: tuple[Axis, ...]
    dtype: DType
    block: tuple[Expr, ...] = ()
    """The block's number, where the buffer is a part of a scratch tensor."""

    def read(self, places: Iterable[Size]) -> Expr:
        return promote(Read(self.tensor, (*self.block, *map(as_expr, places))), self.dtype)

    def store(self, places: Iterable[Size], value: Expr) -> None:
        """`value` is the machine's."""
        indices = (*self.block, *map(as_expr, places))
        used = (dim for index in indices for dim in sorted(dims_of(index), key=lambda d: d.name))
        value = narrowed(value, self.tensor.dtype)
        self.builder.emit(Store(self.tensor, indices, value, tuple(dict.fromkeys(used))))


@dataclass(frozen=True)
class StepArray:
    """A tile for each of some steps. Only the thread that stores an element reads it."""

    buffer: BlockBuffer
    places: tuple[Size, ...]

    def __getitem__(self, step: Size) -> Expr:
        return self.buffer.read([step, *self.places])

    def __setitem__(self, step: Size, value: Expr) -> None:
        self.buffer.store([step, *self.places], value)


class RecurrenceTiles:
    def __init__(self, builder: KernelBuilder, group: RecurrenceGroup) -> None:
        self.builder, self.group, s = builder, group, builder.schedule
        self.is_per_thread, self._count = builder.device.is_gpu and s.has_local_memory, 0
        sides: dict[Axis, Side] = {}
        stride = 1
        for at in reversed(range(len(s.rows))):
            axis, threads = group.axes[s.rows[at]], s.threads[at] if s.threads else 1
            if s.row_box[at] > 1:
                sides[axis] = self._state_side(axis, s.row_box[at], threads, stride)
            stride *= threads
        self.state = TileSides(dict(reversed(sides.items())))
        self.tile_axes = {
            axis: Axis(f"{label(axis)}_tile", ceil_div(axis.extent, self.state[axis].size))
            for axis in group.parallel
        }
        self.numbers: dict[Expr, Size] = {}
        """The block's tile along each parallel axis, once the grid has been laid."""

    def _dim(self, axis: Axis, extent: int, deal: Deal) -> TileDim:
        self._count += 1
        name = f"{label(axis)}_lane" + f"_{self._count}" * (self._count > 1)
        return PlacedDim(name, extent, *deal) if self.is_per_thread else TileDim(name, extent)

    def _state_side(self, axis: Axis, size: int, threads: int, stride: int) -> Side:
        run = math.gcd(size // threads, _VECTOR_BYTES // 4)
        lanes = min(max(self.builder.schedule.shuffled // stride, 1), threads)
        deal, spans = Deal(threads, stride, run), threads // lanes
        is_folded = any(axis in each.reduced for each in self.group.members)
        is_indexed = any(each.combine and each.combine.gives_index for each in self.group.members)
        if spans == 1 or not is_folded or is_indexed:
            dim = self._dim(axis, size, deal)
            return Side(size, dim, (dim,), deal)
        outer = self._dim(axis, spans, Deal(spans, stride * lanes))
        assert isinstance(outer, PlacedDim)
        if size == spans:
            return Side(size, outer, (outer,), deal, outer)
        inner, cycle = self._dim(axis, size // spans, Deal(lanes, stride, run)), lanes * run
        place = (inner // cycle * spans + outer) * cycle + inner % cycle
        return Side(size, place, (outer, inner), deal, outer)

    def serial_dim(self, axis: Axis, extent: int, run: int = 1) -> TileDim:
        """One that a thread has all of."""
        return self._dim(axis, extent, Deal(run=run))

    def over_steps(
        self, axes: Iterable[Axis], accesses: Sequence[Read], itemsize: int
    ) -> TileSides:
        """A tile of a turn's steps and the state's `axes`, whose threads run along memory.

        A thread's run makes one vector in a buffer of that `itemsize`, or banks would conflict.
        """
        group, s = self.group, self.builder.schedule
        sizes = {group.time: s.k} | {axis: self.state[axis].size for axis in self.state.order(axes)}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        deals = dict.fromkeys(sizes, Deal())
        if self.is_per_thread and sizes:
            main = widest(accesses)
            offset = as_expr(main.tensor.offset(main.indices))
            order = sorted(sizes, key=lambda a: abs(slope_hint(offset, a) or 2**62))
            threads = s.block_threads(self.builder.device)
            run = math.gcd(vector_width(main, order[0]), sizes[order[0]], _VECTOR_BYTES // itemsize)
            share = max(math.prod(sizes.values()) // threads, 1)
            run, stride = min(run, 1 << share.bit_length() - 1), 1
            for axis in order:
                slots = sizes[axis] // run
                deals[axis] = Deal(min(slots & -slots, threads // stride), stride, run)
                run, stride = 1, stride * deals[axis].threads
        dims = {axis: self._dim(axis, size, deals[axis]) for axis, size in sizes.items()}
        return TileSides({a: Side(sizes[a], dim, (dim,), deals[a]) for a, dim in dims.items()})

    def env(self, sides: TileSides, axes: Iterable[Axis], time: Size | None = None) -> IndexEnv:
        """The group's axes at a tile's points, which are valid along `axes` and the steps."""
        group, values = self.group, dict[Expr, Size]()
        for axis in group.state_axes:
            corner = self.numbers.get(self.tile_axes.get(axis, axis), 0) * self.state[axis].size
            values[axis] = corner + sides[axis].place
        valid = [apply("lt", values[axis], axis.extent) for axis in axes]
        if time is not None:
            values[group.time] = time + sides[group.time].place
            valid.append(apply("lt", substitute(group.position, values), group.length))
        return IndexEnv(values | self.numbers, all_of(valid))

    def buffer(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[int],
        axes: tuple[Axis, ...],
        accesses: Sequence[Sequence[Deal]] = (),
        stored: DType | None = None,
    ) -> BlockBuffer:
        """Each of `accesses` has a deal for every dimension."""
        builder, self._count = self.builder, self._count + 1
        tensor = Tensor.dense(f"{name} {self._count}", stored or word_type(dtype), tuple(shape))
        if not builder.schedule.has_local_memory:
            whole = (builder.block.extent, *shape)
            tensor = Tensor.dense(f"{builder.name} {tensor.name}", tensor.dtype, whole)
            return BlockBuffer(builder, tensor, axes, dtype, (builder.block,))
        if accesses and self.is_per_thread:
            strides = padded_strides(shape, tensor.dtype.itemsize, accesses)
            tensor = replace(tensor, strides=strides)
        elif not builder.device.is_gpu:
            tensor = _in_whole_vectors(tensor, tuple(shape))
        return BlockBuffer(builder, builder.local(tensor), axes, dtype)

    def ring(self, name: str, dtype: DType, count: int, axes: Iterable[Axis]) -> BlockBuffer:
        """Room for `count` tiles over `axes`, which all threads see."""
        axes = self.state.order(axes)
        return self.buffer(name, dtype, [count, *(self.state[a].size for a in axes)], axes)

    def steps_of(
        self, name: str, dtype: DType, count: int, axes: Iterable[Axis], more: Dims = ()
    ) -> StepArray:
        """The same, for each thread's own elements. In per-thread code there may be `more` dims."""
        state, axes = self.state, self.state.order(axes)
        if not self.is_per_thread:
            places = tuple(state[axis].place for axis in axes)
            return StepArray(self.ring(name, dtype, count, axes), places)
        dims, self._count = (*more, *state.dims(axes)), self._count + 1
        shape = (count, *(dim.extent for dim in dims))
        dense = Tensor.dense(f"{name} {self._count}", word_type(dtype), shape)
        tensor = self.builder.local(PrivateTensor(dense.name, dense.dtype, shape, dense.strides))
        return StepArray(BlockBuffer(self.builder, tensor, axes, dtype), dims)

    def lowered(self, value: Expr) -> Expr:
        return machine(value, False, self.builder.device)


def _in_whole_vectors(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A CPU reads and writes its own arrays in vectors, to past the end of a row."""
    row = -(-shape[-1] // _CPU_LANES) * _CPU_LANES
    if len(shape) == 1:
        return Tensor.dense(tensor.name, tensor.dtype, (row,))
    row += _CPU_LANES * (row % (8 * _CPU_LANES) == 0)  # or its rows would share a few cache sets
    strides = Tensor.dense(tensor.name, tensor.dtype, (*shape[:-1], row)).strides
    return Tensor(tensor.name, tensor.dtype, shape, strides)


def vector_width(access: Read, axis: Axis) -> int:
    """The elements of the widest aligned vector along `axis`."""
    tensor, offset = access.tensor, access.tensor.offset(access.indices)
    if slope(offset, axis) != 1:
        return 1
    form = Linear.of(offset)
    others = (known_factor(term) * step for term, step in form.terms.items() if term is not axis)
    most = max(min(_VECTOR_BYTES, tensor.alignment) // tensor.dtype.itemsize, 1)
    return math.gcd(most, form.constant, *others)
