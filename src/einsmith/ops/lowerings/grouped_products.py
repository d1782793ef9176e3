"""Grouped matrix products, as a mixture of experts uses them.

Offsets cut one dimension into groups. Kernels read them, so the host never does. Nothing is padded.
"""

from __future__ import annotations

from typing import Protocol

from einsmith.ir.build import minimum
from einsmith.ir.data_ranges import range_of
from einsmith.ir.dtypes import INT32, INT64, DType
from einsmith.ir.expr import Combine, Expr, Size, ceil_div, ceil_pow2
from einsmith.ir.walk import hint
from einsmith.language.values import Value
from einsmith.ops.array import Array, Indices, call, coordinates, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.blas import matmul
from einsmith.ops.registry import lowers
from einsmith.ops.views import transpose, unsqueeze

_SHORTEST_RANGE, _LONGEST_RANGE = 16, 128
MOST_ROWS = 2**29
"""So that a group's start and a step within it add up in 32 bits."""
SPARSE = 4
"""With this many groups for each row, few rows share a matrix, and each reads its own."""


class RowPartition(Protocol):
    """Groups that hold each of `length` rows once. They number `count`, and one more."""

    count: Size
    length: Size

    def start(self, group: Array) -> Array: ...

    def stop(self, group: Array) -> Array: ...

    def within(self, row: Array) -> Array:
        """The row, clamped to bounds that the compiler can prove."""


class _RowGroups:
    """Of `length` rows. Those past the last offset are one more group, whose results are zeros."""

    def __init__(self, b: Builder, offsets: Array, length: Size) -> None:
        self._b, self._offsets, self.length = b, offsets.to(INT64), length
        self.count, self._end = offsets.numel, b.number(length)
        require(b.holds("le", length, MOST_ROWS), "it has too many rows")
        (group,) = coordinates([self.count])
        before = where(group > 0, self._offsets[[group - 1]], 0)
        is_valid = (before <= self._offsets) & (self._offsets <= self._end)
        b.check(is_valid, "the offsets of a grouped product are negative, fall, or pass the end")

    def start(self, group: Array) -> Array:
        return self.within(where(group > 0, self._offsets[[group - 1]], 0))

    def stop(self, group: Array) -> Array:
        return self.within(where(group < self.count, self._offsets[[group]], self._end))

    def within(self, row: Array) -> Array:
        """Bad offsets are reported later, and until then no kernel may leave its tensors."""
        narrow = call("min", row.cast(INT32), self._end.cast(INT32))
        return _clamped(narrow, MOST_ROWS).to(INT64)

    def of_each_row(self) -> Array:
        row, group = coordinates((self.length, self.count))
        return _clamped(_total(self._b, self._offsets[[group]] <= row), self.count)


