"""Sorting, top-k, and searches in sorted tensors."""

from __future__ import annotations

from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.ir.expr import Size
from einsmith.ops.array import (
    Array,
    Operand,
    call,
    coordinates,
    full,
    require,
    same,
)
from einsmith.ops.builder import Builder
from einsmith.ops.fused_selection import places_to_fuse
from einsmith.ops.lowerings.gathers import at_least_1d
from einsmith.ops.ordering import count_before
from einsmith.ops.registry import lowers
from einsmith.ops.selection import first_places
from einsmith.ops.types import rounded_to_common
from einsmith.ops.views import dimension, narrow, replaced, reshape


def ranked(
    b: Builder, x: Array, dim: int, start: int, count: Size, descending: bool
) -> tuple[Array, Array]:
    """`count` elements from place `start` of the stable order along `dim`, and their indices."""
    rows, dim = at_least_1d(x), dimension(dim, x.ndim)
    is_inside = start >= 0 and b.holds("le", 0, count)
    require(is_inside and b.holds("le", start + count, rows.shape[dim]), "it asks for too many")
    shape = replaced(rows.shape, dim, count)
    if 0 in shape:
        return full(shape, 0, x.dtype), full(shape, 0, INT64)
    places = places_to_fuse(b, rows, dim, start + count, descending)
    if places is None:
        places = first_places(b, rows, dim, start + count, descending)
    order = narrow(places, dim, start, count)
    values = rows[replaced(coordinates(shape), dim, order)]
    return (values, order) if x.ndim else (reshape(values, ()), reshape(order, ()))


@lowers("sort", "sort.stable")
def sort(
    b: Builder, x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    return ranked(b, x, dim, 0, at_least_1d(x).shape[dimension(dim, x.ndim)], descending)


@lowers("topk")
def topk(
    b: Builder, x: Array, k: Size, dim: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Array, Array]:
    require(x.dtype is not BOOL and (x.ndim or k), "top-k takes numbers")
    return ranked(b, x, dim, 0, k, largest)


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
