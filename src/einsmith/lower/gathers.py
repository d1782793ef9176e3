"""Cheaper indices from data, for loops that do little besides gathering.

    x[int64(col[J])] if 0 <= int64(col[J]) < N else 0   ->   x[clamp(col[J], 0, N - 1)]

A read that leaves its tensor never counts, or else fails the call. So any element will do for it,
and the clamp needs no mask, and gives an offset that fits 32 bits.
"""

from __future__ import annotations

from einsmith.ir.build import apply, cast, const, maximum
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Apply, Expr, Fold, Read, Size
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find, rewrite


def with_narrow_gathers(root: Expr) -> Expr:
    """A fold is left as it is, since its result is found under it."""
    return root if find(Fold, root) else rewrite(root, _narrowed)


def _narrowed(node: Expr) -> Expr | None:
    match node:
        case Read(tensor, indices, checked):
            return Read(tensor, tuple(map(_clamped, indices, tensor.shape)), checked)
        case Apply("lt" | "le" | "min" | "max" as name, (left, right)) if left.dtype is INT64:
            sides = [_in_32_bits(side) for side in (left, right)]
            if sides[0] and sides[1] and not node.is_index:
                return cast(apply(name, sides[0], sides[1]), node.dtype)
    return None


def _in_32_bits(value: Expr) -> Expr | None:
    match value:
        case Apply("cast", (narrow,)) if narrow.dtype is INT32:
            return narrow
    low, high = bounds(value)
    is_size = value.is_index and not value.free and INT32.limits[0] <= low <= high < 2**31
    return cast(value, INT32) if is_size else None


def _clamped(index: Expr, size: Size) -> Expr:
    read = _in_32_bits(index) or index
    if not isinstance(read, Read) or bounds(size)[1] >= 2**31:
        return index
    last, zero = cast(maximum(size - 1, 0), read.dtype), const(0, read.dtype)
    return cast(apply("min", apply("max", read, zero), last), INT64)
