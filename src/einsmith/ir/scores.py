"""The statements that make a top-k's scores, and copies of them that are evaluated elsewhere.

    s[I, J] +=! q[I, D] * x[J, D], at J = places[I, R]
    ->   s_at[I, R] +=! q[I, D] * x[places[I, R], D]

The planner copies them to avoid storing the scores, and a gradient to visit only those chosen.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from einsmith.ir.build import TRUE, in_range
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, ceil_pow2
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, rewrite_each, substitute

_LEAST_ROOM = 16
_MOST_MAKERS = 64


def most_ranks(count: Size) -> int:
    """How many results a top-k is built to find, where their number may vary at run time."""
    return count if isinstance(count, int) else max(ceil_pow2(hint(count)), _LEAST_ROOM)


def row_axes(top: Statement) -> tuple[Axis, ...]:
    return tuple(axis for dim, axis in enumerate(top.axes) if dim != top.rank)


def _points(axes: Collection[Axis]) -> int:
    return math.prod(hint(axis.extent) for axis in axes)


@dataclass(frozen=True)
class ScoreMakers:
    """The definitions of the tensors that vary along both a top-k's rows and its folded axis."""

    top: Statement
    defined: dict[Tensor, Statement]

    @staticmethod
    def of(
        top: Statement, statements: Sequence[Statement], kept: Collection[Tensor] = ()
    ) -> ScoreMakers:
        """It stops at the `kept` tensors, and at those that a scatter could make stale."""
        changed = {each.tensor for each in statements if each.is_scatter}
        movable: dict[Tensor, Statement] = {}
        later = {each.tensor for each in statements}
        for each in statements:
            reads = {read.tensor for read in each.reads}
            is_plain = each.guard is TRUE and each.rank is None and not each.is_stored
            if is_plain and changed.isdisjoint({each.tensor, *reads}) and later.isdisjoint(reads):
                movable[each.tensor] = each
            later.discard(each.tensor)
        for tensor in kept:
            movable.pop(tensor, None)
        while True:
            reads_of_movable = [*_visits(top, movable)]
            refused = {read.tensor for read, is_score in reads_of_movable if not is_score}
            found = {read.tensor: movable[read.tensor] for read, _ in reads_of_movable}
            if not refused:
                return ScoreMakers(top, found)
            for tensor in refused:
                del movable[tensor]

    @property
    def depth(self) -> int:
        """The terms that are folded for each score."""
        return sum(_points(each.reduced) for each in self.defined.values() if each.reduced)

    @property
    def largest_operand(self) -> int:
        """In elements that are read."""
        reads = (read for each in (self.top, *self.defined.values()) for read in each.reads)
        sizes = (
            min(_points(read.free), math.prod(map(hint, read.tensor.shape)))
            for read in reads
            if read.tensor not in self.defined
        )
        return max(sizes, default=0)


def _visits(top: Statement, movable: dict[Tensor, Statement]) -> Iterator[tuple[Read, bool]]:
    """Each read of a movable tensor on the way to `top`, and whether it is one of scores."""
    pending = [(top, frozenset(row_axes(top)), frozenset(top.reduced))]
    seen = {top.tensor}
    while pending:
        statement, rows, along = pending.pop()
        for read in (read for read in statement.reads if read.tensor in movable):
            is_score = bool(read.free & rows and read.free & along) and _is_inside(read)
            yield read, is_score and (read.tensor in seen or len(seen) <= _MOST_MAKERS)
            if is_score and read.tensor not in seen:
                seen.add(read.tensor)
                pairs = [*zip(movable[read.tensor].axes, read.indices, strict=True)]
                own = (frozenset(a for a, at in pairs if at.free & side) for side in (rows, along))
                pending.append((movable[read.tensor], next(own), next(own)))


def _is_inside(read: Read) -> bool:
    """Whether it needs no guard. Equal sizes may have different symbols."""
    return all(
        hint(index.extent) <= hint(size)
        if isinstance(index, Axis)
        else index.is_index and in_range(index, size) is TRUE
        for index, size in zip(read.indices, read.tensor.shape, strict=True)
    )


def read_at_places(read: Read, top: Statement) -> tuple[Read, Read] | None:
    """For `d[I, places[I, R]]`, where `top` gives the places: `d[I, J]`, and the inner read."""
    inner = [each for each in find(Read, *read.indices) if each.tensor == top.tensor]
    if len(inner) != 1:
        return None
    indices = (index for dim, index in enumerate(inner[0].indices) if dim != top.rank)
    pairs = [pair for pair in zip(indices, row_axes(top), strict=True) if pair[1].extent != 1]
    given = {index: axis for index, axis in pairs if isinstance(index, Axis)}
    (along,), whole = top.reduced, Read(read.tensor, read.indices)
    if len(given) < len(pairs) or not substitute(whole, {inner[0]: 0}).free <= given.keys():
        return None
    moves: dict[Expr, Size] = {inner[0]: along}
    moves.update(given.items())
    general = substitute(whole, moves)
    return (general, inner[0]) if isinstance(general, Read) and _is_inside(general) else None


@dataclass
class ScoreCopies:
    """Appends to `statements` a copy of each maker for each way in which it is read."""

    makers: ScoreMakers
    statements: list[Statement]
    fresh_name: Callable[[str], str]
    _copies: dict[Read, Read] = field(default_factory=dict)

    def of(self, value: Expr, axes: Sequence[Axis]) -> Expr:
        """`value`, which ranges over `axes`, reading copies and no maker."""
        return rewrite_each(Read, value, lambda read: self._copy(read, axes))

    def _copy(self, read: Read, around: Sequence[Axis]) -> Read | None:
        maker = self.makers.defined.get(read.tensor)
        if maker is not None and read not in self._copies:
            axes = tuple(axis for axis in around if axis in read.free)
            reduced = tuple(_apart(axis, axes) for axis in maker.reduced)
            places = zip((*maker.axes, *maker.reduced), (*read.indices, *reduced), strict=True)
            value = self.of(substitute(maker.value, dict(places)), (*axes, *reduced))
            shape = tuple(axis.extent for axis in axes)
            tensor = Tensor.dense(self.fresh_name(read.tensor.name), read.dtype, shape)
            self.statements.append(Statement(tensor, axes, value, maker.combine, reduced))
            self._copies[read] = Read(tensor, axes)
        return self._copies.get(read)


def _apart(axis: Axis, others: Collection[Axis]) -> Axis:
    is_taken = any(other.name == axis.name for other in others)
    return _apart(Axis(f"{axis.name}_", axis.extent), others) if is_taken else axis
