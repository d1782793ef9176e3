"""Writing at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.ir.build import identity
from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Combine, Size, product
from einsmith.ir.walk import hint
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    broadcast_shape,
    call,
    coordinates,
    full,
    is_tensor,
    require,
    same,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import (
    Selection,
    along_array,
    along_vector,
    as_index,
    at_least_1d,
    selected,
    wrapped,
)
from einsmith.ops.registry import lowers
from einsmith.ops.types import fitted, widened
from einsmith.ops.views import dimension, reshape, select, unsqueeze

_COMBINES = {
    **dict.fromkeys(("add", "sum", "mean"), Combine.SUM),
    **dict.fromkeys(("multiply", "prod"), Combine.PRODUCT),
    "amax": Combine.MAX,
    "amin": Combine.MIN,
}


def _assigned(values: Array, shape: Sequence[Size]) -> Array:
    """Broadcast as an assignment does, which drops leading dimensions of size 1."""
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = select(values, 0, 0)
    return values.expand(shape)


def _merged(
    b: Builder,
    x: Array,
    at: Sequence[Array],
    values: Operand,
    how: str | None = None,
    include_self: bool = True,
) -> Array:
    require(how is None or how in _COMBINES, "its reduction is unknown")
    require(not is_tensor(values) or as_array(values).dtype is x.dtype, "the types differ")
    combine, whole = _COMBINES[how] if how else None, at_least_1d(x)
    if combine and not include_self:
        whole = b.scatter(whole, at, identity(combine, x.dtype).value)
    result = b.scatter(whole, at, values, combine)
    if how == "mean":
        require(x.dtype is not BOOL, "a mean takes numbers")
        counts = b.scatter(full(whole.shape, int(include_self), INT64), at, 1, Combine.SUM)
        result = call("/" if x.dtype.is_float else "//", result, call("max", counts, 1))
    return reshape(result, x.shape).cast(x.dtype)


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    b: Builder,
    x: Array,
    selection: Selection,
    values: Array,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Array:
    masks = [(dim, mask) for dim, mask in enumerate(selection) if mask is not None]
    if len(masks) == 1 and masks[0][1].dtype is BOOL and values.numel == 1:
        return _masked_put(x, *masks[0], reshape(values, ()), accumulate)
    at = selected(x.shape, selection)
    return _merged(b, x, at, _assigned(values, at[0].shape), "add" if accumulate else None)


def _masked_put(x: Array, dim: int, mask: Array, value: Array, accumulate: bool) -> Array:
    covered = x.shape[dim : dim + mask.ndim]
    fits = len(covered) == mask.ndim and all(map(same, covered, mask.shape))
    require(fits and value.dtype is x.dtype, "the mask or the value does not fit")
    chosen = mask[coordinates(x.shape)[dim : dim + mask.ndim]]
    return where(chosen, x + value if accumulate else value, x)


def _slices(x: Array, dim: int, index: Array, source: Array) -> tuple[Sequence[Array], Array]:
    at = along_vector(at_least_1d(x).shape, dimension(dim, x.ndim), index)
    source = at_least_1d(source)
    fits = source.ndim == len(at) and all(map(same, source.shape, at[0].shape))
    require(fits, "the source does not fit the slices")
    return at, source


@lowers("index_add")
def index_add(
    b: Builder, x: Array, dim: int, index: Array, source: Array, *, alpha: Operand = 1
) -> Array:
    require(source.dtype is x.dtype, "the types differ")
    at, source = _slices(x, dim, index, source)
    return _merged(b, x, at, source * as_array(alpha).to(x.dtype), "add")


@lowers("index_copy")
def index_copy(b: Builder, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _merged(b, x, *_slices(x, dim, index, source))


@lowers("index_reduce")
def index_reduce(
    b: Builder,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    how: str,
    *,
    include_self: bool = True,
) -> Array:
    return _merged(b, x, *_slices(x, dim, index, source), how, include_self)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(b: Builder, x: Array, dim: int, index: Array, value: Operand) -> Array:
    shape, dim = at_least_1d(x).shape, dimension(dim, x.ndim)
    at = along_vector(shape, dim, wrapped(index, shape[dim]))
    return _merged(b, x, at, fitted(value, x.dtype))


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    b: Builder, x: Array, dim: int, index: Array, source: Operand, *, reduce: str | None = None
) -> Array:
    return scatter_reduce(b, x, dim, index, source, reduce)


@lowers("scatter_add")
def scatter_add(b: Builder, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter_reduce(b, x, dim, index, source, "add")


@lowers("scatter_reduce.two")
def scatter_reduce(
    b: Builder,
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    how: str | None,
    *,
    include_self: bool = True,
) -> Array:
    if index.numel == 0:
        return x
    index = at_least_1d(index)
    at = along_array(at_least_1d(x), dimension(dim, x.ndim), index)
    if is_tensor(source):
        source = at_least_1d(as_array(source))
        sizes = zip(index.shape, source.shape, strict=False)
        fits = source.ndim == index.ndim and all(hint(own) <= hint(most) for own, most in sizes)
        require(fits, "the source is smaller than the index")
        source = source[coordinates(index.shape)]
    else:
        source = fitted(source, x.dtype)
    return _merged(b, x, at, source, how, include_self)


@lowers("put")
def put(b: Builder, x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    at, values = [wrapped(index, x.numel)], reshape(source, index.shape)
    flat = _merged(b, reshape(x, [x.numel]), at, values, "add" if accumulate else None)
    return reshape(flat, x.shape)


@lowers("masked_scatter")
def masked_scatter(b: Builder, x: Array, mask: Array, source: Array) -> Array:
    require(mask.dtype is BOOL and source.dtype is x.dtype, "the types do not fit")
    shape = broadcast_shape(x.shape, mask.shape)
    flags = reshape(mask.expand(shape), [product(shape)])
    ranks = reshape(b.scan(Combine.SUM, flags.to(INT64), 0) - 1, shape)
    is_supplied = ranks < b.number(source.numel)
    b.check(is_supplied, "the source has fewer elements than the mask has ones")
    return where(mask & is_supplied, reshape(source, [source.numel])[[ranks]], x)


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Builder, grad: Array, ids: Array, rows: Size, padding: Size, by_frequency: bool
) -> Array:
    ids, terms = as_index(ids), widened(grad)
    if by_frequency:
        counts = b.scatter(full([rows], 0, INT64), [ids], 1, Combine.SUM)
        terms = terms / unsqueeze(counts[[ids]], -1)
    row, feature = unsqueeze(ids, -1), coordinates(grad.shape)[-1]
    # A narrow sum is widened only in the rows that are named, which pays if most are not.
    is_sparse = not by_frequency and 2 * hint(ids.numel) <= hint(rows)
    zeros = full((rows, grad.shape[-1]), 0, grad.dtype if is_sparse else terms.dtype)
    return b.scatter(zeros, (row, feature), terms, Combine.SUM, only=row != padding).to(grad.dtype)
