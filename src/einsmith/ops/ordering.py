"""Order along one dimension: binary search, and ranking by counting."""

from __future__ import annotations

from collections.abc import Callable

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, call, coordinates, full, where
from einsmith.ops.builder import Builder
from einsmith.ops.views import replaced


def precedes(x: Array, y: Array, descending: bool = False) -> Array:
    """Strictly. NaN is the greatest number."""
    x, y = (y, x) if descending else (x, y)
    return (x < y) | (call("isnan", y) & ~call("isnan", x))


def search_steps(length: int) -> int:
    """Rounded up, so that one kernel serves many lengths."""
    return (length.bit_length() + 7) // 8 * 8


def count_before(
    b: Builder, values: Array, length: Size, element: Callable[[Array], Array], ties: bool
) -> Array:
    """How many of a sorted sequence's elements precede each value, or with `ties` equal it."""
    steps, count = search_steps(hint(length)), full(values.shape, 0, INT64)
    b.holds("lt", length, 2**steps)
    for step in reversed(range(steps)):
        more = count + 2**step
        last = element(more - 1)
        is_before = ~precedes(values, last) if ties else precedes(last, values)
        count = b.stored(where(more <= length, where(is_before, more, count), count), "count")
    return count


def by_counting(
    b: Builder, x: Array, dim: int, start: int, count: Size, descending: bool
) -> tuple[Array, Array]:
    """`count` elements from place `start` of the stable order, and their indices, in n² steps."""
    *at, other = coordinates((*x.shape, x.shape[dim]))
    ours, theirs = x[at], x[replaced(at, dim, other)]
    is_ahead = where(
        other < at[dim], ~precedes(ours, theirs, descending), precedes(theirs, ours, descending)
    )
    ranks = b.sum(is_ahead.to(INT32), -1)
    *at, other = coordinates((*replaced(x.shape, dim, count), x.shape[dim]))
    is_here = ranks[replaced(at, dim, other)] == (at[dim] + b.number(start)).to(INT32)
    order = b.sum(where(is_here, other.to(INT32), 0), -1).to(INT64)
    at = coordinates(order.shape)
    return x[replaced(at, dim, order)], order
