"""From the tile IR to the loop IR."""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.codegen.cpu import dots
from einsmith.codegen.cpu.library import HelperLibrary
from einsmith.codegen.cpu.loops import Branch, CArray, Fetch, For, LoopCounter, Node, Put, fetch
from einsmith.codegen.cpu.names import CNames
from einsmith.codegen.cpu.nests import Folding, Nests
from einsmith.codegen.cpu.patterns import (
    DotLoop,
    contraction_at,
    shared_by_stores,
    sibling_folds,
    successors,
)
from einsmith.codegen.cpu.prefetch import ahead_of_gathers, along_rows
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.sorting import sorted_in_place
from einsmith.codegen.cpu.storage import LINE, ArrayStorage, TileArray
from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, TRUE, apply, cast, const, minimum
from einsmith.ir.dtypes import BOOL, INT32, DType
from einsmith.ir.expr import Axis, Combine, Const, Expr, Size, as_expr, as_size, ceil_div
from einsmith.ir.linear import bounds, slope
from einsmith.ir.walk import find, substitute
from einsmith.lower import tile as tiles
from einsmith.plan.cost import size_in_bytes

FAULT = CArray("fault", INT32)
_OVER_BOOL = {Combine.SUM: Combine.MAX, Combine.PRODUCT: Combine.MIN}
_MOST_WARMED = 3
_Values = dict[Expr, Size]
_Write = tiles.Store | tiles.Check


