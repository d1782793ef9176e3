"""Sorting and top-k of short rows, and searches in sorted tensors."""

from __future__ import annotations

from einsmith.ir.dtypes import BOOL, INT32, INT64, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import (
    Array,
    Operand,
    call,
    coordinates,
    require,
    same,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import at_least_1d
from einsmith.ops.ordering import by_counting, count_before
from einsmith.ops.registry import lowers
from einsmith.ops.types import rounded_to_common
from einsmith.ops.views import dimension, reshape

SHORT_ROW = 256
"""Up to here each element counts those before it, in one program. Longer rows are merged."""


def rank_short_rows(
    b: Builder, x: Array, dim: int, start: int, count: Size, descending: bool
) -> tuple[Array, Array]:
    keys = at_least_1d(x.cast(DType.UINT8) if x.dtype is BOOL else x)
    require(b.holds("le", keys.shape[dim], SHORT_ROW), "long rows take several programs")
    values, order = by_counting(b, keys, dim, start, count, descending)
    shape = order.shape if x.ndim else ()
    return reshape(values, shape).cast(x.dtype), reshape(order, shape)


@lowers("sort", "sort.stable")
def sort_short_rows(
    b: Builder, x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    dim = dimension(dim, x.ndim)
    return rank_short_rows(b, x, dim, 0, at_least_1d(x).shape[dim], descending)


@lowers("topk")
def top_of_short_rows(
    b: Builder, x: Array, k: Size, dim: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Array, Array]:
    return rank_short_rows(b, x, dimension(dim, x.ndim), 0, k, largest)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    b: Builder,
    sequence: Array,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    require(side in (None, "right") or (side == "left" and not right), "the sides disagree")
    sequence, values = rounded_to_common(b, sequence, values)
    require(sequence.ndim and sequence.dtype is not BOOL, "it takes a sequence of numbers")
    leading = sequence.shape[:-1]
    is_matched = values.ndim == sequence.ndim and all(map(same, leading, values.shape))
    require(not leading or is_matched, "the leading dimensions differ")
    rows = coordinates(values.shape)[: len(leading)]

    last = b.number(sequence.shape[-1] - 1)
    if sorter is not None:
        b.check((sorter >= 0) & (sorter <= last), "an index of the sorter is out of range")

    def element(place: Array) -> Array:
        return sequence[
            *rows, place if sorter is None else call("clamp", sorter[*rows, place], 0, last)
        ]

    counts = count_before(b, values, sequence.shape[-1], element, right or side == "right")
    return counts.cast(INT32 if out_int32 else INT64)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(
    b: Builder, values: Operand, edges: Array, *, out_int32: bool = False, right: bool = False
) -> Array:
    require(edges.ndim == 1, "the boundaries are not a vector")
    return searchsorted(b, edges, values, out_int32=out_int32, right=right)
