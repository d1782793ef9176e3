"""Binary search of a sorted sequence."""

from __future__ import annotations

from collections.abc import Callable

from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, call, full, where
from einsmith.ops.builder import Builder


def precedes(x: Array, y: Array) -> Array:
    """Strictly. NaN is the greatest number."""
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