class Lowering:
    def __init__(self, kernel: tiles.Kernel, device: Device, names: CNames) -> None:
        shared = successors(kernel.body)
        room: dict[tiles.Tile, tuple[int, ...]] = {}
        for step in tiles.steps(kernel.body):
            if isinstance(step, tiles.Dot):
                for tile, extents in dots.room(
                    step, CpuSchedule.of(kernel.schedule), device
                ).items():
                    owner = shared.get(tile, tile)
                    room[owner] = tuple(map(max, extents, room.get(owner, extents)))
        self.schedule = CpuSchedule.of(kernel.schedule)
        self.grid = [step.axis for step in kernel.body if isinstance(step, tiles.Bind)]
        self.library = HelperLibrary(device)
        self.storage = ArrayStorage(device, names, room, shared, kernel.local)
        self.nests = Nests(self.storage, self.library)

    def body(self, body: tuple[tiles.Step, ...], values: _Values, hot: bool) -> tuple[Node, ...]:
        """`values` stand for loop variables. A `hot` body runs many times in each block."""
        found: list[Node] = []
        at = 0
        while at < len(body):
            step = body[at]
            if isinstance(step, tiles.Assign) and not hot and (whole := contraction_at(body[at:])):
                return (*found, *self._contraction(whole, values))
            if stored := self._stored_product(body[at:], values):
                found += stored
                at += 2
                continue
            if siblings := sibling_folds(body[at:]):
                found += self._reductions(siblings, values)
            else:
                found += self._step(step, values, hot)
            at += len(siblings) or 1
        return tuple(found)

    def _stored_product(self, body: tuple[tiles.Step, ...], values: _Values) -> tuple[Node, ...]:
        """A product whose tile is only copied to a block's own tensor is summed there."""
        match body:
            case (tiles.Dot(fresh=True) as dot, tiles.Store() as store) if store.value is dot.tile:
                (m, n), array = dot.tile.dims, self.storage.tensor(store.tensor)
                pitch = slope(store.offset, m)
                is_dense = slope(store.offset, n) == 1 and store.mask is TRUE and not store.combine
                room = dots.room(dot, self.schedule, self.storage.device)[dot.tile]
                fits = room == (m.extent, n.extent) and array.dtype is dot.tile.dtype
                if array.size and isinstance(pitch, int) and is_dense and fits:
                    product, place = (
                        self._product(dot, values),
                        TileArray(array, (m, n), (pitch, 1)),
                    )
                    start = self._flat(store.offset, {**values, m: 0, n: 0})
                    work = product.multiply(place, start, 0, TRUE)
                    return (*product.prepared, *work)
        return ()

    def _reductions(self, steps: list[tiles.Reduce], values: _Values) -> tuple[Node, ...]:
        folds = []
        for step in steps:
            place = self.storage.tile(step.tile)
            term = self._flat(step.value, values, place.array.dtype)
            folds.append(Folding(place, _merging(step.combine, step.tile.dtype), term))
        return self.nests.reductions(folds, steps[0].dim)

    def _flat(self, value: Size, values: _Values, dtype: DType | None = None) -> Expr:
        result = self.storage.flattened(substitute(as_expr(value), values))
        return result if dtype in (None, result.dtype) else cast(result, dtype)

    def _step(self, step: tiles.Step, values: _Values, hot: bool) -> tuple[Node, ...]:
        storage, nests = self.storage, self.nests
        match step:
            case tiles.Bind(axis, value):
                return (tiles.Bind(axis, self._flat(value, values)),)
            case tiles.Assign(tile, value):
                place = storage.tile(tile)
                put = Put(place.array, place.offset, self._flat(value, values, place.array.dtype))
                is_idle = put.value is fetch(place.array, place.offset)
                return () if is_idle else nests.elementwise(put, tile.dims, hot)
            case tiles.Scan(tile, combine, value):
                place = storage.tile(tile)
                term = self._flat(value, values, place.array.dtype)
                return nests.scan(place, _merging(combine, tile.dtype), term)
            case tiles.Sort(tile, value, dim):
                loaded = self._step(tiles.Assign(tile, value), values, hot)
                return (*loaded, *sorted_in_place(self.library, storage.tile(tile), dim))
            case tiles.Dot(tile=tile, fresh=fresh):
                product = self._product(step, values)
                work = product.multiply(storage.tile(tile), 0, 0, const(fresh, BOOL))
                return (*product.prepared, *work)
            case tiles.Store() | tiles.Check():
                return self._write(step, values)
            case tiles.Barrier():
                return ()
            case tiles.If(condition, body):
                test = self._flat(condition, values)
                inner = () if test is FALSE else self.body(body, values, hot)
                return inner if test is TRUE or not inner else (Branch(test, inner),)
        assert isinstance(step, tiles.Loop), step
        return self._loop(step, values)

    def _write(self, step: _Write, values: _Values) -> tuple[Node, ...]:
        if isinstance(step, tiles.Check):
            failed = self._flat(step.failed, values)
            put = Put(FAULT, as_expr(0), Const(step.code, INT32), mask=failed, shared=True)
            return self.nests.elementwise(put, [dim for dim in step.dims if dim in failed.free])
        array, dtype = self.storage.tensor(step.tensor), step.tensor.dtype
        put = Put(
            array,
            self._flat(step.offset, values),
            self._flat(step.value, values, array.dtype if dtype is BOOL else None),
            mask=self._flat(step.mask, values),
            combine=step.combine and _merging(step.combine, dtype),
            shared=step.shared,
        )
        return self.nests.elementwise(put, step.dims)

    def _product(self, dot: tiles.Dot, values: _Values, is_whole: bool = False) -> dots.DotLowering:
        rows, cols, depth, a, b = (
            self._flat(each, values) for each in (dot.rows, dot.cols, dot.depth, dot.a, dot.b)
        )
        dot = replace(dot, rows=as_size(rows), cols=as_size(cols), depth=as_size(depth))
        return dots.DotLowering(dot, a, b, self.schedule, self.nests, is_whole)

    def _contraction(self, whole: DotLoop, values: _Values) -> tuple[Node, ...]:
        """Finishes a few rows at a time, so that their sums are stored while still in cache."""
        whole = replace(
            whole, epilogue=tuple(self._turned(each, values) for each in whole.epilogue)
        )
        loop, (m, n) = whole.loop, whole.dots[0].tile.dims
        start, stop = self._ends(loop, values) if loop else (0, 1)
        turn: Size = loop.axis if loop else 0
        products = [self._product(dot, values, is_whole=True) for dot in whole.dots]
        is_transposed = any(step.dims[-1] is m for step in whole.epilogue)
        row = tiles.TileDim(m.name, _strip_height(m.extent, products[0], is_transposed))
        strip = LoopCounter(f"{m.name}_strip", m.extent // row.extent, m)
        top = strip * row.extent
        finished: _Values = {**values, m: top + row}
        work: list[Node] = []
        later = self._large_accesses(whole, finished) if self.schedule.panel else []
        lines = None if self.schedule.panel else self._result_lines(whole, finished, row)
        is_first, is_last = apply("le", turn, start), apply("le", stop - 1, turn)
        for dot, product in zip(whole.dots, products, strict=True):
            tall, _ = dots.room(dot, self.schedule, self.storage.device)[dot.tile]
            wide = product.panels * product.vectors * product.width
            room = (tall if loop or row.extent == m.extent else row.extent, wide)
            place = self.storage.padded(dot.tile.name, dot.tile.dtype, (row, n), room)
            first = top * place.strides[0] if loop else 0
            work += product.multiply(place, first, top, is_first, lines, later, is_last)
            lines, later = None, []
            finished[dot.tile] = product.sums(place, first)
        epilogue = [
            replace(step, dims=tuple(row if dim is m else dim for dim in step.dims))
            for step in whole.epilogue
        ]
        stores: list[Node] = []
        for value in shared_by_stores(whole.epilogue):
            store = epilogue[0]
            assert isinstance(store, tiles.Store)
            dims, mask = store.dims, self._flat(store.mask, finished)
            held = self.storage.padded("shared", value.dtype, dims)
            put = Put(held.array, held.offset, self._flat(value, finished), mask=mask)
            stores += self.nests.elementwise(put, dims)
            finished[value] = Fetch(held.array, held.offset, mask, const(0, value.dtype))
        for step in epilogue:
            stores += self._write(step, finished)
        work += [Branch(is_last, tuple(stores))] if loop else stores
        strips = minimum(ceil_div(products[0].dot.rows, row.extent), strip.extent)
        body = (
            *(node for each in products for node in each.prepared),
            For(strip, strips, tuple(work)),
        )
        if loop is None:
            return body
        some, nodes = apply("lt", start, stop), (For(loop.axis, stop, body, start),)
        if some is TRUE:
            return nodes
        zeros: _Values = {**values, **{dot.tile: const(0, dot.tile.dtype) for dot in whole.dots}}
        return (Branch(some, nodes, self.body(whole.epilogue, zeros, hot=False)),)

    def _turned(self, step: _Write, values: _Values) -> _Write:
        """With its vectors along its other dim, if they would be scattered along their own."""
        if isinstance(step, tiles.Store):
            offset = self._flat(step.offset, values)
            outer, last = (self.nests.is_stored_along(offset, dim) for dim in step.dims)
            if outer and not last:
                return replace(step, dims=step.dims[::-1])
        return step

    def _large_accesses(self, whole: DotLoop, values: _Values) -> list[Fetch]:
        """The epilogue's, of tensors that are unlikely to be in this core's cache."""
        stores = [step for step in whole.epilogue if isinstance(step, tiles.Store)]
        every: list[tiles.Store | tiles.Load] = [*stores]
        every += find(tiles.Load, *(store.value for store in stores))
        large = (x for x in every if size_in_bytes(x.tensor) > self.storage.device.cache_bytes // 8)
        found = (fetch(self.storage.tensor(x.tensor), self._flat(x.offset, values)) for x in large)
        return [each for each in found if not each.array.size][:_MOST_WARMED]

    def _result_lines(
        self, whole: DotLoop, values: _Values, row: tiles.TileDim
    ) -> dots.Lines | None:
        """A strip's lines of the result, to prefetch if that is large and the sums are short."""
        store, m = whole.epilogue[-1], whole.dots[0].tile.dims[0]
        if whole.loop or not isinstance(store, tiles.Store) or not store.offset.is_index:
            return None
        if size_in_bytes(store.tensor) < 2 * self.storage.device.cache_bytes:
            return None
        outer, inner = (row if dim is m else dim for dim in store.dims)
        itemsize = store.tensor.dtype.itemsize
        each = -(-inner.extent * itemsize // LINE)
        line = tiles.TileDim("line", outer.extent * each)
        places = {outer: line // each, inner: line % each * (LINE // itemsize)}
        offset = substitute(self._flat(store.offset, values), places) * itemsize
        return dots.Lines(self.storage.tensor(store.tensor), line, as_expr(offset))

    def _ends(self, loop: tiles.Loop, values: _Values) -> tuple[Size, Size]:
        return as_size(self._flat(loop.start, values)), as_size(self._flat(loop.stop, values))

    def _loop(self, loop: tiles.Loop, values: _Values) -> tuple[Node, ...]:
        axis: Axis = loop.axis
        (start, stop), step, hot = self._ends(loop, values), loop.step, not loop.persistent
        binds = any(isinstance(each, tiles.Bind) for each in loop.body)
        if isinstance(start, int) and isinstance(stop, int) and not binds:
            turns = range(start, stop, step)
            if len(turns) <= loop.unroll:
                copies = (self.body(loop.body, {**values, axis: turn}, hot) for turn in turns)
                return tuple(node for copy in copies for node in copy)
        most = minimum(axis.extent, bounds(stop)[1])
        if step == 1 or not isinstance(start, int):
            if isinstance(most, int) and most != axis.extent:
                axis = LoopCounter(axis.name, most, axis)
                values = {**values, loop.axis: axis}
            plain = For(axis, stop, self.body(loop.body, values, hot), start, step, loop.unroll)
            if self.schedule.stages == 1 or not all(isinstance(s, tiles.Assign) for s in loop.body):
                return (plain,)
            used = [self._flat(value, values) for value in tiles.expressions(loop.body)]
            if self.schedule.interleave:
                return (along_rows(plain, used, self.schedule.stages),)
            return ahead_of_gathers(plain, used, self.schedule.stages, self.grid)
        # Counting iterations shows the simplifier that the variable is a multiple of the step.
        turn = LoopCounter(axis.name, ceil_div(most - start, step), axis)
        body = self.body(loop.body, {**values, axis: turn * step + start}, hot)
        return (For(turn, ceil_div(stop - start, step), body, unroll=loop.unroll),)


def _strip_height(rows: int, product: dots.DotLowering, is_transposed: bool) -> int:
    """A divisor of `rows`. Where the stores run along them, it must make long runs.

    A copy of a transposed operand takes whole cache lines.
    """
    unit = math.lcm(product.height, product.width) if is_transposed else product.height
    wanted = max(
        96 if is_transposed or product.skips_rows else 48 if product.is_copied_by_columns else 24,
        unit,
    )
    return next((h for h in range(wanted // unit * unit, 0, -unit) if rows % h == 0), rows)


def _merging(combine: Combine, dtype: DType) -> Combine:
    """Bools are held as the integers 0 and 1."""
    return _OVER_BOOL.get(combine, combine) if dtype is BOOL else combine
