"""Block scaling: a factor that is constant over a block of a sum multiplies that block's sum.

    sum(a[B, K] * sa[B] * b[B, K] * sb[B] for B, K)
        ->   sum(sum(a[B, K] * b[B, K] for K) * (sa[B] * sb[B]) for B)

Quantised operands then reach the matrix unit in their own types. `plan/split.py` has made `B` an
axis of its own, out of an index such as `K // 128`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.ir.build import TRUE, all_of, apply, cast, const, select
from einsmith.ir.expr import Apply, Combine, Const, Expr, Fold
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find, substitute
from einsmith.plan.algebra import assume, factors, guarded, multiply, unpinned, without
from einsmith.plan.group import points
from einsmith.plan.mapping import exact_type, holds

_LEAST_BLOCK = 32
"""The depth of one 8-bit matrix instruction."""
_LARGEST_BLOCK = 1 << 16
"""So many products of int8 fit in int32."""


def without_block_scales(fold: Fold) -> tuple[Fold, Expr] | None:
    """The sum without its blocks' scales, and their product, where the rest is narrower."""
    if fold.combine is not Combine.SUM or not fold.dtype.is_float or len(fold.axes) < 2:
        return None
    conditions, term = guarded(fold.body, 0)
    parts, summed = factors(term), frozenset(fold.axes)
    moved = [at for at, part in enumerate(parts) if not summed <= part.value.free]
    kept = [part for at, part in enumerate(parts) if at not in moved]
    widths = [exact_type(part.value).bits for part in kept if not part.divides]
    if not moved or len(widths) != 2 or len(kept) != 2 or min(widths) != 8:
        return None
    scale = multiply((parts[at] for at in moved), fold.dtype)
    block = summed - scale.free
    if max(widths) >= min(term.dtype.bits, 32) or block == summed or points(block) < _LEAST_BLOCK:
        return None
    guard, most = all_of(conditions), math.prod(bounds(axis.extent)[1] for axis in block)
    # A guard may cut a block short. If it hid a whole one, it would have to hide its scale too.
    at_start = substitute(guard, dict.fromkeys(block, 0))
    if most > _LARGEST_BLOCK or assume(at_start, _starts_in_range(fold)) is not TRUE:
        return None
    body = select(guard, without(term, moved), const(0, fold.dtype))
    return Fold(Combine.SUM, fold.axes, body), scale


def _starts_in_range(fold: Fold) -> Iterator[Expr]:
    """That each block of a run-time size starts within it, which bounds alone do not show."""
    for axis in fold.axes:
        match axis.extent:
            case Apply("floordiv", (padded, Const(int(size)))):
                yield apply("lt", axis * size, padded - size + 1)


def joined(outer: Fold) -> Fold | None:
    """A sum of blocks' sums times their scales as one sum, where it is written as two."""
    if outer.combine is not Combine.SUM or len(held := find(Fold, outer.body)) != 1:
        return None
    (inner,), parts = held, factors(outer.body)
    places = [at for at, part in enumerate(parts) if find(Fold, part.value)]
    if inner.combine is not Combine.SUM or len(places) != 1 or parts[places[0]].divides:
        return None
    operands, dtype = factors(inner.body), outer.dtype
    is_plain = _unconverted(parts[places[0]].value) is inner and len(operands) == 2
    if not is_plain or inner.dtype.bits < 32 or not set(outer.axes) <= inner.free:
        return None
    sides = [replace(each, value=cast(_unconverted(each.value), dtype)) for each in operands]
    if not all(holds(dtype, exact_type(each.value)) for each in operands):
        return None
    term = multiply([*sides, *(each for at, each in enumerate(parts) if at not in places)], dtype)
    whole = Fold(Combine.SUM, (*outer.axes, *inner.axes), term)
    return whole if without_block_scales(whole) else None


def _unconverted(value: Expr) -> Expr:
    """Without the conversions to 32 bits or more that keep a float, or round an integer."""
    match unpinned(value):
        case Apply("cast" | "promote", (inner,)) if value.dtype.bits >= max(inner.dtype.bits, 32):
            is_kept = value.dtype.is_float or holds(value.dtype, inner.dtype)
            return _unconverted(inner) if is_kept else value
    return unpinned(value)
