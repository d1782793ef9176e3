"""A top-k over ranges from data, as a recurrence: each result is the best of those after the last.

Its work is the count times the ranges' lengths. Past a range's end, results are those of an empty
`>=!` and `argmax=!`.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.ir.build import TRUE, all_of, apply, identity, promote, select
from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.ragged import guarded_by
from einsmith.language.source import fresh_name


def ranked_members(
    top: Statement, tests: Sequence[Expr], place: Expr, names: set[str]
) -> tuple[list[Statement], Expr]:
    """The statements that `top` needs, and its value. `place` numbers the members of `tests`."""
    assert top.rank is not None
    rank, found = top.axes[top.rank], list[Statement]()
    term = promote(top.value, INT32) if top.value.dtype is BOOL else top.value

    def declared(role: str, like: Expr) -> Tensor:
        return Tensor.dense(
            fresh_name(f"{top.tensor.name}_{role}", names), like.dtype, top.tensor.shape
        )

    def fold(tensor: Tensor, value: Expr, only: Expr, how: Combine) -> Read:
        terms = guarded_by([*tests, only], value, identity(how, value.dtype))
        found.append(Statement(tensor, top.axes, terms, how, top.reduced))
        return Read(tensor, top.axes)

    bests, firsts = declared("best", term), declared("first", place)
    last, last_place = (Read(each, _before(top.axes, rank)) for each in (bests, firsts))
    is_later = all_of([_is_same(term, last), apply("lt", last_place, place)])
    is_left = select(apply("lt", 0, rank), apply("or", _is_below(term, last), is_later), TRUE)
    best = fold(bests, term, is_left, Combine.MAX)
    first = fold(firsts, place, all_of([is_left, _is_same(term, best)]), Combine.MIN)
    if top.combine is Combine.ARGTOP:
        return found, select(apply("eq", first, identity(Combine.MIN, INT64)), as_expr(-1), first)
    # Taken at its place, so that ties do not share its gradient.
    value = fold(declared("whole", top.value), top.value, apply("eq", place, first), Combine.MAX)
    return found, value


def _before(axes: Sequence[Axis], rank: Axis) -> tuple[Expr, ...]:
    return tuple(as_expr(axis - (axis is rank)) for axis in axes)


def _is_nan(value: Expr) -> Expr:
    return apply("ne", value, value)


def _is_same(first: Expr, second: Expr) -> Expr:
    return apply("or", apply("eq", first, second), all_of([_is_nan(first), _is_nan(second)]))


def _is_below(first: Expr, second: Expr) -> Expr:
    is_number = apply("not", _is_nan(first))
    return apply("or", apply("lt", first, second), all_of([is_number, _is_nan(second)]))