class TiledGroups:
    """The groups, cut into one list of short ranges. It has room for the worst case."""

    def __init__(self, b: Builder, groups: RowPartition) -> None:
        self._b, self._groups = b, groups
        # Twice the mean, so that most groups are one range, and read their matrix once.
        length = ceil_pow2(hint(ceil_div(2 * groups.length, groups.count)))
        length = self.length = min(max(length, _SHORTEST_RANGE), _LONGEST_RANGE)
        self.count = minimum(groups.length // length + groups.count + 1, groups.length)
        if b.size_dynamic:  # the count stays in the kernel, which should serve other lengths
            self.count = ceil_pow2(hint(self.count))

        (group,) = coordinates([groups.count + 1])
        counts = (call("max", groups.stop(group) - groups.start(group), 0) + (length - 1)) // length
        so_far = b.scan(Combine.SUM, counts.cast(INT32), 0)
        first = self._first = so_far - counts

        number, group = coordinates((self.count, groups.count + 1))
        holds, start = (first <= number) & (number < so_far), groups.start(group)
        self.groups = _total(b, so_far <= number)
        self.starts = groups.within(_total(b, where(holds, start + (number - first) * length, 0)))
        self.stops = groups.within(_total(b, where(holds, groups.stop(group), 0)))
        """Where each range's group stops, which the range may do before."""

    def group_of_each_row(self) -> Array:
        """Through `range_of`, so that a product takes its tiles from the ranges."""
        groups = self._groups
        row, group = coordinates((groups.length, groups.count + 1))
        holds = (groups.start(group) <= row) & (row < groups.stop(group))
        own = self._first + (row - groups.start(group)) // self.length
        numbers = _clamped(_total(self._b, where(holds, own, 0)), self.count - 1)

        def ends(number: Expr) -> tuple[Expr, Expr]:
            return self.starts.at([number]).expr, self.stops.at([number]).expr

        def group_at(at: Indices) -> Value:
            number = range_of(numbers.at(at).expr, at[0], ends, self.count, self.length)
            return self.groups.at([number])

        return _clamped(Array([groups.length], group_at), groups.count)


def _total(b: Builder, terms: Array) -> Array:
    return b.sum(terms.cast(INT32), -1).to(INT64)


def _clamped(index: Array, most: Size) -> Array:
    return call("min", call("max", index, 0), most)


def row_products(b: Builder, x: Array, y: Array, groups: Array) -> Array:
    """Each row of `x` times the matrix of `y` that `groups` names for it."""
    row, column, k = coordinates((x.shape[0], y.shape[2], y.shape[1]))
    group = _clamped(groups.to(INT64), y.shape[0] - 1)
    return b.sum(x[row, k] * y[group[row], k, column], -1).cast(x.dtype)


def group_sums(b: Builder, x: Array, offsets: Array) -> Array:
    """The sum of each group's rows of a matrix: of each range first, so that the work is even."""
    ranges = TiledGroups(b, _RowGroups(b, offsets, x.shape[0]))
    number, column, step = coordinates((ranges.count, x.shape[1], ranges.length))
    row = ranges.starts[number] + step
    parts = b.sum(where(row < ranges.stops[number], x[row, column].to(x.dtype.computed), 0), -1)
    group, column, number = coordinates((offsets.numel, x.shape[1], ranges.count))
    terms = where(ranges.groups[number] == group, b.materialized(parts)[number, column], 0)
    return b.sum(terms, -1).cast(x.dtype)


def _along_rows(b: Builder, x: Array, y: Array, offsets: Array) -> Array:
    require(same(offsets.numel, y.shape[0]), "the counts of offsets and of matrices differ")
    require(same(x.shape[1], y.shape[1]), "the inner sizes differ")
    rows, groups = x.shape[0], _RowGroups(b, offsets, x.shape[0])
    if hint(rows) == 1 or b.holds("le", SPARSE * rows, groups.count):
        group = groups.of_each_row()
        return where(unsqueeze(group, 1) < groups.count, row_products(b, x, y, group), 0)
    row, column, k = coordinates((rows, y.shape[2], y.shape[1]))
    group = TiledGroups(b, groups).group_of_each_row()[row]
    return b.sum(where(group < groups.count, x[row, k] * y[group, k, column], 0), -1)


def _along_sum(b: Builder, x: Array, y: Array, offsets: Array) -> Array:
    require(same(x.shape[1], y.shape[0]), "the inner sizes differ")
    groups = _RowGroups(b, offsets, y.shape[0])
    group, row, column, step = coordinates((groups.count, x.shape[0], y.shape[1], y.shape[0]))
    k = groups.start(group) + step
    return b.sum(where(k < groups.stop(group), x[row, k] * y[k, column], 0), -1)


@lowers("_grouped_mm")
def grouped_mm(
    b: Builder,
    x: Array,
    y: Array,
    offsets: Array | None = None,
    bias: Array | None = None,
    dtype: DType | None = None,
) -> Array:
    """`offsets` cut a 2-D `x`'s rows, a 2-D `y`'s columns, or with both the inner size."""
    require(bias is None and dtype in (None, x.dtype), "it has a bias, or converts its result")
    require(y.ndim and hint(y.shape[-1]) * y.dtype.itemsize % 16 == 0, "ATen pads its rows")
    return grouped_product(b, x, y, offsets)


def grouped_product(b: Builder, x: Array, y: Array, offsets: Array | None) -> Array:
    require({x.ndim, y.ndim} <= {2, 3}, "it takes matrices, or batches of them")
    require(x.dtype.is_float and y.dtype is x.dtype, "it takes floats of one type")
    require((offsets is None) == (x.ndim == y.ndim == 3), "only a matrix takes offsets")
    if offsets is None:
        return matmul(b, x, y).cast(x.dtype)
    require(offsets.ndim == 1 and offsets.dtype is INT32, "the offsets are not a vector of int32")
    require(0 not in (offsets.numel, *x.shape, *y.shape), "an operand is empty")
    if x.ndim == y.ndim:
        return _along_sum(b, x, y, offsets).cast(x.dtype)
    if x.ndim == 2:
        return _along_rows(b, x, y, offsets).cast(x.dtype)
    product = _along_rows(b, transpose(y, 0, 1), transpose(x, 1, 2), offsets)
    return transpose(product, 0, 1).cast(x.dtype)
