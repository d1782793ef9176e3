"""Operators whose result's size depends on data: a scan, one count read back, and a scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from einsmith.ir.expr import Combine
from einsmith.ops.array import (
    Array,
    broadcast_shape,
    coordinates,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings import gathers, scatters
from einsmith.ops.lowerings.compaction import places, running_count, unravelled
from einsmith.ops.ordering import count_before
from einsmith.ops.views import reshape
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp

Tensor = torch.Tensor
Selection = Sequence[Tensor | None]


def last(running: Tensor) -> int:
    """The total of a running count. On a GPU, this waits for it."""
    return int(running[-1]) if running.numel() else 0


_count = EagerOp(running_count)
_nonzero = EagerOp(lambda b, running, count, x: unravelled(places(b, running, count), x.shape))


@performs("nonzero")
def nonzero(x: Tensor) -> Tensor:
    running = _count(x)
    rows: Tensor = _nonzero(running, last(running), x)
    return rows.t()


_count_broadcast = EagerOp(
    lambda b, x, mask: running_count(b, mask.expand(broadcast_shape(x.shape, mask.shape)))
)


@EagerOp
def _select(b: Builder, x: Array, mask: Array, running: Array, count: int) -> Array:
    flat = reshape(x.expand(broadcast_shape(x.shape, mask.shape)), running.shape)
    return flat[[places(b, running, count)]]


@performs("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == torch.bool, "the mask is not of bool")
    running = _count_broadcast(x, mask)
    chosen: Tensor = _select(x, mask, running, last(running))
    return chosen


def _without_masks(x: Tensor, selection: Selection) -> list[Tensor | None]:
    """Each mask becomes the indices of its true elements, one tensor for each dimension."""
    indices: list[Tensor | None] = []
    for each in selection:
        if each is None or each.dtype != torch.bool:
            indices.append(each if each is None or not each.is_cpu else each.to(x.device))
        else:
            covered = x.shape[len(indices) :][: each.ndim]
            require(each.ndim and each.shape == covered, "a mask does not fit the tensor")
            indices += nonzero(each.to(x.device)).unbind(1)
    return indices


_index = EagerOp(gathers.index)
_put, _put_in_place = EagerOp(scatters.index_put), EagerOp(scatters.index_put, written=[0])


@performs("index.Tensor")
def index(x: Tensor, selection: Selection) -> Any:
    return _index(x, _without_masks(x, selection))


def _put_arguments(x: Tensor, selection: Selection, values: Tensor, accumulate: bool) -> list[Any]:
    """One value under one mask is a choice, which needs no count of the mask."""
    given = [each for each in selection if each is not None]
    is_fill = len(given) == values.numel() == 1 and given[0].device == x.device
    return [x, selection if is_fill else _without_masks(x, selection), values, accumulate]


@performs("index_put")
def index_put(*arguments: Any) -> Any:
    return _put(*_put_arguments(*arguments))


@performs("index_put_", "_index_put_impl_")
def index_put_in_place(*arguments: Any) -> Any:
    return _put_in_place(*_put_arguments(*arguments[:4]))


@EagerOp
def _ends(b: Builder, repeats: Array) -> Array:
    """The running total; or -1 throughout, if a count is negative."""
    ends = b.scan(Combine.SUM, gathers.as_index(repeats), 0)
    return where(b.reduce(Combine.MAX, repeats < 0), -1, ends)


@EagerOp
def _repeated(b: Builder, repeats: Array, ends: Array, count: int) -> Array:
    (place,) = coordinates([count])
    return count_before(b, place.to(INT64), ends.numel, ends.__getitem__, True).cast(repeats.dtype)


@performs("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Any:
    require(repeats.ndim == 1, "the counts are not a vector")
    ends = _ends(repeats)
    count = last(ends)
    require(count >= 0 and output_size in (None, count), "the counts are negative or do not add up")
    return _repeated(repeats, ends, count)


@EagerOp
def _bin_count(b: Builder, x: Array) -> Array:
    """-1 if an element is negative."""
    return where(b.reduce(Combine.MAX, x < 0), -1, b.max(x.to(INT64)) + 1)


@EagerOp
def _binned(b: Builder, x: Array, weights: Array | None, bins: int) -> Array:
    if weights is None:
        return b.scatter(full([bins], 0, INT64), [x], 1, Combine.SUM, checked=False)
    require(weights.shape == x.shape and weights.dtype is not BOOL, "the weights do not fit")
    zeros = full([bins], 0, FLOAT32 if weights.dtype is FLOAT32 else FLOAT64)
    return b.scatter(zeros, [x], weights, Combine.SUM, checked=False)


@performs("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Any:
    is_integer = not x.is_floating_point() and x.dtype != torch.bool
    require(x.ndim == 1 and is_integer and least >= 0, "it takes a vector of integers")
    bins = int(_bin_count(x)) if x.numel() else 0
    require(bins >= 0, "an element is negative")
    return _binned(x, weights if x.numel() else None, max(bins, least))
