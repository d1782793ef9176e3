"""Loop tiling by ranges from data, which makes a grouped product a batch of plain ones.

    y[M, N] +=! x[M, K] * w[group[range_of(M)], N, K]
    ->   y[start[T] + R, N] +=! x[start[T] + R, K] * w[group[T], N, K]   if start[T] + R < stop[T]

The tiles of all groups are one list, as in DeepGEMM. Any epilogue is tiled with the product.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.ir.build import all_of, apply
from einsmith.ir.data_ranges import DataRanges
from einsmith.ir.expr import Axis, Expr
from einsmith.ir.walk import substitute
from einsmith.plan.group import Group, Write

_WITHIN = ".within"


def range_axes(group: Group) -> tuple[Axis, Axis] | None:
    """In a group that is so tiled, the axis over the ranges and the one within each."""
    inner = next((axis for axis in group.axes if axis.name.endswith(_WITHIN)), None)
    return (group.axes[0], inner) if inner else None


def tile_by_ranges(
    axes: tuple[Axis, ...], writes: tuple[Write, ...], found: list[DataRanges]
) -> tuple[tuple[Axis, ...], tuple[Write, ...]] | None:
    """None unless all of `found` cut one of the axes in the same way."""
    first, row = found[0], found[0].row
    if not isinstance(row, Axis) or row not in axes:
        return None
    number, inner = Axis(f"{row.name}.range", first.count), Axis(row.name + _WITHIN, first.length)
    start, stop = first.ends(number)
    cuts = {(each.row, each.count, each.length, each.ends(number)) for each in found}
    if len(cuts) > 1 or not start.free | stop.free <= {number}:
        return None
    moved: dict[Expr, Expr] = {each.node: number for each in found}
    moved[row] = apply("add", start, inner)
    inside = apply("lt", moved[row], stop)

    def tiled(write: Write) -> Write:
        write = write.mapped(lambda expr: substitute(expr, moved))
        return replace(write, guard=all_of([write.guard, inside]))

    return (number, *(inner if axis is row else axis for axis in axes)), tuple(map(tiled, writes))
