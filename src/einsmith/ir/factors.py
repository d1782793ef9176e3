"""Taking a product apart, and telling a matrix product from another sum."""

from __future__ import annotations

import itertools

from einsmith.ir.build import apply, const
from einsmith.ir.data_ranges import data_ranges
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Fold, Read
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, substitute

_MAX_FACTORS = 6


def factors_of(value: Expr) -> list[Expr]:
    """`value` as a product of a few factors."""
    factors: list[Expr] = []
    pending = [value]
    while pending:
        node = pending.pop()
        splits = len(factors) + len(pending) + 2 <= _MAX_FACTORS
        match node:
            case Apply("mul", args) if splits:
                pending += args[::-1]
            case Apply("div", (top, bottom)) if splits and not isinstance(top, Const):
                pending += [apply("div", const(1, node.dtype), bottom), top]
            case _:
                factors.append(node)
    return factors


def unwidened(value: Expr, as_operand: bool = False) -> Expr:
    """A float as it was before the conversions that keep its value.

    With `as_operand`, it is the value whose type a matrix unit takes. That lies behind any zero
    padding, and behind any conversion but one to fewer bits, at which the unit rounds.
    """
    match value:
        case Apply("cast" | "promote", (inner,)) | Apply("select", (_, inner, Const(0))):
            if as_operand:
                skips = inner.dtype.bits <= value.dtype.bits
            else:
                skips = value.name == "promote" or inner.dtype.bits < value.dtype.bits
            if skips and inner.dtype.is_float and value.dtype.is_float:
                return unwidened(inner, as_operand)
    return value


def has_reuse(fold: Fold) -> bool:
    """Whether two of the fold's reads each lack an axis of the other, as in a matrix product."""
    reads = find(Read, fold.body)
    if not all(index.is_index for read in reads for index in read.indices):
        # What depends on a row only through its range is shared by the rows of that range.
        ranges = {each.node: Axis("range", each.count) for each in data_ranges(fold.body)}
        reads = find(Read, substitute(fold.body, ranges))
    moving = [r.free for r in reads if not r.free.isdisjoint(fold.axes)]
    spans = {free & fold.free for free in moving}
    return any(left - right and right - left for left, right in itertools.combinations(spans, 2))


def is_product(statement: Statement) -> bool:
    is_sum = statement.combine is Combine.SUM and bool(statement.reduced)
    return is_sum and has_reuse(Fold(Combine.SUM, statement.reduced, statement.value))
