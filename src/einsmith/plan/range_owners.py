"""Inverts ranges: tables that say, for each value of an axis, which ranges hold it.

    ranges [0, 2), [5, 6), [2, 4)   ->   owners 0, 0, 2, 2, -1, 1

A ragged scatter fills them, so the ranges may come in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from einsmith.ir.build import FALSE, TRUE, apply, cast, const, maximum, select
from einsmith.ir.dtypes import INT32, INT64, DType
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.program import Statement
from einsmith.ir.ragged import MEMBER, OWNER, AxisRange, guarded_by, member, unchecked
from einsmith.ir.walk import substitute
from einsmith.language.source import fresh_name


@dataclass
class OwnerTables:
    """Each takes a range after those that its owners run over, and the statement's kept axes."""

    names: set[str]
    add: Callable[[Statement], None]
    _made: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def forget(self) -> None:
        """After a scatter, which may have changed the ends."""
        self._made.clear()

    def sole_owners(
        self, ranges: Sequence[AxisRange], kept: Sequence[Axis]
    ) -> tuple[Expr, dict[Axis, Size]]:
        """For disjoint ranges: whether one holds the axis, and its owners that are not kept."""
        owners = [axis for axis in _owners(ranges) if axis not in kept]
        number: Size = 0
        for axis in owners:
            number = number * axis.extent + axis
        found = cast(self._table(ranges, kept, as_expr(number), -1, None), INT64)
        values: dict[Axis, Size] = {}
        rest: Size = found
        for axis in reversed(owners[1:]):
            values[axis], rest = rest % maximum(axis.extent, 1), rest // maximum(axis.extent, 1)
        return apply("le", 0, found), values | {owners[0]: rest}

    def bounds(
        self, ranges: Sequence[AxisRange], kept: Sequence[Axis], wanted: Collection[Axis]
    ) -> list[Expr]:
        """For each `wanted` owner, a range from the first that holds the axis to the last."""
        owners = [axis for axis in _owners(ranges) if axis in wanted]
        side = Axis("side", 2 * len(owners))
        # Both ends are maxima from 0, so that one scatter finds them all.
        ends = [as_expr(end) for axis in owners for end in (axis.extent - axis, axis + 1)]
        value = ends[-1]
        for at, end in enumerate(ends[:-1]):
            value = select(apply("eq", side, at), end, value)
        table = cast(self._table(ranges, kept, value, 0, Combine.MAX, side), INT64)
        found = [substitute(table, {side: at}) for at in range(len(ends))]
        pairs = zip(owners, found[::2], found[1::2], strict=True)
        return [member(axis, axis.extent - start, stop, OWNER) for axis, start, stop in pairs]

    def _table(
        self,
        ranges: Sequence[AxisRange],
        kept: Sequence[Axis],
        value: Expr,
        fill: int,
        combine: Combine | None,
        *sides: Axis,
    ) -> Read:
        owners, axis = _owners(ranges), ranges[-1].axis
        places = (*sides, *(each for each in owners if each in kept), axis)
        tests = [unchecked(each.as_kind(MEMBER)) for each in ranges]
        axes = (*sides, *owners, axis)
        plain = {each: Axis(f"I{at}", each.extent) for at, each in enumerate(axes)}
        guard = substitute(guarded_by(tests, TRUE, FALSE), plain)
        value, indices = substitute(value, plain), tuple(plain[each] for each in places)
        key = guard, value, indices
        if key not in self._made:
            dtype: DType = INT32 if bounds(value)[1] < 2**31 else INT64
            shape = tuple(each.extent for each in places)
            table = Tensor.dense(fresh_name("range owners", self.names), dtype, shape)
            self._made[key] = table
            self.add(Statement(table, indices, const(fill, dtype)))
            scatter = Statement(
                table,
                tuple(plain.values()),
                cast(value, dtype),
                combine,
                indices=indices,
                guard=guard,
                is_unique=combine is None,
            )
            self.add(scatter)
        return Read(self._made[key], places)


def _owners(ranges: Sequence[AxisRange]) -> list[Axis]:
    """The outermost first."""
    ordered = (sorted(each.owners, key=lambda axis: axis.name) for each in ranges)
    return list(dict.fromkeys(axis for own in ordered for axis in own))
