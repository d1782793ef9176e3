"""Gradients of what enters attention's scores, such as a bias, as sums that need not store them.

    d_slope[H] +=! g[H, I, J]                  ->   a sum along each row, then over the rows
    d_bias[I, J] +=! g[B, I, J]                ->   each tile times the identity, summed over B
    d_table[I - J + N] +=. g[I, J]             ->   the same along each diagonal of tiles

Each first step folds the scores along one side, which is what a chain does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from einsmith.autodiff.rules import Contribution, under
from einsmith.ir.build import all_of, apply, cast, in_range
from einsmith.ir.expr import Axis, Expr, Read, Size, as_expr, ceil_div, product
from einsmith.ir.factors import is_product
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, substitute

_SIDE = 128
_MANY_SCORES = 1 << 22
"""Fewer are cheaper to store."""

Define = Callable[[str, tuple[Axis, ...], Expr, tuple[Axis, ...]], Read]
"""Adds a statement, from its name, axes, value and summed axes."""


@dataclass(frozen=True)
class Sides:
    """A statement's longest axes that only the left operand of its scores has, and the right."""

    row: Axis
    column: Axis


def score_sides(statements: Sequence[Statement]) -> dict[str, Sides]:
    """For the products that a second product reads, and each pointwise step between the two."""
    found: dict[str, Sides] = {}
    for statement in statements:
        if sides := _own_sides(statement) or _inherited(statement, found, statements):
            found[statement.tensor.name] = sides
    feeding: set[str] = set()
    for statement in reversed(statements):
        if is_product(statement) or statement.tensor.name in feeding:
            feeding.update(read.tensor.name for read in statement.reads)
    return {name: sides for name, sides in found.items() if name in feeding}


def _own_sides(statement: Statement) -> Sides | None:
    if not is_product(statement) or statement.is_scatter:
        return None
    left, *_, right = (r.free for r in statement.reads if not r.free.isdisjoint(statement.reduced))
    row, column = (
        max((a for a in statement.axes if a in own), key=lambda a: hint(a.extent), default=None)
        for own in (left - right, right - left)
    )
    return Sides(row, column) if row and column else None


def _inherited(
    statement: Statement, found: dict[str, Sides], statements: Sequence[Statement]
) -> Sides | None:
    for read in statement.reads if not (statement.reduced or statement.is_scatter) else ():
        if sides := found.get(read.tensor.name):
            axes = next(each.axes for each in statements if each.tensor == read.tensor)
            row, column = (read.indices[axes.index(axis)] for axis in (sides.row, sides.column))
            if isinstance(row, Axis) and isinstance(column, Axis) and row is not column:
                return Sides(row, column)
    return None


def summed_in_tiles(whole: Contribution, sides: Sides, define: Define) -> Contribution:
    """The same contribution, with its sum over the scores done by statements of its own."""
    read, row, column = whole.read, sides.row, sides.column
    if hint(product([axis.extent for axis in whole.axes])) < _MANY_SCORES:
        return whole
    name, term = f"d_{read.tensor.name}_part", under(whole.path, whole.term)
    kept = tuple(axis for axis in whole.axes if axis in read.free)
    summed = tuple(axis for axis in whole.axes if axis not in read.free)
    if column in summed and row in summed:
        rows = tuple(axis for axis in whole.axes if axis is not column)
        return _guarded(read, rows, define(name, rows, term, (column,)))
    if column in summed or row in summed or hint(column.extent) < 4 * _SIDE:
        return whole
    others = tuple(axis for axis in kept if axis not in (row, column))
    tile, inside, step = (
        Axis("Tile", ceil_div(column.extent, _SIDE)),
        Axis("Inside", _SIDE),
        Axis("Step", _SIDE),
    )

    def tiles(axes: tuple[Axis, ...], i: Size, j: Size, over: tuple[Axis, ...]) -> Read:
        exists = all_of([in_range(i, row.extent), in_range(j, column.extent)])
        scores = under((exists,), substitute(term, {row: i, column: j}))
        ones = cast(apply("eq", step, inside), scores.dtype)
        identity = define("identity", (step, inside), ones, ())
        return define(name, (*others, *axes, inside), apply("mul", scores, identity), (*over, step))

    if not _is_toeplitz(read, sides):
        if not summed:
            return whole
        part = tiles((row, tile), row, tile * _SIDE + step, summed)
        places = {tile: column // _SIDE, inside: column % _SIDE}
        return _guarded(read, kept, substitute(part, places))
    band, line = Axis("Band", ceil_div(row.extent, _SIDE)), Axis("Line", _SIDE)
    tile = Axis("Tile", band.extent + tile.extent - 1)
    start = (band + tile + 1 - band.extent) * _SIDE
    part = tiles((tile, line), band * _SIDE + line, start + step, (*summed, band))
    diagonal = Axis("Diagonal", row.extent + column.extent - 1)
    distance = diagonal + 1 - column.extent
    at = (band.extent - 1) * _SIDE + line - distance
    terms = substitute(part, {tile: at // _SIDE, inside: at % _SIDE})
    axes = (*others, diagonal)
    sums = define(name, axes, under((in_range(at, tile.extent * _SIDE),), terms), (line,))
    moved = substitute(read, {row: distance, column: 0})
    assert isinstance(moved, Read)
    return _guarded(moved, axes, sums)


def _is_toeplitz(read: Read, sides: Sides) -> bool:
    """Whether it depends on the row and column only through their difference."""
    return substitute(read, {sides.row: sides.row - sides.column, sides.column: 0}) is read


def _guarded(read: Read, axes: tuple[Axis, ...], term: Expr) -> Contribution:
    """The conditions that kept the read inside its tensor are now in the term, so it needs new."""
    path = tuple(
        in_range(index, as_expr(size))
        for each in find(Read, read)
        for index, size in zip(each.indices, each.tensor.shape, strict=True)
    )
    return Contribution(read, axes, path, term)
