"""Products over ranges from data, in the forms that `_grouped_mm` has for the matrix unit.

y[M, N] +=! x[M, K] * w[E, N, K] where M in range(p[E], p[E + 1])   ->   tiles from one list
g[E, N, K] +=! d[M, N] * x[M, K] where M in range(p[E], p[E + 1])   ->   a loop that ends
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import apply, const, maximum, minimum, select
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.ragged import AxisRange, GuardedTerm
from einsmith.ir.walk import find, hint, substitute
from einsmith.language.values import Value
from einsmith.ops.array import Array, call, coordinates, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.grouped_products import MOST_ROWS, SPARSE, TiledGroups
from einsmith.plan.group import points
from einsmith.plan.ranks import OwnedBuilder

_MOST_GROUPS = 4096
"""The tables compare each row, and each end, with every group."""
_LEAST_SIDE = 8


def _sides(statement: Statement, term: Expr, depth: set[Axis]) -> list[frozenset[Axis]]:
    """For each read along the depth, the result's axes that it has."""
    moving = (read.free for read in find(Read, term) if read.free & depth)
    return [free & set(statement.axes) for free in moving]


def _clamped(end: Expr, extent: Size) -> Size:
    """Bad ends are reported later. These bounds let a tile share the value, in 32 bits."""
    return minimum(maximum(minimum(end, extent), 0), MOST_ROWS)


def along_ranges(
    statement: Statement, guarded: GuardedTerm, loops: Sequence[AxisRange]
) -> Statement | None:
    """A matrix product for each range, along it; None for any other fold."""
    loop = loops[0]
    is_plain = guarded.conditions == (loop.test,) and statement.reduced == (loop.axis,)
    if statement.combine is not Combine.SUM or not is_plain or hint(loop.axis.extent) > MOST_ROWS:
        return None
    spans = [side - loop.owners for side in _sides(statement, guarded.term, {loop.axis})]
    if not any(min(points(a - b), points(b - a)) >= _LEAST_SIDE for a in spans for b in spans):
        return None
    start, stop = (_clamped(end, loop.axis.extent) for end in (loop.start, loop.stop))
    term = substitute(guarded.term, {loop.axis: start + loop.axis})
    value = select(apply("lt", start + loop.axis, stop), term, const(0, term.dtype))
    return replace(statement, value=value)


def over_ranges(statement: Statement, cut: AxisRange, device: Device) -> list[Statement]:
    """A grouped product with the tables before it; nothing for any other fold."""
    guarded, row = GuardedTerm.of(statement), cut.axis
    is_plain = guarded.conditions == (cut.test,) and statement.combine is Combine.SUM
    if not is_plain or len(cut.owners) != 1 or any(read.checked for read in find(Read, cut.test)):
        return []
    (group,) = cut.owners
    rows, groups = hint(row.extent), hint(group.extent)
    if not (0 < groups <= _MOST_GROUPS and groups < SPARSE * rows and 1 < rows <= MOST_ROWS):
        return []
    depth = set(statement.reduced) - {group}
    spans = _sides(statement, guarded.term, depth)
    pairs = ((a, b) for a in spans for b in spans if row in a - b)
    if not any(points(b - a) >= _LEAST_SIDE for a, b in pairs) or points(depth) < _LEAST_SIDE:
        return []
    if any({row, group} <= read.free and read.free & depth for read in find(Read, guarded.term)):
        return []
    b = OwnedBuilder(device, statement.tensor)
    pieces = _RangesAndGaps(b, cut, group)
    owner = pieces.owner(TiledGroups(b, pieces).group_of_each_row()).at([row]).expr
    term = substitute(guarded.term, {group: owner})
    value = select(apply("lt", owner, group.extent), term, const(0, term.dtype))
    reduced = tuple(axis for axis in statement.reduced if axis is not group)
    return [*b.statements, replace(statement, value=value, reduced=reduced)]


class _RangesAndGaps:
    """The rows, cut into pieces that hold each once: the ranges, and the gaps that they leave.

    Piece `2 * E + 1` is range `E`, and an even one is the gap before the next range in the rows'
    order. Ranges that follow each other leave only two gaps, the first piece and the last.
    """

    def __init__(self, b: Builder, cut: AxisRange, group: Axis) -> None:
        self.length, self._groups, self._in_order = cut.axis.extent, group.extent, cut.cuts_in_order

        def ends(end: Expr) -> Array:
            inside = as_expr(_clamped(end, self.length))
            return Array([group.extent], lambda at: Value(substitute(inside, {group: at[0]})))

        self._starts, self._stops = ends(cut.start), ends(cut.stop)
        self.count = group.extent + 1 if self._in_order else 2 * group.extent
        if not self._in_order:
            gap, other = coordinates((group.extent + 1, group.extent))
            is_used = self._starts < self._stops
            begin = where(gap > 0, self._stops[gap - 1], 0)
            later = is_used[other] & (self._starts[other] >= begin)
            following = where(later, self._starts[other], self.length).cast(INT32)
            self._gap_stops = b.reduce(Combine.MIN, following, -1).to(INT64)

    def _by_piece(self, piece: Array, own: Array, gap: Array) -> Array:
        return where(piece % 2 == 1, own[piece // 2], gap)

    def start(self, piece: Array) -> Array:
        if self._in_order:
            after = where(piece > 1, self._stops[piece - 2], self._starts[0])
            return where(piece > 0, after, 0)
        gap = where(piece > 0, self._stops[piece // 2 - 1], 0)
        return self._by_piece(piece, self._starts, gap)

    def stop(self, piece: Array) -> Array:
        if self._in_order:
            return where(piece < self.count, self.start(piece + 1), self.length)
        before = piece // 2 - 1
        is_gap = where(piece > 0, self._starts[before] < self._stops[before], True)
        return self._by_piece(piece, self._stops, where(is_gap, self._gap_stops[piece // 2], 0))

    def within(self, row: Array) -> Array:
        return call("min", call("max", row, 0), MOST_ROWS)

    def owner(self, piece: Array) -> Array:
        """A gap's is the number of groups."""
        if self._in_order:
            own = where(piece > 0, piece - 1, self._groups)
        else:
            own = where(piece % 2 == 1, piece // 2, self._groups)
        return call("min", call("max", own, 0), self._groups)
