"""Distinct elements or slices: sort them, and keep each that differs from the one before."""

from __future__ import annotations

from torch import Tensor

from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Combine, ceil_div, product
from einsmith.ops.array import Array, coordinates, define, full, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.compaction import places, running_count
from einsmith.ops.views import dimension, replaced
from einsmith.torch.aten.compaction import last
from einsmith.torch.aten.sorting import as_rows, flattened, sort
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.eager_ops.operators import copy

Groups = tuple[Tensor, Tensor, Tensor]


def _slices(x: Array, index: Array) -> Array:
    first, *rest = coordinates((index.numel, *x.shape[1:]))
    return x[index[first], *rest]


@EagerOp
def _count_groups(b: Builder, x: Array, order: Array | None) -> Array:
    x = x if order is None else _slices(x, order)
    first, *rest = coordinates(x.shape)
    differs = where(first > 0, x != x[first - 1, *rest], True)
    return running_count(b, b.reduce(Combine.MAX, differs, range(1, x.ndim)) if rest else differs)


@EagerOp
def _groups(
    b: Builder, x: Array, order: Array | None, running: Array, count: int, *wanted: bool
) -> tuple[Array, Array, Array]:
    """Each group's first slice and, if `wanted`, each slice's group and each group's size."""
    starts, nothing, inverse = places(b, running, count), full([0], 0, INT64), running - 1
    if wanted[0] and order is not None:
        inverse = _unsorted(b, inverse, order)
    ends = define([count], lambda n: where(n + 1 < count, starts[n + 1], b.number(running.numel)))
    firsts = _slices(x, starts if order is None else order[[starts]])
    return firsts, inverse if wanted[0] else nothing, ends - starts if wanted[1] else nothing


def _unsorted(b: Builder, numbers: Array, order: Array) -> Array:
    """No place is written twice. A maximum spares a GPU the election that overwriting needs."""
    at = [*coordinates(order.shape)[:-1], order]
    return b.scatter(full(order.shape, 0, INT64), at, numbers, Combine.MAX, checked=False)


@EagerOp
def _paired_ranks(b: Builder, keys: Array, order: Array) -> Array:
    """For each two rows of sorted keys, one whose numbers order the columns as both rows did."""
    rows, length = keys.shape
    steps = define(keys.shape, lambda r, n: where(n > 0, keys[r, n] != keys[r, n - 1], False))
    ranks = _unsorted(b, b.scan(Combine.SUM, steps.to(INT64), 1), order)
    pair, n = coordinates((ceil_div(rows, 2), length))
    minor = where(pair * 2 + 1 < rows, ranks[pair * 2 + 1, n], 0)
    return ranks[pair * 2, n] * b.number(length) + minor


def _order_of_slices(x: Tensor) -> Tensor:
    keys, order = sort(as_rows(x, 0))
    while len(keys) > 1:
        keys, order = sort(_paired_ranks(keys, order))
    first: Tensor = order[0]
    return first


def _distinct(x: Tensor, dim: int, is_sorted: bool, inverse: bool, counts: bool) -> Groups:
    dim = dimension(dim, x.ndim)
    require(x.ndim and product(replaced(x.shape, dim)), "it has no slices, or empty ones")
    x = x.movedim(dim, 0)
    order = None if is_sorted or not x.numel() else _order_of_slices(x)
    running = _count_groups(x, order)
    values, groups, sizes = _groups(x, order, running, last(running), inverse, counts)
    values = values.movedim(0, dim)
    if values.is_cuda and not values.is_contiguous():  # only ATen's CPU kernel leaves it moved
        values = copy(values.new_empty(values.shape), values)
    return values, groups, sizes


def _distinct_elements(x: Tensor, is_sorted: bool, inverse: bool, counts: bool) -> Groups:
    values, groups, sizes = _distinct(flattened(x), 0, is_sorted, inverse, counts)
    return values, groups.view(x.shape) if inverse else groups, sizes


@performs("_unique2")
def unique(x: Tensor, ordered: bool, inverse: bool, counts: bool) -> Groups:
    return _distinct_elements(x, False, inverse, counts)


@performs("_unique")
def unique_without_counts(x: Tensor, ordered: bool, inverse: bool) -> tuple[Tensor, Tensor]:
    return unique(x, ordered, inverse, False)[:2]


@performs("unique_dim")
def unique_slices(x: Tensor, dim: int, ordered: bool, inverse: bool, counts: bool) -> Groups:
    return _distinct(x, dim, False, True, True)


@performs("unique_consecutive")
def unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Groups:
    if dim is None:
        return _distinct_elements(x, True, inverse, counts)
    return _distinct(x, dim, True, True, True)
