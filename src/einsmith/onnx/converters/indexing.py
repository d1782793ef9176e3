"""Gathers and scatters. An index out of range raises `IndexError` at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Combine
from einsmith.onnx.context import NodeContext, axis_of, is_foldable
from einsmith.onnx.registry import converts, implements, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, coordinates, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import wrapped
from einsmith.ops.views import replaced

_COMBINES = {
    "none": None,
    "add": Combine.SUM,
    "mean": Combine.SUM,
    "mul": Combine.PRODUCT,
    "max": Combine.MAX,
    "min": Combine.MIN,
}


@operator
def gather(b: Builder, x: Array, indices: Array, dim: int) -> Array:
    at = coordinates(replaced(x.shape, dim, *indices.shape))
    index = wrapped(indices[at[dim : dim + indices.ndim]], x.shape[dim])
    return b.gather(x, [*at[:dim], index, *at[dim + indices.ndim :]])


@converts("Gather")
def take(c: NodeContext, x: OnnxTensor, indices: OnnxTensor, *, axis: int) -> Any:
    dim, known = axis_of(axis, x.ndim), indices.small
    size, shape = x.shape[dim], replaced(x.shape, dim, *indices.shape)
    if 0 in shape:
        return c.full(shape, 0, x)
    if known is not None and not indices.has_sizes:
        low, high = int(known.min()), int(known.max())
        is_inside = c.holds("le", -size, low) and c.holds("lt", high, size)
        require(is_inside, f"an index from {low} to {high} is out of range for the size {size}")
        if x.small is not None and is_foldable(shape):
            return x.holding(x.small.take(known, dim))
        if (low >= 0 or high < 0) and np.all(np.diff(known.ravel()) == 1):
            return c.reshape(c.narrow(x, dim, low + size if low < 0 else low, known.size), shape)
    elif known is not None and known.size == 1 and x.small is None:
        index = c.size(indices)
        index = index + size if c.holds("lt", index, 0) else index
        require(c.holds("le", 0, index) and c.holds("lt", index, size), "its index is out of range")
        return c.reshape(c.narrow(x, dim, index, 1), shape)
    return c.call(gather, x, indices, dim)


def _along(b: Builder, x: Array, indices: Array, axis: int) -> Sequence[Array]:
    dim = axis_of(axis, x.ndim)
    require(indices.ndim == x.ndim, "its indices have another rank than its data")
    pairs = zip(replaced(indices.shape, dim), replaced(x.shape, dim), strict=True)
    require(all(b.holds("le", *pair) for pair in pairs), "its indices are larger than its data")
    return replaced(coordinates(indices.shape), dim, wrapped(indices, x.shape[dim]))


@implements("GatherElements")
@operator
def gather_elements(b: Builder, x: Array, indices: Array, *, axis: int) -> Array:
    return b.gather(x, _along(b, x, indices, axis))


def _tuples(x: Array, indices: Array, batch: int) -> tuple[Sequence[Any], list[Array]]:
    """The shape of the slices that tuples of indices name, and each element's place in `x`."""
    require(indices.ndim > batch >= 0, "its indices have too few dimensions")
    *outer, depth = indices.shape
    require(isinstance(depth, int) and batch + depth <= x.ndim, "its tuples are too long")
    assert isinstance(depth, int)
    require(all(map(same, outer[:batch], x.shape[:batch])), "the batches differ")
    shape = (*outer, *x.shape[batch + depth :])
    at = coordinates(shape)
    given = [wrapped(indices[*at[: len(outer)], k], x.shape[batch + k]) for k in range(depth)]
    return shape, [*at[:batch], *given, *at[len(outer) :]]


@implements("GatherND")
@operator
def gather_nd(b: Builder, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shape, at = _tuples(x, indices, batch_dims)
    return b.gather(x, at).expand(shape)


def _scattered(b: Builder, x: Array, at: Sequence[Array], updates: Array, reduction: str) -> Array:
    if reduction != "mean":
        return b.scatter(x, at, updates, _COMBINES[reduction])
    require(x.dtype is not BOOL, "a mean takes numbers")
    wide = x.dtype.computed if x.dtype.is_float or x.dtype.bits == 64 else INT64
    ones = full(updates.shape, 1, INT64)
    counts = b.scatter(full(x.shape, 1, INT64), at, ones, Combine.SUM).cast(wide)
    total = b.scatter(x.to(wide), at, updates, Combine.SUM)
    return call("/" if wide.is_float else "//", total, counts).cast(x.dtype)


def _require_shape(x: Array, shape: Sequence[Any]) -> None:
    require(x.ndim == len(shape) and all(map(same, x.shape, shape)), "its updates do not fit")


@implements("Scatter")
@implements("ScatterElements", reduction=_COMBINES)
@operator
def scatter_elements(
    b: Builder, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> Array:
    _require_shape(updates, indices.shape)
    return _scattered(b, x, _along(b, x, indices, axis), updates, reduction)


@implements("ScatterND", reduction=_COMBINES)
@operator
def scatter_nd(
    b: Builder, x: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    shape, at = _tuples(x, indices, 0)
    _require_shape(updates, shape)
    return _scattered(b, x, at, updates, reduction)


@implements("TensorScatter", mode=("linear", "circular"))
@operator
def write_cache(
    b: Builder, cache: Array, update: Array, starts: Array | None = None, *, axis: int, mode: str
) -> Array:
    dim = axis_of(axis, cache.ndim)
    require(dim > 0 and update.ndim == cache.ndim, "its axis is the batch, or its ranks differ")
    _require_shape(update, replaced(cache.shape, dim, update.shape[dim]))
    require(b.holds("le", update.shape[dim], cache.shape[dim]), "its update is too long")
    at = coordinates(update.shape)
    place = at[dim]
    if starts is not None:
        _require_shape(starts, cache.shape[:1])
        place = place + starts[at[0]]
    place = place % cache.shape[dim] if mode == "circular" else place
    return b.scatter(cache, replaced(at, dim, place), update, unique=True)


@implements("ReverseSequence", batch_axis=(0, 1), time_axis=(0, 1))
@operator
def reverse_sequence(
    b: Builder, x: Array, lengths: Array, *, batch_axis: int, time_axis: int
) -> Array:
    require(batch_axis != time_axis and x.ndim > 1, "it needs a batch axis and a time axis")
    require(
        lengths.ndim == 1 and same(lengths.shape[0], x.shape[batch_axis]), "its lengths do not fit"
    )
    at = coordinates(x.shape)
    step, length = at[time_axis], lengths[at[batch_axis]].to(INT64)
    return b.gather(x, replaced(at, time_axis, where(step < length, length - 1 - step, step)))


@converts("Compress")
def compress(
    c: NodeContext, x: OnnxTensor, condition: OnnxTensor, *, axis: int | None = None
) -> Any:
    """The condition decides a shape, so it must be known when the graph is built."""
    require(condition.ndim == 1, "its condition is not a vector")
    whole = c.reshape(x, [volume(x.shape)]) if axis is None else x
    return take(c, whole, OnnxTensor.of(np.flatnonzero(c.array(condition))), axis=axis or 0)


@converts("NonZero")
def nonzero(c: NodeContext, x: OnnxTensor) -> OnnxTensor:
    """As for `compress`. Older exporters spell a range as the places of a vector of ones."""
    return OnnxTensor.of(np.ascontiguousarray(np.argwhere(c.array(x) != 0).T, np.int64))
