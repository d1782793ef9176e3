"""Images that are read at positions from data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, mul
from typing import Any

from einsmith.ir.dtypes import FLOAT32, INT64
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.convolution import filter_widths
from einsmith.onnx.converters.resize import cubic_weight
from einsmith.onnx.converters.windows import SlidingWindow, Steps, windows_over
from einsmith.onnx.registry import converts, implements, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, coordinates, define, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import inside, summed
from einsmith.ops.types import widened
from einsmith.ops.views import along

_WIDTHS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_FAR = 2.0**30


def _index(position: Array) -> Array:
    """Of a whole float. One that no integer holds is far outside, as NaN is."""
    return where(abs(position) < _FAR, position, -_FAR).cast(INT64)


def _clamped(index: Array, size: Size) -> Array:
    return call("clamp", index, 0, size - 1)


def _pixel(x: Array, leading: Sequence[Array], indices: Sequence[Array]) -> Array:
    """0 outside the image."""
    sizes = x.shape[len(leading) :]
    value = x[*leading, *map(_clamped, indices, sizes)]
    return where(reduce(and_, map(inside, indices, sizes)), value, 0)


def _linear_tap(position: Array, tap: Array) -> tuple[Array, Array]:
    floor = call("floor", position)
    return _index(floor) + tap, where(tap == 0, 1 - (position - floor), position - floor)


def _mirrored(position: Array, low: Any, high: Any) -> Array:
    span = high - low
    folded = call("remainder", abs(position - low), 2 * span)
    return where(span > 0, high - abs(span - folded), low)


@implements("GridSample", mode=_WIDTHS, padding_mode=("zeros", "border", "reflection"))
@operator
def grid_sample(
    b: Builder, x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str
) -> Array:
    rank, width = x.ndim - 2, _WIDTHS[mode]
    fits = (
        grid.ndim == x.ndim > 2 and same(grid.shape[0], x.shape[0]) and same(grid.shape[-1], rank)
    )
    require(fits, "its grid does not fit its input")
    require(all(b.holds("lt", 0, size) for size in x.shape[2:]), "its input is empty")
    wide = x.dtype.computed if x.dtype.is_float else FLOAT32

    def kept_inside(position: Array, size: Size) -> Array:
        last, margin = b.number(size - 1).cast(position.dtype), 0 if align_corners else 0.5
        if padding_mode == "reflection":
            position = _mirrored(position, -margin, last + margin)
        return position if padding_mode == "zeros" else call("clamp", position, 0, last)

    def tap_at(unit: Array, size: Size, tap: Array) -> tuple[Array, Any]:
        length = b.number(size).cast(unit.dtype)
        position = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
        if width == 1:
            return _index(call("round", kept_inside(position, size))), 1
        if width == 2:
            return _linear_tap(kept_inside(position, size), tap)
        place = call("floor", position) + (tap - 1)
        return _index(kept_inside(place, size)), cubic_weight(abs(place - position), -0.75)

    def term(n: Array, k: Array, *rest: Array) -> Array:
        units = (widened(grid)[n, *rest[:rank], rank - 1 - dim] for dim in range(rank))
        indices, weights = zip(
            *map(tap_at, units, x.shape[2:], rest[rank:] or [n] * rank), strict=True
        )
        if width == 1:
            return _pixel(x, [n, k], indices).cast(x.dtype)
        weight: Array = reduce(mul, weights)
        return _pixel(x.cast(wide), [n, k], indices) * weight.cast(wide)

    shape = (*x.shape[:2], *grid.shape[1:-1])
    return (
        define(shape, term) if width == 1 else summed(b, shape, [width] * rank, term).cast(x.dtype)
    )


@operator
def deform_conv(
    b: Builder,
    operands: Sequence[Array],
    bias: Array | None,
    mask: Array | None,
    steps: Sequence[Sequence[int]],
    group: int,
    offset_group: int,
) -> Array:
    x, filters, offsets = operands
    windows = [SlidingWindow(*each) for each in steps]
    rank, widths, (count, depth) = len(windows), filters.shape[2:], filters.shape[:2]
    sizes = [w.room(n) // w.stride + 1 for w, n in zip(windows, x.shape[2:], strict=True)]
    planes = offset_group * math.prod(w.width for w in windows)
    require(
        min(group, offset_group) > 0 and same(x.shape[1], depth * group), "its groups do not fit"
    )
    require(same(count % group, 0) and same(x.shape[1] % offset_group, 0), "its groups do not fit")
    for given, channels in ((offsets, planes * rank), (mask, planes)):
        shape = (x.shape[0], channels, *sizes)
        fits = given is None or (given.ndim == x.ndim and all(map(same, given.shape, shape)))
        require(fits, "its offsets or its mask do not fit")

    def sample(n: Array, channel: Array, *rest: Array) -> Array:
        taps, points, corners = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        plane = channel // (x.shape[1] // offset_group)
        for tap, width in zip(taps, widths, strict=True):
            plane = plane * width + tap
        positions = (
            widened(offsets)[n, plane * rank + dim, *points]
            + (points[dim] * w.stride + taps[dim] * w.dilation - w.before)
            for dim, w in enumerate(windows)
        )
        indices, weights = zip(*map(_linear_tap, positions, corners), strict=True)
        value = reduce(mul, weights, _pixel(widened(x), [n, channel], indices))
        return value if mask is None else value * widened(mask)[n, plane, *points]

    columns = summed(b, (*x.shape[:2], *widths, *sizes), [2] * rank, sample)

    def term(n: Array, k: Array, *rest: Array) -> Array:
        points, channel, taps = rest[:rank], rest[rank], rest[rank + 1 :]
        own = k // (count // group) * depth + channel
        return columns[n, own, *taps, *points] * widened(filters)[k, channel, *taps]

    y = summed(b, (x.shape[0], count, *sizes), filters.shape[1:], term)
    return (y if bias is None else y + along(widened(bias), 1, y.ndim)).cast(x.dtype)


@converts("DeformConv")
def deformable_convolution(
    c: NodeContext,
    x: OnnxTensor,
    filters: OnnxTensor,
    offsets: OnnxTensor,
    bias: OnnxTensor | None = None,
    mask: OnnxTensor | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    widths = filter_widths(c, filters, kernel_shape)
    windows = windows_over(c, x.shape, widths, strides, dilations, pads, "NOTSET")
    return c.call(deform_conv, (x, filters, offsets), bias, mask, windows, group, offset_group)


@implements(
    "RoiAlign",
    mode=("avg", "max"),
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
)
@operator
def roi_align(
    b: Builder,
    x: Array,
    rois: Array,
    images: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    """A bin whose samples follow from its size has room for those of twice the image's."""
    fits = x.ndim == 4 and rois.ndim == 2 and images.ndim == 1 and same(rois.shape[1], 4)
    require(fits and same(rois.shape[0], images.shape[0]), "its rois do not fit")
    require(min(output_height, output_width, sampling_ratio + 1) > 0, "a size is not positive")
    is_centred, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)

    def sampler(column: int, size: Size, count: int) -> tuple[Size, Array, Callable[..., Any]]:
        start, stop = (
            define(
                rois.shape[:1],
                lambda r, at=at: widened(rois)[r, at] * spatial_scale - is_centred / 2,
            )
            for at in (column, column + 2)
        )
        length = (stop - start if is_centred else call("max", stop - start, 1)) / count
        most = sampling_ratio or 2 * size // count + 1
        samples = length * 0 + most if sampling_ratio else call("ceil", length)
        if not sampling_ratio:
            b.check(samples <= most, "a roi of RoiAlign is over twice as large as its image")

        def tap(r: Array, point: Array, sample: Array, corner: Array) -> tuple[Array, ...]:
            position = start[r] + point * length[r] + (sample + 0.5) * length[r] / samples[r]
            index, weight = _linear_tap(call("clamp", position, 0, size - 1), corner)
            is_near = (position >= -1) & (position <= size)
            return _clamped(index, size), where(is_near, weight, 0), sample < samples[r]

        return most, samples, tap

    mosts, counts, taps = zip(*map(sampler, (1, 0), x.shape[2:], bins), strict=True)
    r, k, i, j, p, q, u, v = coordinates((rois.shape[0], x.shape[1], *bins, *mosts, 2, 2))
    indices, weights, counted = zip(taps[0](r, i, p, u), taps[1](r, j, q, v), strict=True)
    terms = widened(b.gather(x, [images[r], k, *indices])) * weights[0] * weights[1]
    total, dims = along(counts[0] * counts[1], 0, 4), range(4, 8)
    if mode == "avg":
        y = b.sum(where(counted[0] & counted[1], terms, 0), dims) / call("max", total, 1)
    else:
        y = b.max(where(counted[0] & counted[1], terms, -math.inf), dims)
        y = where(along((counts[0] > 0) & (counts[1] > 0), 0, 4), y, 0)
    return y.cast(x.dtype)
