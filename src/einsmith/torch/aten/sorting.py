"""Sorting of rows of any length, and the order statistics and set tests that use it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Combine, product
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    call,
    coordinates,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import at_least_1d
from einsmith.ops.lowerings.sorting import SHORT_ROW, rank_short_rows
from einsmith.ops.ordering import count_before
from einsmith.ops.types import rounded_to_common
from einsmith.ops.views import dimension, permute, replaced, reshape, select
from einsmith.torch.aten.merging import merge_sort
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp

Pair = tuple[torch.Tensor, torch.Tensor]


_FEW_TESTS = 64
"""Up to here `isin` compares with each, and past it sorts them."""


_counted = EagerOp(rank_short_rows)


@EagerOp
def as_rows(b: Builder, x: Array, dim: int) -> Array:
    moved = permute(x, [*range(dim), *range(dim + 1, x.ndim), dim])
    return reshape(moved, [product(moved.shape[:-1]), x.shape[dim]])


@EagerOp
def _from_rows(b: Builder, dim: int, shape: Sequence[int], *rows: Array) -> list[Array]:
    back = [*range(dim), len(shape) - 1, *range(dim, len(shape) - 1)]
    return [permute(reshape(each, [*replaced(shape, dim), shape[dim]]), back) for each in rows]


def _length(x: torch.Tensor, dim: int) -> int:
    return x.shape[dimension(dim, x.ndim)] if x.ndim else 1


def ranked(x: torch.Tensor, dim: int, start: int, count: int, descending: bool = False) -> Pair:
    """`count` elements from place `start` of the stable order along `dim`, and their indices."""
    dim, length = dimension(dim, x.ndim), _length(x, dim)
    require(0 <= start <= start + count <= length, "it asks for more than there is")
    shape = replaced(x.shape, dim, count)
    if 0 in shape:
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    if length <= SHORT_ROW:
        values, order = _counted(x, dim, start, count, descending)
        return values, order
    keys = x.detach().view(torch.uint8) if x.dtype == torch.bool else x.detach()
    is_plain = x.is_contiguous() and dim == x.ndim - 1 and not x.is_neg()
    rows = keys.view(-1, length) if is_plain else as_rows(keys, dim)
    found = [each[:, start : start + count] for each in merge_sort(rows, start + count, descending)]
    if is_plain and count == length:
        values, order = (each.view(shape) for each in found)
    else:
        values, order = _from_rows(dim, shape, *found)
    return values.view(x.dtype), order


@performs("sort", "sort.stable")
def sort(
    x: torch.Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Pair:
    return ranked(x, dim, 0, _length(x, dim), descending)


@performs("topk")
def topk(x: torch.Tensor, k: int, dim: int, largest: bool, ordered: bool) -> Pair:
    require(x.dtype != torch.bool and (x.ndim or k), "top-k takes numbers")
    return ranked(x, dim, 0, k, largest)


@performs("kthvalue")
def kthvalue(x: torch.Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    require(x.dtype != torch.bool, "an order statistic takes numbers")
    values, indices = ranked(x, dim, k - 1, 1)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _middle(
    b: Builder, values: Array, order: Array, dim: int, keepdim: bool, skips_nan: bool
) -> tuple[Array, Array]:
    """The lower median of sorted rows; or their first NaN, unless it `skips_nan`."""
    values, order = at_least_1d(values), at_least_1d(order)
    length = values.shape[dim]
    count = b.sum(~call("isnan", values), dim, keepdim=True)
    place = call("max", count - 1, 0) // 2
    place = place if skips_nan else where(count < length, count, place)
    at = replaced(coordinates(place.shape), dim, place)
    found = values[at], order[at]
    return found if keepdim else (select(found[0], dim, 0), select(found[1], dim, 0))


_median = EagerOp(_middle)


@performs("median.dim")
def median(x: torch.Tensor, dim: int, keepdim: bool, skips_nan: bool = False) -> Pair:
    require(x.dtype != torch.bool and _length(x, dim), "a median takes some numbers")
    along = dimension(dim, x.ndim)
    values, indices = _median(*sort(x, dim), along, keepdim and x.ndim > 0, skips_nan)
    return values, indices


@performs("nanmedian.dim")
def nanmedian(x: torch.Tensor, dim: int, keepdim: bool) -> Pair:
    return median(x, dim, keepdim, skips_nan=True)


@performs("median")
def median_of_all(x: torch.Tensor) -> torch.Tensor:
    return median(flattened(x), 0, False)[0]


@performs("nanmedian")
def nanmedian_of_all(x: torch.Tensor) -> torch.Tensor:
    return nanmedian(flattened(x), 0, False)[0]


_flat = EagerOp(lambda b, x: reshape(x, [x.numel]))


def flattened(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1) if x.is_contiguous() else _flat(x)


def _among(b: Builder, x: Operand, tests: Operand, invert: bool, is_sorted: bool) -> Array:
    require(BOOL not in (as_array(x).dtype, as_array(tests).dtype), "isin takes numbers")
    x, tests = rounded_to_common(b, x, tests)
    tests = reshape(tests, [tests.numel])
    if tests.numel == 0:
        return full(x.shape, invert, BOOL)
    if is_sorted:
        place = count_before(b, x, tests.numel, tests.__getitem__, ties=False)
        found = where(place < tests.numel, tests[place] == x, False)
    else:
        found = b.reduce(Combine.MAX, reshape(x, (*x.shape, 1)) == tests, -1)
    return ~found if invert else found


_isin = EagerOp(_among, symbolic=(0, 1))


@performs("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(
    x: torch.Tensor | float, tests: torch.Tensor | float, *, assume_unique: bool, invert: bool
) -> torch.Tensor:
    is_large = all(isinstance(t, torch.Tensor) and t.numel() > _FEW_TESTS for t in (x, tests))
    if is_large and isinstance(tests, torch.Tensor):
        tests = sort(flattened(tests))[0]
    found: torch.Tensor = _isin(x, tests, invert, is_large)
    return found
