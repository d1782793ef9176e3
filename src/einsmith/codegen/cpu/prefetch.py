"""Software prefetches, for memory that the processor would ask for too late."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.cpu.loops import (
    Branch,
    Fetch,
    For,
    HelperCall,
    LoopCounter,
    Node,
    arrays_read,
)
from einsmith.codegen.cpu.rolling import around
from einsmith.codegen.cpu.storage import LINE
from einsmith.ir.build import TRUE, apply, minimum
from einsmith.ir.expr import Axis, Expr, Size
from einsmith.ir.linear import slope
from einsmith.ir.walk import find, hint, substitute
from einsmith.lower.span import by_contiguity
from einsmith.lower.tile import dims_of

_MOST_LINES = 16
"""After these, the processor follows a row by itself."""


def ahead_of_gathers(
    loop: For, values: list[Expr], distance: int, grid: list[Axis]
) -> tuple[Node, ...]:
    """`loop`, prefetching the rows that `values` gather, `distance` iterations ahead.

    A loop that is no longer than that prefetches the next block's: `grid` holds the blocks' axes.
    """
    axis = loop.axis
    rows = [row for row in find(Fetch, *values) if _is_looked_up(row, axis)]
    if not rows or loop.step != 1:
        return (loop,)
    fastest = next((each for each in reversed(grid) if each in rows[0].offset.free), None)
    if fastest is not None and hint(axis.extent) <= distance:
        following = {fastest: minimum(fastest + 1, fastest.extent - 1)}
        asks = (n for row in rows for n in _prefetch(row, substitute(row.offset, following)))
        return (replace(loop, body=(*asks, *loop.body)),)
    turn = LoopCounter("ahead", axis.extent, axis)
    body = tuple(n for row in rows for n in _prefetch(row, substitute(row.offset, {axis: turn})))
    first = For(turn, minimum(loop.start + distance, loop.stop), body, loop.start)
    later = For(turn, axis + distance + 1, body, axis + distance)
    more = Branch(apply("lt", axis + distance, loop.stop), (later,))
    return first, replace(loop, body=(more, *loop.body))


def along_rows(loop: For, values: list[Expr], lines: int) -> For:
    """`loop`, prefetching so many `lines` ahead in each row of a matrix that it walks along."""
    asks: list[Node] = []
    for row in find(Fetch, *values):
        offset, dims = row.offset, sorted(dims_of(row.offset), key=lambda dim: dim.name)
        step = slope(offset, loop.axis) if offset.is_index else None
        if row.array.size or len(dims) < 2 or not isinstance(step, int) or step < 1:
            continue
        *others, along = by_contiguity(tuple(dims), offset)
        each = LINE // row.dtype.itemsize
        first = substitute(offset, {along: 0}) + lines * each
        calls = around(others, tuple(_ask(row, first + at) for at in range(0, step, each)))
        is_due = apply("eq", loop.axis % max(each // step, 1), 0)  # once for each line
        asks += calls if is_due is TRUE else [Branch(is_due, calls)]
    return replace(loop, body=(*asks, *loop.body))


def _ask(row: Fetch, offset: Size) -> HelperCall:
    return HelperCall("__builtin_prefetch", ((row.array, offset),))


def _is_looked_up(row: Fetch, axis: Axis) -> bool:
    offset = row.offset
    is_from_tensors = not any(array.size for array in arrays_read(offset))
    is_row = any(slope(offset, dim) == 1 for dim in dims_of(offset))
    return not offset.is_index and axis in offset.free and is_from_tensors and is_row


def _prefetch(row: Fetch, offset: Expr) -> tuple[Node, ...]:
    dims = sorted(dims_of(offset), key=lambda dim: dim.name)
    along = next(dim for dim in dims if slope(offset, dim) == 1)
    each = LINE // row.dtype.itemsize
    # A row may start anywhere in a line, which matters to a short one.
    reach = along.extent + each * (along.extent < 4 * each)
    places = [min(at, along.extent - 1) for at in range(0, reach, each)]
    addresses = (substitute(offset, {along: at}) for at in places[:_MOST_LINES])
    asks = tuple(_ask(row, address) for address in addresses)
    return around([dim for dim in reversed(dims) if dim is not along], asks)
