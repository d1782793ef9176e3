"""`Resize` and `Upsample`.

A position in the input is a ratio of integers. So a tie rounds the same way on every target, and
the sizes may vary at run time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import mul, or_
from typing import Any

import numpy as np

from einsmith.graph.sizes import Dim
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext, axes_in
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, coordinates, define, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import inside, summed

_MODES = ("nearest", "linear", "cubic")
_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_POLICIES = ("stretch", "not_larger", "not_smaller")
_MOST_BITS = 24

Line = tuple[int, Size, Size, Size, Size, float]
"""A dimension, its new size, and `a`, `b` and `d` for the position `(a * i + b) / d`. Last comes
the factor by which a filter narrows, which is under 1 where it removes aliasing."""


@dataclass(frozen=True)
class Interpolation:
    mode: str
    nearest_mode: str
    sharpness: float
    excludes_outside: bool
    extrapolation: float | None


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _nearest(top: Array, d: Size, how: str) -> Array:
    if how in ("floor", "ceil"):
        return top // d if how == "floor" else (top + d - 1) // d
    return (2 * top + d - (how == "round_prefer_floor")) // (2 * d)


def _interpolated(
    b: Builder, x: Array, lines: Sequence[Line], how: Interpolation, dtype: DType
) -> Array:
    shape = _resized_shape(x, lines)
    radii = [math.ceil((2 if how.mode == "cubic" else 1) / line[-1]) for line in lines]

    def place(line: Line, radius: int, i: Array, tap: Array) -> Array:
        _, _, a, start, d, _ = line
        return (i * a + start) // d - radius + 1 + tap

    def weights(line: Line, radius: int) -> Array:
        dim, size, a, start, d, narrowing = line

        def weight(i: Array, tap: Array) -> Array:
            past = ((i * a + start) % d).cast(dtype) / b.number(d).cast(dtype)
            distance = abs((tap - radius + 1).cast(dtype) - past) * narrowing
            is_cubic = how.mode == "cubic"
            own = (
                cubic_weight(distance, how.sharpness) if is_cubic else call("max", 1 - distance, 0)
            )
            is_inside = inside(place(line, radius, i, tap), x.shape[dim])
            return where(is_inside, own, 0) if how.excludes_outside else own

        table = define([size, 2 * radius], weight)
        if not how.excludes_outside and narrowing == 1:
            return table
        total = b.sum(table, 1, keepdim=True)
        return b.stored(table / where(total == 0, 1, total))

    tables = [*map(weights, lines, radii)]

    def term(*indices: Array) -> Array:
        at, factors = list(indices[: x.ndim]), []
        for line, radius, table, tap in zip(lines, radii, tables, indices[x.ndim :], strict=True):
            dim = line[0]
            factors.append(table[at[dim], tap])
            at[dim] = call("clamp", place(line, radius, at[dim], tap), 0, x.shape[dim] - 1)
        return reduce(mul, factors) * x[at].cast(dtype)

    return summed(b, shape, [2 * radius for radius in radii], term)


def _resized_shape(x: Array, lines: Sequence[Line]) -> list[Size]:
    sizes = {line[0]: line[1] for line in lines}
    return [sizes.get(dim, size) for dim, size in enumerate(x.shape)]


@operator
def resize(b: Builder, x: Array, lines: Sequence[Line], how: Interpolation) -> Array:
    at = coordinates(_resized_shape(x, lines))
    tops = {dim: (at[dim] * a + start, d) for dim, _, a, start, d, _ in lines}
    if how.mode == "nearest":
        for dim, (top, d) in tops.items():
            at[dim] = call("clamp", _nearest(top, d, how.nearest_mode), 0, x.shape[dim] - 1)
        y = x[at]
    else:
        y = _interpolated(b, x, lines, how, x.dtype.computed if x.dtype.is_float else DType.FLOAT32)
        y = y if x.dtype.is_float else call("clamp", call("round", y), *map(float, x.dtype.limits))
    if how.extrapolation is not None:
        beyond = ((top < 0) | (top > (x.shape[dim] - 1) * d) for dim, (top, d) in tops.items())
        y = where(reduce(or_, beyond), how.extrapolation, y)
    return y.cast(x.dtype)


def _ratio(number: Any) -> Fraction:
    """The simplest fraction that a float stands for, as 3/5 for 0.6."""
    require(math.isfinite(number) and abs(number) < 2**_MOST_BITS, f"it cannot scale by {number}")
    exact = Fraction(float(number))
    near = (exact.limit_denominator(2**bits) for bits in range(0, _MOST_BITS + 1, 2))
    last = exact.limit_denominator(2**_MOST_BITS)
    return next((each for each in near if type(number)(float(each)) == number), last)


def _position(
    c: NodeContext, transform: str, n: Dim, m: Dim, u: Dim, v: Dim, crop: Sequence[Fraction]
) -> tuple[Dim, Dim, Dim]:
    """From `n` elements to `m`, at the scale `u / v`."""
    is_single = transform in ("align_corners", "pytorch_half_pixel", "tf_crop_and_resize")
    is_single = is_single and c.holds("le", m, 1)
    if transform == "tf_crop_and_resize":
        unit = math.lcm(*(each.denominator for each in crop))
        first, last = (int(each * unit) for each in crop)
        if is_single:
            return 0, (first + last) * (n - 1), 2 * unit
        return (last - first) * (n - 1), first * (n - 1) * (m - 1), unit * (m - 1)
    if is_single:
        return 0, 0, 1
    return {
        "align_corners": (n - 1, 0, m - 1),
        "asymmetric": (v, 0, u),
        "half_pixel_symmetric": (2 * v, n * u - m * v + v - u, 2 * u),
        "tf_half_pixel_for_nn": (2 * v, v, 2 * u),
    }.get(transform, (2 * v, v - u, 2 * u))


def _scale(m: Dim, n: Dim) -> tuple[Dim, Dim]:
    if isinstance(m, int) and isinstance(n, int):
        return Fraction(m, n).as_integer_ratio()
    top, bottom = (m / n).cancel().as_numer_denom()
    return (top, bottom) if top.is_integer and bottom.is_integer else (m, n)


def _is_given(x: OnnxTensor | None) -> bool:
    return x is not None and 0 not in x.shape


@converts(
    "Resize",
    mode=_MODES,
    nearest_mode=_NEAREST_MODES,
    coordinate_transformation_mode=_TRANSFORMS,
    keep_aspect_ratio_policy=_POLICIES,
)
def resized(
    c: NodeContext,
    x: OnnxTensor,
    roi: OnnxTensor | None = None,
    scales: OnnxTensor | None = None,
    sizes: OnnxTensor | None = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "",
) -> Any:
    """The defaults here are those before opset 11, which has the scales second."""
    roi, scales = (roi, scales) if c.opset > 10 else (None, roi)
    dims, transform = axes_in(axes or range(x.ndim), x.ndim), coordinate_transformation_mode
    lengths = [x.shape[dim] for dim in dims]
    require(_is_given(scales) != _is_given(sizes), "it needs either scales or sizes")
    ratios: list[tuple[Dim, Dim]]
    if sizes and _is_given(sizes):
        new = c.sizes(sizes)
        require(len(new) == len(dims), "it needs a size for each axis")
        ratios = [_scale(m, n) if n != 0 else (1, 1) for m, n in zip(new, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            choose = min if keep_aspect_ratio_policy == "not_larger" else max
            u, v = choose(Fraction(*map(c.fixed, each)) for each in ratios).as_integer_ratio()
            ratios, new = [(u, v)] * len(dims), [divided(2 * n * u + v, 2 * v) for n in lengths]
    else:
        assert scales is not None
        ratios = [_ratio(each).as_integer_ratio() for each in c.array(scales).flat]
        require(len(ratios) == len(dims), "it needs a scale for each axis")
        require(all(u > 0 for u, _ in ratios), "a scale is not positive")
        new = [divided(n * u, v) for n, (u, v) in zip(lengths, ratios, strict=True)]
    require(all(c.holds("le", 0, m) for m in new), "a size is negative")
    shape = [dict(zip(dims, new, strict=True)).get(dim, n) for dim, n in enumerate(x.shape)]
    if 0 in shape:
        return c.full(shape, 0, x)
    require(0 not in x.shape, "its input is empty")
    crops = [Fraction(0)] * len(dims) + [Fraction(1)] * len(dims)
    if is_cropped := transform == "tf_crop_and_resize":
        require(roi and c.same_shape(roi.shape, [len(crops)]), "it needs a roi for each axis")
        assert roi is not None
        crops = [*map(_ratio, c.array(roi).astype(np.float32).flat)]
    lines = []
    for at, (dim, n, m, (u, v)) in enumerate(zip(dims, lengths, new, ratios, strict=True)):
        crop = crops[at :: len(dims)]
        if u != v or m != n or crop != [0, 1]:
            narrowing = min(c.fixed(u) / c.fixed(v), 1) if antialias else 1
            a, start, d = _position(c, transform, n, m, u, v, crop)
            rounds_up = mode == "nearest" and not nearest_mode and u < v
            lines.append((dim, m, a, start + d - 1 if rounds_up else start, d, narrowing))
    filler = extrapolation_value if is_cropped else None
    how = Interpolation(mode, nearest_mode or "floor", cubic_coeff_a, bool(exclude_outside), filler)
    return c.call(resize, x, lines, how) if lines else x


converts("Upsample", mode=("nearest", "linear"))(resized)
