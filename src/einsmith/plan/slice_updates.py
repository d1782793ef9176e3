"""An intermediate with one slice overwritten becomes a pointwise choice, which fuses.

t[I, J] = f(I, J);  t[at, J] =. v[J]   ->   t[I, J] = select(I == at, v[J], f(I, J))
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from einsmith.ir.build import TRUE, all_of, apply, select
from einsmith.ir.expr import Axis, Expr
from einsmith.ir.program import Statement
from einsmith.ir.walk import substitute

_REACH = 8


def slices_as_selects(statements: list[Statement]) -> list[Statement]:
    """Only a tensor's sole update: each of many would visit the whole tensor again."""
    updates = Counter(each.tensor for each in statements if each.is_scatter)
    done: list[Statement] = []
    for statement in statements:
        at = _definition(done, statement) if updates[statement.tensor] == 1 else None
        if at is not None and (both := _joined(done[at], statement)):
            del done[at]
            statement = both
        done.append(statement)
    return done


def _definition(before: list[Statement], update: Statement) -> int | None:
    """Where the update's tensor is defined, if that can move down to it."""
    for at in reversed(range(max(len(before) - _REACH, 0), len(before))):
        if before[at].is_scatter or update.tensor in {read.tensor for read in before[at].reads}:
            return None
        if before[at].tensor == update.tensor:
            return at
    return None


def _joined(whole: Statement, update: Statement) -> Statement | None:
    is_plain = all(each.combine is None and each.guard is TRUE for each in (whole, update))
    if not is_plain or update.indices is None or whole.tensor in {r.tensor for r in update.reads}:
        return None
    places: dict[Axis, Expr] = {}
    conditions = []
    for index, own in zip(update.indices, whole.own_indices, strict=True):
        is_spanned = (
            isinstance(index, Axis) and isinstance(own, Axis) and index.extent == own.extent
        )
        if is_spanned and isinstance(index, Axis) and index not in places:
            places[index] = own
        elif index.free:
            return None
        else:
            conditions.append(apply("eq", own, index))
    if len(places) < len(update.axes):
        return None
    value = select(all_of(conditions), substitute(update.value, places), whole.value)
    return replace(whole, value=value)
