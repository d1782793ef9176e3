"""Reading at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import (
    Array,
    Operand,
    broadcast_shape,
    coordinates,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.views import dimension, replaced, reshape, unsqueeze

Selection = Sequence[Array | None]


def as_index(index: Array) -> Array:
    require(index.dtype in (INT32, INT64), "an index is not of int32 or int64")
    return index.to(INT64)


def wrapped(index: Array, size: Size) -> Array:
    """A negative index counts from the end."""
    index = as_index(index)
    return where(index < 0, index + size, index)


def _require_visits(shape: Sequence[Size], *indices: Array) -> None:
    """Indices are checked where they are used. Some of ATen's kernels check them beforehand."""
    is_unused = 0 in shape and any(each.numel != 0 for each in indices)
    require(not is_unused, "it has indices, and no elements to check them on")


def at_least_1d(x: Array) -> Array:
    return x if x.ndim else unsqueeze(x, 0)


def selected(shape: Sequence[Size], selection: Selection) -> list[Array]:
    """For each element of `x[selection]`, its index in each dimension of `x`."""
    given = {dim: index for dim, index in enumerate(selection) if index is not None}
    require(given and len(selection) <= len(shape), "it has no index, or too many")
    block = broadcast_shape(*(index.shape for index in given.values()))
    others = [dim for dim in range(len(shape)) if dim not in given]
    # The indices' own dimensions take their place if they are adjacent, and else go first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [shape[dim] for dim in others]
    result = (*sizes[:start], *block, *sizes[start:])
    _require_visits(result, *given.values())
    at, stop = coordinates(result), start + len(block)
    indices = dict(zip(others, (*at[:start], *at[stop:]), strict=True))
    for dim, index in given.items():
        indices[dim] = wrapped(index, shape[dim]).expand(block)[at[start:stop]].expand(result)
    return [indices[dim] for dim in range(len(shape))]


def along_vector(shape: Sequence[Size], dim: int, index: Array) -> Sequence[Array]:
    """The indices of the slices that a vector chooses along one dimension."""
    require(index.ndim <= 1, "its index is not a vector")
    index = as_index(at_least_1d(index))
    at = coordinates(replaced(shape, dim, index.shape[0]))
    _require_visits(at[0].shape, index)
    return replaced(at, dim, index[at[dim]])


def along_array(x: Array, dim: int, index: Array) -> Sequence[Array]:
    """The indices of `gather` and `scatter`."""
    require(index.ndim == x.ndim, "its index has another rank")
    for other, (size, limit) in enumerate(zip(index.shape, x.shape, strict=True)):
        require(other == dim or hint(size) <= hint(limit), "its index is too large")
    return replaced(coordinates(index.shape), dim, as_index(index))


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(b: Builder, x: Array, selection: Selection) -> Array:
    return b.gather(x, selected(x.shape, selection))


@lowers("_unsafe_masked_index")
def masked_index(b: Builder, x: Array, mask: Array, selection: Selection, fill: Operand) -> Array:
    return where(mask, x[selected(x.shape, selection)], fill).cast(x.dtype)


@lowers("embedding")
def embedding(b: Builder, table: Array, ids: Array, *training_options: object) -> Array:
    require(table.ndim == 2, "the table is not a matrix")
    _require_visits(table.shape[1:], ids)
    *at, feature = coordinates((*ids.shape, table.shape[1]))
    return b.gather(table, (as_index(ids)[at], feature))


@lowers("index_select")
def index_select(b: Builder, x: Array, dim: int, index: Array) -> Array:
    whole = at_least_1d(x)
    result = b.gather(whole, along_vector(whole.shape, dimension(dim, x.ndim), index))
    return result if x.ndim else reshape(result, ())


@lowers("gather")
def gather(b: Builder, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    whole = at_least_1d(x)
    if index.numel == 0:
        return whole.view(index.shape, lambda *_: [0] * whole.ndim)
    at = along_array(whole, dimension(dim, x.ndim), at_least_1d(index))
    return reshape(b.gather(whole, at), index.shape)


@lowers("take")
def take(b: Builder, x: Array, index: Array) -> Array:
    return b.gather(reshape(x, [x.numel]), [wrapped(index, x.numel)])
