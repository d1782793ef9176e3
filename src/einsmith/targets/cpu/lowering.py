"""From the tile IR to the loop IR."""

from __future__ import annotations

from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, TRUE, cast
from einsmith.ir.dtypes import BOOL, INT32, DType
from einsmith.ir.expr import Combine, Const, Expr, Size, as_expr, as_size, ceil_div
from einsmith.ir.walk import substitute
from einsmith.lower import tile as tiles
from einsmith.targets.cpu import dots
from einsmith.targets.cpu.library import Library
from einsmith.targets.cpu.loops import Array, Branch, Counter, For, Node, Put
from einsmith.targets.cpu.names import CNames
from einsmith.targets.cpu.nests import Nests
from einsmith.targets.cpu.storage import Storage

FAULT = Array("fault", INT32)
_OVER_BOOL = {Combine.SUM: Combine.MAX, Combine.PRODUCT: Combine.MIN}
_Values = dict[Expr, Size]


class Lowering:
    def __init__(self, kernel: tiles.Kernel, device: Device, names: CNames) -> None:
        room: dict[tiles.Tile, tuple[int, ...]] = {}
        for step in tiles.steps(kernel.body):
            if isinstance(step, tiles.Dot):
                for tile, extents in dots.room(step, kernel.schedule, device).items():
                    room[tile] = tuple(map(max, extents, room.get(tile, extents)))
        self.schedule = kernel.schedule
        self.library = Library(device)
        self.storage = Storage(device, names, room)
        self.nests = Nests(self.storage, self.library)

    def body(self, body: tuple[tiles.Step, ...], values: _Values, hot: bool) -> tuple[Node, ...]:
        """`values` stand for loop variables. A `hot` body runs many times in each block."""
        return tuple(node for step in body for node in self._step(step, values, hot))

    def _step(self, step: tiles.Step, values: _Values, hot: bool) -> tuple[Node, ...]:
        storage, nests = self.storage, self.nests

        def flat(value: Size, dtype: DType | None = None) -> Expr:
            result = storage.flattened(substitute(as_expr(value), values))
            return result if dtype in (None, result.dtype) else cast(result, dtype)

        match step:
            case tiles.Bind(axis, value):
                return (tiles.Bind(axis, flat(value)),)
            case tiles.Assign(tile, value):
                place = storage.tile(tile)
                put = Put(place.array, place.offset, flat(value, place.array.dtype))
                return nests.elementwise(put, tile.lanes, hot)
            case tiles.Reduce(tile, combine, value, lane):
                place = storage.tile(tile)
                term = flat(value, place.array.dtype)
                return nests.reduction(place, _merging(combine, tile.dtype), term, lane, hot)
            case tiles.Scan(tile, combine, value):
                place = storage.tile(tile)
                term = flat(value, place.array.dtype)
                return nests.scan(place, _merging(combine, tile.dtype), term)
            case tiles.Dot():
                rows, cols, depth = (as_size(flat(s)) for s in (step.rows, step.cols, step.depth))
                dot = replace(step, rows=rows, cols=cols, depth=depth)
                return dots.Product(dot, self.schedule, nests).nodes(flat(step.a), flat(step.b))
            case tiles.Store(tensor, _, value, lanes, mask, merge, shared):
                array = storage.tensor(tensor)
                stored = flat(value, array.dtype if tensor.dtype is BOOL else None)
                merge = merge and _merging(merge, tensor.dtype)
                put = Put(array, flat(step.offset), stored, None, flat(mask), merge, shared)
                return nests.elementwise(put, lanes)
            case tiles.Check(failed, lanes, code):
                put = Put(FAULT, as_expr(0), Const(code, INT32), mask=flat(failed), shared=True)
                return nests.check(put, lanes)
            case tiles.If(condition, body):
                test = flat(condition)
                inner = () if test is FALSE else self.body(body, values, hot)
                return inner if test is TRUE or not inner else (Branch(test, inner),)
        return self._loop(step, as_size(flat(step.start)), as_size(flat(step.stop)), values)

    def _loop(self, loop: tiles.Loop, start: Size, stop: Size, values: _Values) -> tuple[Node, ...]:
        axis, step, hot = loop.axis, loop.step, not loop.persistent
        binds = any(isinstance(each, tiles.Bind) for each in loop.body)
        if isinstance(start, int) and isinstance(stop, int) and not binds:
            turns = range(start, stop, step)
            if len(turns) <= loop.unroll:
                copies = (self.body(loop.body, {**values, axis: turn}, hot) for turn in turns)
                return tuple(node for copy in copies for node in copy)
        if step == 1 or not isinstance(start, int):
            body = self.body(loop.body, values, hot)
            return (For(axis, stop, body, start, step, loop.unroll),)
        # Counting turns shows the simplifier that the variable is a multiple of the step.
        most = stop if isinstance(stop, int) else axis.extent
        turn = Counter(axis.name, ceil_div(most - start, step), axis)
        body = self.body(loop.body, {**values, axis: turn * step + start}, hot)
        return (For(turn, ceil_div(stop - start, step), body, unroll=loop.unroll),)


def _merging(combine: Combine, dtype: DType) -> Combine:
    """Bools are held as the integers 0 and 1."""
    return _OVER_BOOL.get(combine, combine) if dtype is BOOL else combine
