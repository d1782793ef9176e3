"""Resizing the last dimensions by nearest, linear or cubic interpolation, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from einsmith.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Size, ceil_div
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, call, define, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import Tap, Taps, TapWindow
from einsmith.ops.registry import lowers

_DISPUTED = "ATen's kernels differ on a factor such as this"


@dataclass(frozen=True)
class _Resize:
    """One dimension, from `length` elements to `size`. Coordinates round as ATen's do."""

    b: Builder
    length: Size
    size: Size
    factor: float | None
    corners: bool
    dtype: DType

    def step(self, dtype: DType) -> Array:
        """The distance between neighbouring results, in elements of the input."""
        if self.factor and self.factor > 0 and not self.corners:
            return self.b.number(1 / self.factor).to(dtype)
        length, size = (self.b.number(n - self.corners).to(dtype) for n in (self.length, self.size))
        return where(size > 0, length / size, 0)

    def source(self, point: Array) -> Array:
        step, at = self.step(self.dtype), point.to(self.dtype)
        return step * at if self.corners else step * (at + 0.5) - 0.5

    def clamped(self, position: Array) -> Array:
        return call("clamp", position, 0, self.length - 1)


def is_factor_disputed(length: Any, size: Any, factor: float | None, is_nearest: bool) -> bool:
    """Whether only some of ATen's kernels heed the factor, by device, layout and size.

    The others copy a side whose size stays, and repeat the nearest element where it doubles.
    """
    if not factor or factor <= 0:
        return False
    return any(factor != n and size == n * length for n in (1, 2)[: 1 + is_nearest])


def _floor(x: Array) -> Array:
    return call("floor", x).cast(INT64)


def _rounds_alike(resize: _Resize, offset: float) -> bool:
    """For float64 images, some of ATen's CPU kernels work coordinates out in float64."""
    size = hint(resize.size)
    step, points = 1 / (resize.factor or size / hint(resize.length)), np.arange(size) + offset
    narrow, wide = points.astype(np.float32) * np.float32(step), (points * step).astype(np.float32)
    return np.array_equal(np.floor(narrow), np.floor(wide))


def _nearest(resize: _Resize, offset: float = 0) -> TapWindow:
    times = next((n for n in (1, 2, 4, 8) if resize.size == resize.length * n), 0)
    if times and resize.factor in (None, times):  # floats would round nothing
        return TapWindow(resize.size, 1, lambda point, _: Tap(point // times))
    if resize.dtype is FLOAT64 and resize.b.device == "cpu":
        require(_rounds_alike(resize, offset), _DISPUTED)
    step = resize.step(FLOAT32)

    def tap(point: Array, number: Array) -> Tap:
        return Tap(resize.clamped(_floor((point.to(FLOAT32) + offset) * step)))

    return TapWindow(resize.size, 1, tap)


def _linear(resize: _Resize) -> TapWindow:
    if resize.size == resize.length:
        return TapWindow(resize.size, 1, lambda point, _: Tap(point))

    def tap(point: Array, number: Array) -> Tap:
        source = call("max", resize.source(point), 0)
        first = resize.clamped(_floor(source))
        share = call("clamp", source - first.to(resize.dtype), 0, 1)
        return Tap(resize.clamped(first + number), weight=where(number == 0, 1 - share, share))

    return TapWindow(resize.size, 2, tap)


def _keys(distance: Array, sharpness: float) -> Array:
    """Keys's cubic kernel, for distances up to 2."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _cubic(resize: _Resize) -> TapWindow:
    def tap(point: Array, number: Array) -> Tap:
        source = resize.source(point)
        position = _floor(source) + number - 1
        weight = _keys(abs(source - position.to(resize.dtype)), -0.75)
        return Tap(resize.clamped(position), weight=weight)

    return TapWindow(resize.size, 4, tap)


def _antialiased(radius: int, kernel: Callable[[Array], Array], resize: _Resize) -> TapWindow:
    """When shrinking, the kernel is stretched to cover every element."""
    length, size, b = resize.length, resize.size, resize.b
    step = resize.step(resize.dtype)
    stretch = call("max", step, 1)
    width = 2 * radius * ceil_div(length, size if not resize.corners or size == 1 else size - 1) + 2

    def position(point: Array, number: Array) -> Array:
        start = _floor(step * (point.to(resize.dtype) + 0.5) - stretch * radius + 0.5)
        return call("max", start, 0) + number

    def weight(point: Array, number: Array) -> Array:
        at = position(point, number)
        distance = abs(at.to(resize.dtype) + 0.5 - step * (point.to(resize.dtype) + 0.5)) / stretch
        return where(at < length, kernel(distance), 0)

    weights = b.stored(define((size, width), weight))
    totals = b.sum(weights, 1, keepdim=True)
    shares = b.stored(where(totals == 0, 0, weights / totals))

    def tap(point: Array, number: Array) -> Tap:
        at = position(point, number)
        return Tap(at, (at < length) & (shares[point, number] != 0), shares[point, number])

    return TapWindow(size, width, tap)


_Mode = Callable[[_Resize], TapWindow]


def _taps(
    mode: _Mode,
    b: Builder,
    dtype: DType,
    shape: Sequence[Size],
    sizes: Sequence[Size],
    options: Sequence[bool | float | None],
) -> Taps:
    """`options` are `align_corners`, but for the nearest modes, and then each scale factor."""
    is_nearest = getattr(mode, "func", mode) is _nearest
    corners, factors = (False, options) if is_nearest else (bool(options[0]), options[1:])
    factors = [*factors, *[None] * (len(sizes) - len(factors))]
    resizes = list(zip(shape[2:], sizes, factors, strict=True))
    for length, size, factor in () if corners else resizes:
        is_disputed = is_factor_disputed(hint(length), hint(size), factor, is_nearest)
        require(not is_disputed, _DISPUTED)
    return Taps(shape[:2], [mode(_Resize(b, *each, corners, dtype.computed)) for each in resizes])


def _upsample(
    mode: _Mode, b: Builder, x: Array, sizes: Sequence[Size], *options: bool | float | None
) -> Array:
    taps = _taps(mode, b, x.dtype, x.shape, sizes, options)
    if all(taps.shape[dim] == 1 for dim in taps.dims):
        return x[taps.indices].view(taps.result, lambda *at: (*at, *[0] * len(sizes)))
    require(x.dtype.is_float, "it interpolates floats alone")
    return taps.total(b, x).to(x.dtype)


def _upsample_backward(
    mode: _Mode,
    b: Builder,
    grad: Array,
    sizes: Sequence[Size],
    shape: Sequence[Size],
    *options: bool | float | None,
) -> Array:
    require(grad.dtype.is_float, "a gradient is of floats")
    return _taps(mode, b, grad.dtype, shape, sizes, options).spread(b, grad, shape).to(grad.dtype)


_MODES: dict[str, _Mode] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, offset=0.5) for rank in (1, 2, 3)},
    **{f"upsample_{name}": _linear for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda x: call("max", 1 - x, 0)),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, partial(_keys, sharpness=-0.5)),
}
for _name, _mode in _MODES.items():
    lowers(_name)(partial(_upsample, _mode))
    lowers(f"{_name}_backward")(partial(_upsample_backward, _mode))
