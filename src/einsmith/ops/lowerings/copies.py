"""Copies: conversions, and tensors made of other tensors' elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from einsmith.ir.build import maximum, minimum
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Combine, Size, ceil_div
from einsmith.language.values import promote_types
from einsmith.ops import views
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    call,
    coordinates,
    define,
    full,
    require,
    same,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers, lowers_elementwise
from einsmith.ops.types import fitted
from einsmith.ops.views import dimension, replaced


@lowers_elementwise("clone")
def clone(b: Builder, x: Array, memory_format: Any = None) -> Array:
    return x


@lowers_elementwise("_to_copy")
def to_copy(b: Builder, x: Operand, dtype: DType | None = None, **options: Any) -> Array:
    device, x = options.get("device"), as_array(x)
    require(device in (None, b.device), "it moves data between devices")
    require(not options.get("pin_memory"), "it asks for pinned memory")
    return x.cast(dtype or x.dtype)


@lowers("copy")
def copy(b: Builder, target: Array, source: Operand, non_blocking: bool = False) -> Array:
    return as_array(source).cast(target.dtype).expand(target.shape)


@lowers("cat")
def cat(b: Builder, tensors: Sequence[Array], dim: int = 0) -> Array:
    require(tensors, "it joins no tensors")
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    # ATen lets an empty vector stand among tensors of any rank.
    shaped = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    dim = dimension(dim, shaped[0].ndim) if shaped[0].shape != (0,) else 0
    filled = [x for x in shaped if x.shape[dim] != 0] or shaped[:1]
    return views.concatenate([x.cast(dtype) for x in filled], dim)


@lowers("stack")
def stack(b: Builder, tensors: Sequence[Array], dim: int = 0) -> Array:
    return cat(b, [views.unsqueeze(x, dim) for x in tensors], dim)


@lowers("flip")
def flip(b: Builder, x: Array, dims: Sequence[int]) -> Array:
    flipped = views.dimensions(dims, x.ndim) if dims else []
    return x.view(
        x.shape, lambda *at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]
    )


@lowers("roll")
def roll(b: Builder, x: Array, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Array:
    if not dims:
        return views.reshape(roll(b, views.reshape(x, [x.numel]), shifts, [0]), x.shape)
    if x.numel == 0:
        return x
    for shift, dim in zip(shifts, dims, strict=True):
        size, dim = x.shape[dim], dimension(dim, x.ndim)
        x = x.view(x.shape, partial(_rolled, dim, -shift % size, size))
    return x


def _rolled(dim: int, start: Size, size: Size, *at: Size) -> tuple[Size, ...]:
    return replaced(at, dim, (at[dim] + start) % size)


@lowers("repeat")
def repeat(b: Builder, x: Array, counts: Sequence[Size]) -> Array:
    x = views.unsqueeze(x, *range(len(counts) - x.ndim))
    shape = [count * size for count, size in zip(counts, x.shape, strict=True)]
    return x.view(shape, lambda *at: [i % size for i, size in zip(at, x.shape, strict=True)])


@lowers("triu")
def triu(b: Builder, x: Array, diagonal: Size = 0) -> Array:
    return define(x.shape, lambda *at: where(at[-1] - at[-2] >= diagonal, x[at], _zero(x)))


@lowers("tril")
def tril(b: Builder, x: Array, diagonal: Size = 0) -> Array:
    return define(x.shape, lambda *at: where(at[-1] - at[-2] <= diagonal, x[at], _zero(x)))


def _zero(x: Array) -> Array:
    return full((), 0, x.dtype)


@lowers("diag_embed")
def diag_embed(b: Builder, x: Array, offset: int = 0, first: int = -2, second: int = -1) -> Array:
    dims = dimension(first, x.ndim + 1), dimension(second, x.ndim + 1)
    others = iter(x.shape)
    shape = [x.shape[-1] + abs(offset) if d in dims else next(others) for d in range(x.ndim + 1)]

    def element(*at: Array) -> Array:
        row, column = (at[dim] for dim in dims)
        batch = [index for dim, index in enumerate(at) if dim not in dims]
        return where(column - row == offset, x[(*batch, column if offset < 0 else row)], _zero(x))

    return define(shape, element)


@lowers("diagonal_scatter")
def diagonal_scatter(
    b: Builder, x: Array, source: Array, offset: int = 0, first: int = 0, second: int = 1
) -> Array:
    dims = dimension(first, x.ndim), dimension(second, x.ndim)
    require(dims[0] != dims[1], "the two dimensions are one")
    rows, columns = x.shape[dims[0]] + min(offset, 0), x.shape[dims[1]] - max(offset, 0)
    others = [dim for dim in range(x.ndim) if dim not in dims]
    shape = [*(x.shape[dim] for dim in others), maximum(minimum(rows, columns), 0)]
    require(source.ndim == len(shape) and all(map(same, source.shape, shape)), "it does not fit")
    source = source.cast(x.dtype)

    def element(*at: Array) -> Array:
        row, column = (at[dim] for dim in dims)
        new = source[*(at[dim] for dim in others), column if offset < 0 else row]
        return where(column - row == offset, new, x[at])

    return define(x.shape, element)


@lowers("as_strided_scatter")
def as_strided_scatter(
    b: Builder,
    x: Array,
    source: Array,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Array:
    """The strides are over the elements of `x` in row-major order, as if that were its storage."""
    fits = source.ndim == len(shape) == len(strides) and all(map(same, source.shape, shape))
    require(fits, "the source does not fit")
    if source.numel == 0:
        return x
    start, steps = 0 if offset is None else offset, list(zip(shape, strides, strict=True))
    require(all(n == 1 or b.holds("lt", 0, step) for n, step in steps), "a stride is not positive")
    last = start + sum((n - 1) * step for n, step in steps)
    require(b.holds("le", 0, start) and b.holds("lt", last, x.numel), "it leaves the tensor")
    place = as_array(start)
    for index, step in zip(coordinates(source.shape), strides, strict=True):
        place = place + index * step
    return views.reshape(
        b.scatter(views.reshape(x, [x.numel]), [place], source, checked=False), x.shape
    )


@lowers("pixel_shuffle")
def pixel_shuffle(b: Builder, x: Array, factor: int) -> Array:
    require(x.ndim > 2 and factor > 0, "it takes images, and a positive factor")
    *batch, channels, height, width = x.shape
    require(b.holds("eq", channels % factor**2, 0), "the factor does not divide the channels")

    def source(*at: Size) -> list[Size]:
        *n, c, i, j = at
        return [*n, (c * factor + i % factor) * factor + j % factor, i // factor, j // factor]

    return x.view([*batch, channels // factor**2, height * factor, width * factor], source)


@lowers("pixel_unshuffle")
def pixel_unshuffle(b: Builder, x: Array, factor: int) -> Array:
    require(x.ndim > 2 and factor > 0, "it takes images, and a positive factor")
    require(x.numel != 0, "it has no elements")  # ATen's CPU kernel keeps their shape
    *batch, channels, height, width = x.shape
    divides = all(b.holds("eq", size % factor, 0) for size in (height, width))
    require(divides, "the factor does not divide the sides")

    def source(*at: Size) -> list[Size]:
        *n, c, i, j = at
        return [*n, c // factor**2, i * factor + c // factor % factor, j * factor + c % factor]

    return x.view([*batch, channels * factor**2, height // factor, width // factor], source)


@lowers("unfold_backward")
def unfold_backward(
    b: Builder, grad: Array, shape: Sequence[Size], dim: int, size: int, step: int
) -> Array:
    """Each element sums over the windows that hold it."""
    require(step > 0 and grad.ndim == len(shape) + 1, "the windows do not fit")
    if grad.numel == 0:
        return full(shape, 0, grad.dtype)
    if not shape:
        return views.reshape(grad, ())
    dim = dimension(dim, len(shape))
    *at, back = coordinates((*shape, ceil_div(size, step)))
    window, place = at[dim] // step - back, at[dim] % step + back * step
    is_inside = (window >= 0) & (window < grad.shape[dim]) & (place < size)
    terms = where(is_inside, grad[*replaced(at, dim, window), place], _zero(grad))
    return b.sum(terms, -1).cast(grad.dtype)


@lowers("select_scatter")
def select_scatter(b: Builder, x: Array, source: Array, dim: int, index: Size) -> Array:
    dim = dimension(dim, x.ndim)
    index = index + x.shape[dim] if b.holds("lt", index, 0) else index
    require(b.holds("le", 0, index) and b.holds("lt", index, x.shape[dim]), "a bad index")
    require(source.ndim == x.ndim - 1, "the source has another rank than the slice")
    source = views.unsqueeze(source.cast(x.dtype), dim).expand(x.shape)
    return define(x.shape, lambda *at: where(at[dim] == index, source[at], x[at]))


@lowers("slice_scatter")
def slice_scatter(
    b: Builder,
    x: Array,
    source: Array,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Array:
    dim = dimension(dim, x.ndim)
    size, source = x.shape[dim], source.cast(x.dtype)

    def edge(index: Size) -> Size:
        return minimum(maximum(index + size if b.holds("lt", index, 0) else index, 0), size)

    first, stop = edge(0 if start is None else start), size if end is None else edge(end)
    length = maximum((stop - first + step - 1) // step, 0)
    require(source.ndim == x.ndim and b.holds("eq", source.shape[dim], length), "it does not fit")

    def element(*at: Array) -> Array:
        offset = at[dim] - first
        inside = (offset >= 0) & (at[dim] < stop) & (offset % step == 0)
        return where(inside, source[replaced(at, dim, offset // step)], x[at])

    return define(x.shape, element)


def _widths(flat: Sequence[Size]) -> list[tuple[Size, Size]]:
    """ATen lists them from the last dimension to the first."""
    return [(flat[at], flat[at + 1]) for at in range(0, len(flat), 2)][::-1]


@lowers("constant_pad_nd")
def constant_pad(b: Builder, x: Array, widths: Sequence[Size], value: Operand = 0) -> Array:
    return views.pad(x, _widths(widths), fitted(value, x.dtype))


def _sources(reflects: bool, shape: Sequence[Size], flat: Sequence[Size]) -> list[Array]:
    """For each dimension of the padded tensor, the index that each of its elements copies."""
    rank, widths = len(shape), _widths(flat)

    def source(dim: int, before: Size, after: Size) -> Array:
        last = shape[dim] - 1

        def index(at: Array) -> Array:
            if (before, after) == (0, 0):
                return at
            inner = at - before
            return last - abs(last - abs(inner)) if reflects else call("clamp", inner, 0, last)

        return views.along(define([before + shape[dim] + after], index), dim, rank)

    return [source(dim, *w) for dim, w in enumerate([(0, 0)] * (rank - len(widths)) + widths)]


def _edge_pad(reflects: bool, b: Builder, x: Array, widths: Sequence[Size]) -> Array:
    return x[_sources(reflects, x.shape, widths)]


def _edge_pad_backward(
    reflects: bool, b: Builder, grad: Array, x: Array, widths: Sequence[Size]
) -> Array:
    places = _sources(reflects, x.shape, widths)
    return b.scatter(full(x.shape, 0, x.dtype), places, grad, Combine.SUM, checked=False)


for _kind in ("reflection", "replication"):
    _names = [f"{_kind}_pad{rank}d" for rank in (1, 2, 3)]
    lowers(*_names)(partial(_edge_pad, _kind == "reflection"))
    _names = [f"{name}_backward" for name in _names]
    lowers(*_names)(partial(_edge_pad_backward, _kind == "reflection"))
