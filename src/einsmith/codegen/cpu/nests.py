"""Vectorisation: work on whole tiles becomes loops over their dims, the last one in vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith.codegen.cpu import shuffles
from einsmith.codegen.cpu.blocking import BlockedLoop
from einsmith.codegen.cpu.columns import by_columns, column
from einsmith.codegen.cpu.fission import in_stages, weight
from einsmith.codegen.cpu.interior import versioned
from einsmith.codegen.cpu.library import HelperLibrary
from einsmith.codegen.cpu.loops import (
    Across,
    CArray,
    Fetch,
    For,
    HelperCall,
    LoopCounter,
    Node,
    Put,
    Slot,
    arrays_read,
    fetch,
    transform,
)
from einsmith.codegen.cpu.pieces import LONGEST_CUT_RUN, Pieces
from einsmith.codegen.cpu.rolling import around, extent_of, rolled, stop_of, unrolled, without
from einsmith.codegen.cpu.storage import ArrayStorage, TileArray, vector_width
from einsmith.ir.build import all_of, apply, conjuncts, identity, select
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Size, as_expr
from einsmith.ir.linear import slope
from einsmith.ir.walk import find, substitute, walk
from einsmith.lower.tile import TileDim
from einsmith.plan.algebra import combined

UNROLL_BUDGET = 400
"""Operations in an unrolled statement. More would cost build time and gain little."""
_ROW_BUDGET = 24
"""The same for one row of a tile, where the rows stay a loop."""
_ACCUMULATORS = 4


@dataclass(frozen=True)
class Folding:
    """`value`, folded by `combine` into the tile at `place`."""

    place: TileArray
    combine: Combine
    value: Expr


class Nests:
    def __init__(self, storage: ArrayStorage, library: HelperLibrary) -> None:
        self.storage = storage
        self.library = library
        self.device = storage.device

    def elementwise(
        self, put: Put, dims: Sequence[TileDim], hot: bool = False, spill: bool = False
    ) -> tuple[Node, ...]:
        """Does `put` at every point of `dims`. A small `hot` tile is unrolled, into registers.

        With `spill`, a vector that the mask lets in at its first lane is stored whole.
        """
        [put] = transform([put], {dim: as_expr(0) for dim in dims if dim.extent == 1})
        dims = [dim for dim in dims if dim.extent > 1]
        if not dims:
            return (put,)
        *outer, last = dims
        target = fetch(put.array, put.offset)
        slot, count, position = self._vectors(last, put.value, put.mask, target)
        across = self._transposed_dim(put, outer, last, slot) if slot.extent >= 4 else None
        if spill:
            put = replace(put, mask=substitute(put.mask, {last: last // slot.extent * slot.extent}))
        if across:
            return self._transposing(put, outer, last, *across, slot)
        puts = self._spread(put, last, position, slot)
        if len(outer) == 1 and not hot:
            longest = LONGEST_CUT_RUN if spill else LONGEST_CUT_RUN // 4
            if columns := by_columns(puts[0], outer[0], count, self.storage, longest):
                return columns
        axes: list[Axis] = [*outer, count]
        vectors = math.prod(extent_of(axis) for axis in axes)
        if hot and vectors <= self.device.registers and vectors * weight(put) <= UNROLL_BUDGET:
            return versioned(unrolled(puts, axes))
        is_short = extent_of(count) <= (8 if last.extent % slot.extent else 4)
        if is_short and extent_of(count) * weight(put) <= _ROW_BUDGET:
            return rolled(unrolled(puts, [count]), list(outer))
        return in_stages(puts[0], axes, self.storage)

    def is_stored_along(self, offset: Expr, dim: TileDim) -> bool:
        return self._pace(offset, dim) in shuffles.stored_steps(self.device)

    def is_cheap_along(self, node: Fetch, dim: TileDim) -> bool:
        """Whether vectors along `dim` load it whole, or in a few pieces."""
        return self._pace(node.offset, dim) in shuffles.LOADED_STEPS

    def reductions(self, folds: list[Folding], dim: TileDim) -> tuple[Node, ...]:
        """Independent folds that keep the same dims. Those along their vectors share a loop."""
        nodes: list[Node] = []
        by_width: dict[Slot, list[Folding]] = {}
        for fold in folds:
            place, value, kept = fold.place, fold.value, fold.place.dims
            along = self.contiguity(value, dim)
            if kept and self.contiguity(value, kept[-1]) >= along > -math.inf:
                nodes += self._down_columns(place, fold.combine, value, dim)
            elif dim.extent == 1:
                nodes += self.elementwise(Put(place.array, place.offset, value), [*kept, dim])
            else:
                by_width.setdefault(self._vectors(dim, value)[0], []).append(fold)
        for slot, sharing in by_width.items():
            nodes += self._along_rows(sharing, dim, slot)
        return tuple(nodes)

    def _along_rows(self, folds: list[Folding], dim: TileDim, slot: Slot) -> tuple[Node, ...]:
        width, vectors = slot.extent, -(-dim.extent // slot.extent)
        most = max(min(_ACCUMULATORS, 2 * _ACCUMULATORS // len(folds)), 1)
        ways = min(_ways(vectors, Put(f.place.array, f.place.offset, f.value), most) for f in folds)
        turn = LoopCounter(dim.name, vectors // ways, dim)
        partials: dict[Fetch, Combine] = {}
        starts, steps, ends = [], [], []
        for fold in folds:
            array, combine = fold.place.array, fold.combine
            parts = self.storage.local(f"{array.name}_parts", array.dtype, ways * width)
            partial = [fetch(parts, slot + way * width) for way in range(ways)]
            neutral = identity(combine, fold.value.dtype)
            for way, part in enumerate(partial):
                position = (turn * ways + way) * width + slot
                [term] = self._spread(Put(parts, part.offset, fold.value), dim, position, slot)
                value = select(apply("lt", position, dim.extent), term.value, neutral)
                starts.append(Put(parts, part.offset, neutral, slot))
                steps.append(replace(term, value=_accumulate(combine, part, value)))
            partials |= dict.fromkeys(partial, combine)
            total = Across("fold", combine, combined(combine, partial), slot)
            ends.append(Put(array, fold.place.offset, total))
        loop = BlockedLoop(self.storage, turn, partials, slot).of(steps)
        return around(folds[0].place.dims, (*starts, *loop, *ends))

    def _down_columns(
        self, place: TileArray, combine: Combine, value: Expr, dim: TileDim
    ) -> tuple[Node, ...]:
        """Folds over a dim that is not the vectors', a few vectors at a time in registers."""
        *outer, last = place.dims
        slot, count, _ = self._vectors(last, value)
        whole = Put(place.array, place.offset, value)
        ways = _ways(extent_of(count), whole, 2 * _ACCUMULATORS)
        parts = self.storage.local(f"{place.array.name}_parts", value.dtype, ways * slot.extent)
        turn = LoopCounter(last.name, extent_of(count) // ways, last)
        partial = [fetch(parts, slot + way * slot.extent) for way in range(ways)]
        starts, steps, ends = [], [], []
        for way, part in enumerate(partial):
            [put] = self._spread(whole, last, (turn * ways + way) * slot.extent + slot, slot)
            starts.append(Put(parts, part.offset, identity(combine, value.dtype), slot))
            steps.append(Put(parts, part.offset, _accumulate(combine, part, put.value), slot))
            ends.append(replace(put, value=part))
        loop = BlockedLoop(self.storage, dim, dict.fromkeys(partial, combine), slot).of(steps)
        return around(outer, (For(turn, turn.extent, (*starts, *loop, *ends)),))

    def scan(self, place: TileArray, combine: Combine, value: Expr) -> tuple[Node, ...]:
        *outer, dim = place.dims
        put = Put(place.array, place.offset, value)
        if dim.extent == 1:
            return self.elementwise(put, place.dims)
        slot, count, position = self._vectors(dim, value)
        [put] = self._spread(put, dim, position, slot)
        carried = self.storage.local("carry", value.dtype, slot.extent)
        carry, running = fetch(carried, slot), Across("prefix", combine, put.value, slot)
        onward = _merge(combine, carry, Across("last", combine, running, slot))
        loop = BlockedLoop(self.storage, count, {carry: combine}, slot)
        result = combined(combine, [running, carry, *loop.totals])
        steps = [replace(put, value=result), Put(carried, slot, onward, slot)]
        start = Put(carried, slot, identity(combine, value.dtype), slot)
        return around(outer, (start, *loop.of(steps)))

    def _vectors(self, dim: TileDim, *values: Expr) -> tuple[Slot, LoopCounter, Size]:
        """A vector's slot, the count of vectors along `dim`, and the place that both give."""
        outside = walk(*values, stop=lambda node: node.is_index or isinstance(node, Fetch))
        data = [n for n in (*outside, *find(Fetch, *values)) if dim in n.free and not n.is_index]
        sizes = [node.dtype.itemsize for node in (*data, *values)]
        slot = Slot("lane", vector_width(self.device, dim.extent, max(sizes)))
        count = LoopCounter(dim.name, -(-dim.extent // slot.extent), dim)
        return slot, count, count * slot.extent + slot

    def _spread(self, put: Put, dim: TileDim, position: Size, slot: Slot) -> list[Put]:
        """`put` over vectors, which must not reach memory past the end of `dim`."""
        if dim.extent % slot.extent:
            inside = apply("lt", position, dim.extent)
            marker = TileDim("inside", 2)  # stands for `inside`, which `dim` alone would make true
            test = apply("lt", marker, 1)

            def guard(array: CArray, offset: Expr, mask: Expr) -> Expr:
                padded = array.size and slope(substitute(offset, {dim: position}), slot) in (0, 1)
                return mask if padded else all_of([mask, test])

            def rule(node: Expr) -> Expr:
                if isinstance(node, Fetch) and dim in node.free:
                    mask = guard(node.array, node.offset, node.mask)
                    return Fetch(node.array, node.offset, mask, node.other)
                return node

            [put] = transform([put], {}, rule)
            folding = put.array.size and dim not in put.offset.free
            put = replace(put, mask=put.mask if folding else guard(put.array, put.offset, put.mask))
            return transform([replace(put, slot=slot)], {dim: as_expr(position), test: inside})
        return transform([replace(put, slot=slot)], {dim: as_expr(position)})

    def _pace(self, offset: Expr, dim: TileDim) -> Size | None:
        """The elements from one point of `dim` to the next, in most vectors."""
        step = slope(offset, dim)
        if step is None and dim.extent > 1:
            slot, _, position = self._vectors(dim, apply("lt", dim, 1))
            offset = substitute(offset, {dim: position})
            pieces = Pieces.of(slot, offset)
            return pieces.step(offset) if pieces else slope(offset, slot)
        return step

    def contiguity(self, value: Expr, dim: TileDim) -> float:
        """How well vectors along `dim` suit the fetches in `value`."""
        steps = [self._pace(node.offset, dim) for node in find(Fetch, value)]
        score = sum(1 if step == 1 else 0 if step == 0 else -4 for step in steps)
        return score if dim.extent > 1 else -math.inf

    def _transposed_dim(
        self, put: Put, outer: list[TileDim], last: TileDim, slot: Slot
    ) -> tuple[TileDim, list[Fetch]] | None:
        """A dim along which some fetches are contiguous, though `last` would gather them."""
        fetches = find(Fetch, put.value)
        gathered = [f for f in fetches if self._pace(f.offset, last) not in shuffles.LOADED_STEPS]
        for dim in reversed(outer):
            found = [
                node
                for node in gathered
                if self._pace(node.offset, dim) == 1 and not find(Fetch, *node.children)
            ]
            in_place = put.array in arrays_read(put.value) and dim not in put.offset.free
            if found and dim.extent * 2 >= slot.extent and not in_place:
                return dim, found
        return None

    def _transposing(
        self,
        put: Put,
        outer: list[TileDim],
        last: TileDim,
        row: TileDim,
        found: list[Fetch],
        slot: Slot,
    ) -> tuple[Node, ...]:
        """Works square by square, transposing each of `found` in registers."""
        width = slot.extent
        down = LoopCounter(row.name, -(-row.extent // width), row)
        along = LoopCounter(last.name, -(-last.extent // width), last)
        line = LoopCounter("line", width, slot)
        body: list[Node] = []
        squares: dict[Expr, Expr] = {}
        for node in found:
            square = self.storage.local(f"{node.array.name}_square", node.dtype, width * width)
            squares[node] = fetch(square, line * width + slot)
            fill = Put(square, as_expr(line * width + slot), node)
            [fill] = self._spread(fill, row, down * width + slot, slot)
            assert isinstance(fill.value, Fetch)
            # What is never stored may never have been written, and subnormal litter is slow.
            stored = (c for c in conjuncts(put.mask) if c.is_index and row not in c.free)
            inside = apply("lt", along * width + line, last.extent)
            mask = all_of([fill.value.mask, inside, *(stored if node.array.size else ())])
            fill = replace(fill, value=fill.value.rebuilt((fill.value.offset, mask)))
            fills = transform([fill], {last: as_expr(along * width + line)})
            body += versioned(unrolled(fills, [line]))
            body.append(
                HelperCall(shuffles.transpose(self.library, node.dtype, width), ((square, 0),))
            )
        [put] = self._spread(transform([put], squares)[0], last, along * width + slot, slot)
        limits = {
            down: stop_of(down, substitute(without(put.mask, along), {row: down * width}), slot),
            along: stop_of(along, without(put.mask, row), slot),
        }
        put = replace(put, mask=all_of([put.mask, apply("lt", down * width + line, row.extent)]))
        puts = transform([put], {row: as_expr(down * width + line)})
        if pieces := column(puts[0], line, self.storage, LONGEST_CUT_RUN // 4):
            body += pieces
        elif weight(put) * width <= UNROLL_BUDGET // 4:
            body += versioned(unrolled(puts, [line]))
        else:
            body += in_stages(puts[0], [line], self.storage)
        inner = For(down, limits[down], (For(along, limits[along], tuple(body)),))
        return around([dim for dim in outer if dim is not row], (inner,))


def _ways(vectors: int, put: Put, most: int) -> int:
    """How many accumulators to use: enough to hide the latency of a light step."""
    most = 1 if weight(put) > UNROLL_BUDGET // 16 else most
    return next(ways for ways in range(most, 0, -1) if vectors % ways == 0)


def _merge(combine: Combine, total: Expr, term: Expr) -> Expr:
    return apply(combine.value, total, term)


def _accumulate(combine: Combine, total: Expr, term: Expr) -> Expr:
    match term:
        case Apply("mul", factors) if combine is Combine.SUM and term.dtype.is_float:
            return apply("fma", *factors, total)
    return _merge(combine, total, term)
