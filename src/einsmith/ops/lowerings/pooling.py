"""Maximum and average pooling, with fixed or adaptive windows, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from typing import Any

from einsmith.ir.build import identity, minimum
from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.ir.expr import Combine, Size, ceil_div, product
from einsmith.ir.linear import bounds
from einsmith.ir.walk import hint
from einsmith.ops.array import (
    Array,
    Operand,
    call,
    coordinates,
    define,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import Tap, Taps, TapWindow, each_dimension, inside
from einsmith.ops.registry import lowers
from einsmith.ops.types import widened
from einsmith.ops.views import reshape

Steps = Sequence[int]


@dataclass(frozen=True)
class _Slide:
    """A fixed window that moves along one dimension of `length` elements."""

    length: Size
    width: int
    stride: int
    padding: int
    dilation: int
    size: Size

    def forward(self) -> TapWindow:
        def tap(point: Array, number: Array) -> Tap:
            position = point * self.stride + number * self.dilation - self.padding
            return Tap(position, inside(position, self.length))

        most = ceil_div(self.length + self.padding, self.dilation)
        return TapWindow(self.size, _clipped(self.width, most), tap)

    def backward(self) -> TapWindow:
        """For each element, the windows that reach over it."""
        reach = (self.width - 1) * self.dilation + 1
        most = ceil_div(self.length + self.padding, self.stride)

        def tap(position: Array, number: Array) -> Tap:
            point = (position + self.padding) // self.stride - number
            is_near = position + self.padding - point * self.stride < reach
            return Tap(point, inside(point, self.size) & is_near)

        return TapWindow(self.length, _clipped(ceil_div(reach, self.stride), most), tap)

    def count(self, point: Array, with_padding: bool) -> Array:
        start, margin = point * self.stride - self.padding, self.padding * with_padding
        return call("min", start + self.width, self.length + margin) - call("max", start, -margin)


def _clipped(width: Size, most: Size) -> Size:
    """A window may be far wider than its input, to pool the whole of any."""
    return width if hint(width) <= 2 * hint(most) else minimum(width, most)


def _slides(
    rank: int,
    b: Builder,
    x: Array,
    widths: Steps,
    strides: Steps = (),
    paddings: Steps = (0,),
    dilations: Steps = (1,),
    ceil: bool = False,
) -> list[_Slide]:
    """After `x`, it takes a maximum pool's own arguments."""
    require(x.dtype is not BOOL, "pooling takes numbers")
    slides = []
    steps = widths, strides or widths, paddings, dilations
    columns = (each_dimension(each, rank) for each in steps)
    for length, width, stride, padding, dilation in zip(x.shape[-rank:], *columns, strict=True):
        room = length + 2 * padding - (width - 1) * dilation - 1
        size = (room + (stride - 1) * ceil) // stride + 1
        if ceil and b.holds("le", length + padding, (size - 1) * stride):
            size = size - 1  # the last window would start in the padding
        slides.append(_Slide(length, width, stride, padding, dilation, size))
    return slides


def _adaptive(length: Size, size: Size) -> TapWindow:
    """Read the other way round, it gives the windows that hold each element."""
    require(hint(length) > 0 < hint(size), "a dimension is empty")

    def tap(point: Array, number: Array) -> Tap:
        start, stop = _bounds(point, length, size)
        return Tap(start + number, start + number < stop)

    if length % size == 0:
        width = length // size
        return TapWindow(size, width, lambda point, number: Tap(point * width + number))
    return TapWindow(size, ceil_div(length, size) + 1, tap)


def _bounds(point: Array, length: Size, size: Size) -> tuple[Array, Array]:
    return point * length // size, ((point + 1) * length + size - 1) // size


def _adaptive_taps(x: Array, sizes: Sequence[Size]) -> Taps:
    rank = len(sizes)
    return Taps(x.shape[:-rank], list(map(_adaptive, x.shape[-rank:], sizes)))


def _adaptive_counts(lengths: Sequence[Size], sizes: Sequence[Size]) -> Array:
    def count(*points: Array) -> Array:
        return reduce(mul, (stop - start for start, stop in map(_bounds, points, lengths, sizes)))

    return define(sizes, count)


