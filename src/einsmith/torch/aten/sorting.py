"""Sorting where it is as fast as ATen's, and the order statistics and set tests that use it."""

from __future__ import annotations

import torch

from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Combine, Size, product
from einsmith.ops.array import Array, Operand, as_array, call, coordinates, full, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings import sorting as lowerings
from einsmith.ops.lowerings.gathers import at_least_1d
from einsmith.ops.ordering import count_before
from einsmith.ops.types import rounded_to_common
from einsmith.ops.views import dimension, permute, replaced, reshape, select
from einsmith.torch.aten.sort_costs import require_no_slower
from einsmith.torch.aten.table import decomposes, performs
from einsmith.torch.eager_ops.eager_op import EagerOp

Pair = tuple[torch.Tensor, torch.Tensor]


_FEW_TESTS = 64
"""Up to here `isin` compares with each, and past it sorts them."""


@decomposes("sort", "sort.stable")
def _sort(
    b: Builder, x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    require_no_slower(b, x, dim)
    return lowerings.sort(b, x, dim, descending)


@decomposes("topk")
def _topk(
    b: Builder, x: Array, k: Size, dim: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Array, Array]:
    require_no_slower(b, x, dim, k)
    return lowerings.topk(b, x, k, dim, largest)


sort = EagerOp(_sort)


@EagerOp
def _kth(b: Builder, x: Array, dim: int, k: int) -> tuple[Array, Array]:
    require_no_slower(b, x, dim, k)
    return lowerings.ranked(b, x, dim, k - 1, 1, descending=False)


@EagerOp
def as_rows(b: Builder, x: Array, dim: int) -> Array:
    moved = permute(x, [*range(dim), *range(dim + 1, x.ndim), dim])
    return reshape(moved, [product(moved.shape[:-1]), x.shape[dim]])


def _length(x: torch.Tensor, dim: int) -> int:
    return x.shape[dimension(dim, x.ndim)] if x.ndim else 1


@performs("kthvalue")
def kthvalue(x: torch.Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    require(x.dtype != torch.bool, "an order statistic takes numbers")
    values, indices = _kth(x, dim, k)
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
