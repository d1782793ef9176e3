"""Pools, whose windows may be dilated and padded unevenly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import mul
from typing import Any

from einsmith.ir.build import identity
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Combine, Size, product
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.windows import (
    AUTO_PADS,
    SlidingWindow,
    Steps,
    given_windows,
    windows_over,
)
from einsmith.onnx.registry import converts, implements, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, as_array, call, define, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import Tap, Taps, TapWindow, inside
from einsmith.ops.types import widened
from einsmith.ops.views import reshape

Windows = Sequence[Sequence[int]]
"""The fields of a `SlidingWindow` for each dimension."""


def _tap(window: SlidingWindow, length: Size, point: Array, number: Array) -> Tap:
    position = point * window.stride + number * window.dilation - window.before
    return Tap(position, inside(position, length))


def _taps(b: Builder, x: Array, windows: Windows, ceil: bool) -> Taps:
    slides = []
    for fields, length in zip(windows, x.shape[2:], strict=True):
        window = SlidingWindow(*fields)
        size = (window.room(length) + (window.stride - 1) * ceil) // window.stride + 1
        if ceil and b.holds("le", length + window.before, (size - 1) * window.stride):
            size = size - 1  # the last window would start in the padding
        require(b.holds("le", 0, size), "its window is larger than its input")
        slides.append(TapWindow(size, window.width, partial(_tap, window, length)))
    return Taps(x.shape[:2], slides)


@operator
def max_pool(b: Builder, x: Array, windows: Windows, ceil: bool) -> Array:
    taps = _taps(b, x, windows, ceil)
    lowest = identity(Combine.MAX, x.dtype).value
    return b.max(where(taps.counts, x[taps.indices], lowest), taps.dims)


@operator
def max_pool_indices(
    b: Builder, x: Array, top: Array, windows: Windows, ceil: bool, is_column_major: bool
) -> Array:
    """Of the first of ties, among all the elements of `x`."""
    taps, lengths = _taps(b, x, windows, ceil), x.shape[2:]
    value = x[taps.indices].rounded()
    is_top = where(taps.counts, call("isnan", value) | (value == top[taps.points].rounded()), False)
    place = b.reduce(Combine.MIN, where(is_top, taps.flat(x), product(lengths)), taps.dims)
    if is_column_major:
        rest, place = place, as_array(0)
        for length in reversed(lengths):
            rest, place = rest // length, place * length + rest % length
    planes = define(top.shape, lambda n, k, *_: (n * x.shape[1] + k) * product(lengths))
    return (planes + place).cast(INT64)


@converts("MaxPool", auto_pad=AUTO_PADS)
def max_pool_of(
    c: NodeContext,
    x: OnnxTensor,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    dilations: Steps = None,
    pads: Steps = None,
    storage_order: int = 0,
    strides: Steps = None,
) -> Any:
    windows = windows_over(c, x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    top = c.call(max_pool, x, windows, bool(ceil_mode))
    if not c.wants(1):
        return top
    return top, c.call(max_pool_indices, x, top, windows, bool(ceil_mode), bool(storage_order))


@operator
def avg_pool(b: Builder, x: Array, windows: Windows, ceil: bool, with_padding: bool) -> Array:
    taps = _taps(b, x, windows, ceil)

    def count(point: Array, length: Size, fields: Sequence[int]) -> Array:
        w = SlidingWindow(*fields)
        start = point * w.stride - w.before
        low, high = (-w.before, length + w.after) if with_padding else (0, length)
        first, stop = ((edge - start + w.dilation - 1) // w.dilation for edge in (low, high))
        return call("min", stop, w.width) - call("max", first, 0)

    counts = define(taps.result[2:], lambda *at: reduce(mul, map(count, at, x.shape[2:], windows)))
    return (taps.total(b, x) / call("max", counts, 1)).to(x.dtype)


@converts("AveragePool", auto_pad=AUTO_PADS)
def average_pool(
    c: NodeContext,
    x: OnnxTensor,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    windows = windows_over(c, x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and any(window.dilation > 1 for window in windows):
        # ONNX's reference counts what overhangs the padding there, and ONNX Runtime does not.
        pairs = zip(windows, x.shape[2:], strict=True)
        is_even = all(c.holds("eq", window.room(n) % window.stride, 0) for window, n in pairs)
        require(is_even, "ceil_mode with count_include_pad is not supported for dilated windows")
    return c.call(avg_pool, x, windows, bool(ceil_mode), bool(count_include_pad))


@operator
def lp_pool(b: Builder, x: Array, windows: Windows, ceil: bool, p: float) -> Array:
    require(p > 0, "its p is not positive")
    return (_taps(b, x, windows, ceil).total(b, abs(widened(x)) ** p) ** (1 / p)).to(x.dtype)


@converts("LpPool", auto_pad=AUTO_PADS)
def lp_pool_of(
    c: NodeContext,
    x: OnnxTensor,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    p: float,
    ceil_mode: int = 0,
    dilations: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    windows = windows_over(c, x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    return c.call(lp_pool, x, windows, bool(ceil_mode), p)


def _image(x: Array) -> list[int]:
    require(x.ndim > 1, "it takes a batch of channels")
    return list(range(2, x.ndim))


@implements("GlobalAveragePool")
@operator
def global_avg_pool(b: Builder, x: Array) -> Array:
    return b.mean(widened(x), _image(x), keepdim=True).to(x.dtype) if _image(x) else x


@implements("GlobalMaxPool")
@operator
def global_max_pool(b: Builder, x: Array) -> Array:
    return b.max(x, _image(x), keepdim=True) if _image(x) else x


@implements("GlobalLpPool")
@operator
def global_lp_pool(b: Builder, x: Array, *, p: float) -> Array:
    require(p > 0, "its p is not positive")
    if not _image(x):
        return abs(x)
    return (b.sum(abs(widened(x)) ** p, _image(x), keepdim=True) ** (1 / p)).to(x.dtype)


@operator
def max_unpool(b: Builder, x: Array, indices: Array, shape: Sequence[Size]) -> Array:
    require(x.ndim == indices.ndim and all(map(same, x.shape, indices.shape)), "the shapes differ")
    return reshape(b.scatter(full([product(list(shape))], 0, x.dtype), [indices], x), shape)


@converts("MaxUnpool")
def max_unpool_of(
    c: NodeContext,
    x: OnnxTensor,
    indices: OnnxTensor,
    shape: OnnxTensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    require(x.ndim == len(kernel_shape) + 2, "its kernel_shape does not fit its input")
    pairs = zip(x.shape[2:], given_windows(kernel_shape, strides, None, pads), strict=True)
    sizes = [*x.shape[:2], *((n - 1) * w.stride - w.room(0) for n, w in pairs)]
    sizes = c.sizes(shape) if shape else sizes
    require(all(c.holds("le", 0, size) for size in sizes), "a size is negative")
    return c.call(max_unpool, x, indices, sizes)
