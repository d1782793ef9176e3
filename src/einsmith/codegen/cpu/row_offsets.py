"""An operand's offset as a part for its row and a part for its term, to read it in place."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.cpu.loops import CArray, Fetch
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Apply, Expr, as_expr
from einsmith.ir.linear import Linear, slope
from einsmith.ir.walk import substitute
from einsmith.lower.tile import TileDim


@dataclass(frozen=True)
class RowOffsets:
    """The left operand: its element is `array[row + along]`."""

    array: CArray
    row: Expr
    along: Expr
    counts: Expr = TRUE
    """The rows that are not all zeros, as those in a convolution's padding are."""


def _expanded(index: Expr) -> Linear:
    """`index` with each run-time stride multiplied into the terms of its sum."""
    form = Linear.of(index)
    total = Linear({}, form.constant)
    for term, factor in form.terms.items():
        parts = Linear({term: 1})
        match term:
            case Apply("mul", (left, right)) if bool(left.free) != bool(right.free):
                moving, stride = (left, right) if left.free else (right, left)
                inner = _expanded(moving)
                parts = Linear.of(stride) * inner.constant
                for part, own in inner.terms.items():
                    parts += Linear.of(part * stride) * own
        total += parts * factor
    return total


def split_offset(a: Fetch, m: TileDim, k: TileDim) -> RowOffsets | None:
    """`a`'s offset as a part for the row and a part for the term, unless they are entangled."""
    form = _expanded(a.offset)
    along = Linear({term: factor for term, factor in form.terms.items() if k in term.free}).expr()
    if m in along.free:
        return None
    if (step := slope(along, k)) is not None:
        return RowOffsets(a.array, substitute(a.offset, {k: 0}), as_expr(k * step))
    return RowOffsets(a.array, (form - Linear.of(along)).expr(), along)