def _largest(b: Builder, x: Array, taps: Taps) -> tuple[Array, Array]:
    """The place is that of the first of ties, or of the last NaN."""
    value = x[taps.indices]
    top = b.max(where(taps.counts, value, identity(Combine.MAX, x.dtype).value), taps.dims)
    is_small = bounds(product(x.shape[-len(taps.dims) :]))[1] < INT32.limits[1]
    dtype = INT32 if is_small else INT64
    place, is_nan = taps.flat(x).cast(dtype), call("isnan", value)
    is_top = where(taps.counts, is_nan | (value == top[taps.points]), False)
    # A NaN's place is negated, so that one minimum prefers it, and the last of several.
    order = where(is_top, where(is_nan, -1 - place, place), dtype.limits[1])
    first = b.reduce(Combine.MIN, order, taps.dims)
    return top, where(first < 0, -1 - first, first).cast(INT64)


def _forward_taps(x: Array, slides: Sequence[_Slide]) -> Taps:
    return Taps(x.shape[: -len(slides)], [slide.forward() for slide in slides])


def _backward_taps(x: Array, slides: Sequence[_Slide]) -> Taps:
    return Taps(x.shape[: -len(slides)], [slide.backward() for slide in slides])


def _max_pool(rank: int, b: Builder, x: Array, *window: Any) -> tuple[Array, Array]:
    return _largest(b, x, _forward_taps(x, _slides(rank, b, x, *window)))


def _max_pool_backward(rank: int, b: Builder, grad: Array, x: Array, *rest: Any) -> Array:
    *window, places = rest
    taps = _backward_taps(x, _slides(rank, b, x, *window))
    own = reshape(define([product(x.shape[-rank:])], lambda place: place), x.shape[-rank:])
    is_chosen = places[taps.indices] == own[taps.points[-rank:]]
    return b.sum(where(taps.counts, where(is_chosen, grad[taps.indices], 0), 0), taps.dims)


def _averaging(
    rank: int,
    b: Builder,
    x: Array,
    widths: Steps,
    strides: Steps = (),
    paddings: Steps = (0,),
    ceil: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[_Slide], Operand]:
    """For an average pool's own arguments: its windows, and what each sum is divided by."""
    require(divisor != 0, "the divisor is 0")
    slides = _slides(rank, b, x, widths, strides, paddings, dilations=[1], ceil=ceil)

    def count(*points: Array) -> Array:
        pairs = zip(slides, points, strict=True)
        return reduce(mul, (slide.count(point, with_padding) for slide, point in pairs))

    return slides, divisor or define([slide.size for slide in slides], count)


def _avg_pool(rank: int, b: Builder, x: Array, *window: Any) -> Array:
    slides, divisors = _averaging(rank, b, x, *window)
    total = _forward_taps(x, slides).total(b, x)
    if x.dtype.is_float:
        return (total / divisors).to(x.dtype)
    return ((total - call("fmod", total, divisors)) // divisors).cast(x.dtype)


def _avg_pool_backward(rank: int, b: Builder, grad: Array, x: Array, *window: Any) -> Array:
    require(x.dtype.is_float, "a gradient is of floats")
    slides, divisors = _averaging(rank, b, x, *window)
    return _backward_taps(x, slides).total(b, widened(grad) / divisors).to(x.dtype)


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(b: Builder, x: Array, sizes: Sequence[Size]) -> tuple[Array, Array]:
    require(x.dtype.is_float, "adaptive pooling takes floats")
    return _largest(b, x, _adaptive_taps(x, sizes))


def _adaptive_max_pool_backward(
    rank: int, b: Builder, grad: Array, x: Array, places: Array
) -> Array:
    zeros = full((*x.shape[:-rank], product(x.shape[-rank:])), 0, x.dtype.computed)
    points = coordinates(grad.shape)[:-rank]
    return reshape(b.scatter(zeros, [*points, places], grad, Combine.SUM), x.shape).to(x.dtype)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(b: Builder, x: Array, sizes: Sequence[Size]) -> Array:
    require(x.dtype.is_float, "adaptive pooling takes floats")
    total = _adaptive_taps(x, sizes).total(b, x)
    return (total / _adaptive_counts(x.shape[-len(sizes) :], sizes)).to(x.dtype)


def _adaptive_avg_pool_backward(rank: int, b: Builder, grad: Array, x: Array) -> Array:
    lengths = x.shape[-rank:]
    shares = widened(grad) / _adaptive_counts(lengths, grad.shape[-rank:])
    return _adaptive_taps(shares, lengths).total(b, shares).to(x.dtype)


_BY_RANK: dict[str, Callable[..., object]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _name, _lowering in _BY_RANK.items():
    for _rank in (2, 3):
        lowers(_name.format(_rank))(partial(_lowering, _rank))
