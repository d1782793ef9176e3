"""Reductions and scans."""

from __future__ import annotations

import math
from functools import partial

from einsmith.ir.build import minimum
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Combine, Size, ceil_div
from einsmith.ops import views
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    call,
    coordinates,
    define,
    known,
    require,
    where,
)
from einsmith.ops.builder import Builder, Dims
from einsmith.ops.registry import lowers
from einsmith.ops.types import floating, widened

_BLOCK = 8
"""How many elements `logcumsumexp` folds directly."""


def _accumulated(x: Array, dtype: DType | None) -> Array:
    return x.cast(dtype or (x.dtype if x.dtype.is_float else INT64))


def _fold(
    combine: Combine,
    b: Builder,
    x: Array,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Array:
    x = _accumulated(x, dtype)
    return b.reduce(combine, widened(x), dims, keepdim).cast(x.dtype)


lowers("sum", "sum.dim_IntList")(partial(_fold, Combine.SUM))
lowers("prod", "prod.dim_int")(partial(_fold, Combine.PRODUCT))


@lowers("mean", "mean.dim")
def mean(
    b: Builder, x: Array, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Array:
    kind = dtype or x.dtype
    require(kind.is_float, "it takes floats")
    terms = x.cast(kind.computed if b.device == "cpu" else kind)
    return b.mean(widened(terms), dims, keepdim).to(kind)


def _extreme(
    combine: Combine, b: Builder, x: Array, dims: Dims = None, keepdim: bool = False
) -> Array:
    require(all(x.shape[dim] != 0 for dim in views.dimensions(dims, x.ndim)), "it has no elements")
    return b.reduce(combine, x, dims, keepdim)


def _place(
    combine: Combine, b: Builder, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array:
    require(x.dtype is not BOOL, "it takes no bool")
    if dim is not None:
        return _extreme(combine, b, x, dim, keepdim)
    place = _extreme(combine, b, views.reshape(x, [x.numel]))
    return views.reshape(place, [1] * x.ndim) if keepdim else place


def _with_place(
    name: str, b: Builder, x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, ...]:
    return tuple(_extreme(Combine(each), b, x, dim, keepdim) for each in (name, f"arg{name}"))


for _name in ("max", "min"):
    lowers(_name, f"a{_name}")(partial(_extreme, Combine(_name)))
    lowers(f"arg{_name}")(partial(_place, Combine(f"arg{_name}")))
    lowers(f"{_name}.dim")(partial(_with_place, _name))


@lowers("aminmax")
def aminmax(
    b: Builder, x: Array, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Array, ...]:
    return tuple(_extreme(each, b, x, dim, keepdim) for each in (Combine.MIN, Combine.MAX))


@lowers("trace")
def trace(b: Builder, x: Array) -> Array:
    require(x.ndim == 2, "it takes a matrix")
    require(b.device != "cpu" or x.dtype is not BOOL, "it takes no bool")
    return _fold(Combine.SUM, b, x.view([minimum(*x.shape)], lambda i: (i, i)))


def _truth(
    combine: Combine, b: Builder, x: Array, dims: Dims = None, keepdim: bool = False
) -> Array:
    truths = x.cast(BOOL)
    if dims != []:  # unlike the other reductions, these take an empty list to mean no dimension
        truths = b.reduce(combine, truths, dims, keepdim)
    return truths.cast(DType.UINT8) if x.dtype is DType.UINT8 else truths


lowers("any", "any.dim", "any.dims")(partial(_truth, Combine.MAX))
lowers("all", "all.dim", "all.dims")(partial(_truth, Combine.MIN))


@lowers("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(b: Builder, x: Array, dims: Dims = None) -> Array:
    return b.sum(x.cast(BOOL), dims)


def moments(b: Builder, x: Array, dims: Dims) -> tuple[Array, Array]:
    """The mean, and the sum of the squares about it. Both keep their dimensions."""
    centre = b.mean(widened(x), dims, keepdim=True)
    gaps = widened(x) - centre
    return centre, b.sum(gaps * gaps, dims, keepdim=True)


def _spread(
    takes_root: bool,
    with_mean: bool,
    b: Builder,
    x: Array,
    dims: Dims = None,
    correction: Operand | None = None,
    keepdim: bool = False,
) -> Array | tuple[Array, Array]:
    require(x.dtype.is_float, "it takes floats")
    # Like ATen's on the CPU, these squares are doubles, and neither overflow nor vanish.
    is_doubled = b.device == "cpu" and x.dtype is not DType.FLOAT16
    centre, squares = moments(b, x.to(FLOAT64) if is_doubled else x, dims)
    lost = b.number(1) if correction is None else correction
    spread = squares / call("max", b.count(x, dims) - lost, 0)
    results = [call("sqrt", spread) if takes_root else spread, centre]
    folded = () if keepdim else views.dimensions(dims, x.ndim)
    shape = [size for dim, size in enumerate(centre.shape) if dim not in folded]
    spread, centre = (views.reshape(each, shape).to(x.dtype) for each in results)
    return (spread, centre) if with_mean else spread


for _name, _takes_root in {"var": False, "std": True}.items():
    lowers(f"{_name}.correction")(partial(_spread, _takes_root, False))
    lowers(f"{_name}_mean.correction")(partial(_spread, _takes_root, True))


@lowers("linalg_vector_norm")
def vector_norm(
    b: Builder,
    x: Array,
    order: Operand = 2,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Array:
    require(x.dtype.is_float, "it takes floats")
    kind, power = dtype or x.dtype, known(order)
    sizes = abs(x.to(kind.computed))
    if math.isinf(power):
        norm = _extreme(Combine.MAX if power > 0 else Combine.MIN, b, sizes, dims, keepdim)
    elif power == 0:
        norm = b.sum((sizes != 0).cast(sizes.dtype), dims, keepdim)
    else:
        exponent = power if power in (1, 2) else as_array(order).to(sizes.dtype)
        norm = b.sum(sizes**exponent, dims, keepdim) ** (1 / exponent)
    return norm.to(kind)


@lowers("logsumexp")
def logsumexp(b: Builder, x: Array, dims: Dims, keepdim: bool = False) -> Array:
    kind = floating(b, x.dtype)
    terms = x.to(kind.computed)
    top = b.max(terms, dims, keepdim=True)
    shift = where(call("isinf", top), 0, top)
    total = b.sum(call("exp", terms - shift), dims, keepdim)
    return (call("log", total) + views.reshape(shift, total.shape)).to(kind)


def _scanned(combine: Combine, b: Builder, x: Array, dim: int) -> Array:
    dim = views.dimension(dim, x.ndim)
    return b.scan(combine, x, dim) if x.ndim else x


def _running(combine: Combine, b: Builder, x: Array, dim: int, dtype: DType | None = None) -> Array:
    x = _accumulated(x, dtype)
    require(x.dtype is not BOOL, "it makes no bool")
    is_doubled = b.device == "cpu" and x.dtype is FLOAT32  # as ATen's running totals are
    return _scanned(combine, b, x.to(FLOAT64) if is_doubled else widened(x), dim).cast(x.dtype)


lowers("cumsum")(partial(_running, Combine.SUM))
lowers("cumprod")(partial(_running, Combine.PRODUCT))


def _running_logsumexp(b: Builder, x: Array) -> Array:
    """Along the last dimension, by blocks: each result folds its block with all those before.

    One shift for a whole row, and a plain scan, would lose the results far below its maximum.
    """
    *outer, length = x.shape

    def terms(count: Size, width: int) -> list[Array]:
        return coordinates((*outer, count, width))

    carried = None
    if not b.holds("le", length, _BLOCK):
        *at, block, k = terms(ceil_div(length, _BLOCK) - 1, _BLOCK)
        totals = b.stored(logsumexp(b, x[*at, block * _BLOCK + k], -1))
        carried = b.stored(_running_logsumexp(b, totals))
    *at, i, k = terms(length, _BLOCK + 1)
    block = i // _BLOCK
    before = -math.inf if carried is None else where(block > 0, carried[*at, block - 1], -math.inf)
    place = block * _BLOCK + k
    return logsumexp(b, where(k == _BLOCK, before, where(place <= i, x[*at, place], -math.inf)), -1)


@lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(b: Builder, x: Array, dim: int) -> Array:
    require(x.dtype.is_float, "it takes floats")
    dim = views.dimension(dim, x.ndim)
    if not x.ndim or x.numel == 0:
        return x
    rows = _running_logsumexp(b, views.transpose(widened(x), dim, -1))
    return views.transpose(rows, dim, -1).to(x.dtype)


def _running_extreme(combine: Combine, b: Builder, x: Array, dim: int) -> tuple[Array, Array]:
    """The place is that of the last element that was the extreme so far, or NaN."""
    values = _scanned(combine, b, x, dim)
    places = define(x.shape, lambda *at: at[dim] if at else 0).to(INT64)
    return values, _scanned(Combine.MAX, b, where((x == values) | (x != x), places, 0), dim)


lowers("cummax")(partial(_running_extreme, Combine.MAX))
lowers("cummin")(partial(_running_extreme, Combine.MIN))
