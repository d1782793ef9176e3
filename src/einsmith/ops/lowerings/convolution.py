"""Convolution in any number of dimensions: plain, grouped and transposed, with its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from einsmith.ir.expr import Size
from einsmith.ops.array import Array, Operand, define, require, same
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import each_dimension, padded, summed
from einsmith.ops.registry import lowers
from einsmith.ops.views import along

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Geometry:
    """Three products that differ in which of image, filters and features is the result.

    A transposed convolution is the one that gives the image.
    """

    strides: Sequence[int]
    paddings: Sequence[int]
    dilations: Sequence[int]
    groups: int

    @staticmethod
    def of(filters: Array, groups: int, *steps: Sequence[int]) -> _Geometry:
        require(isinstance(groups, int), "its groups are not known until run time")
        strides, paddings, dilations = (each_dimension(each, filters.ndim - 2) for each in steps)
        require(min(*strides, *dilations, groups) > 0, "a step is not positive")
        require(min(paddings) >= 0, "the padding is negative")
        return _Geometry(strides, paddings, dilations, groups)

    @property
    def _steps(self) -> list[tuple[int, int, int]]:
        return list(zip(self.strides, self.paddings, self.dilations, strict=True))

    def feature_sizes(self, image: Array, filters: Array) -> list[Size]:
        sizes = zip(image.shape[2:], filters.shape[2:], self._steps, strict=True)
        return [(size + 2 * p - (taps - 1) * d - 1) // s + 1 for size, taps, (s, p, d) in sizes]

    def image_sizes(self, features: Array, filters: Array, extra: Sequence[int]) -> list[Size]:
        sizes = zip(features.shape[2:], filters.shape[2:], self._steps, extra, strict=True)
        return [(n - 1) * s - 2 * p + (taps - 1) * d + 1 + e for n, taps, (s, p, d), e in sizes]

    def features(self, b: Builder, image: Array, filters: Array, sizes: Sequence[Size]) -> Array:
        rank, count = len(sizes), filters.shape[0]

        def term(n: Array, k: Array, *rest: Array) -> Array:
            points, c, taps = rest[:rank], rest[rank], rest[rank + 1 :]
            return self._pixel(image, n, k, c, points, taps, count) * filters[k, c, *taps]

        return summed(b, (image.shape[0], count, *sizes), filters.shape[1:], term)

    def filters(self, b: Builder, image: Array, features: Array, shape: Sequence[Size]) -> Array:
        rank = len(shape) - 2

        def term(k: Array, c: Array, *rest: Array) -> Array:
            taps, n, points = rest[:rank], rest[rank], rest[rank + 1 :]
            return features[n, k, *points] * self._pixel(image, n, k, c, points, taps, shape[0])

        return summed(b, shape, (features.shape[0], *features.shape[2:]), term)

    def image(self, b: Builder, features: Array, filters: Array, sizes: Sequence[Size]) -> Array:
        rank, (count, width) = len(sizes), filters.shape[:2]
        height = count // self.groups
        if any(taps == 1 < s for taps, s in zip(filters.shape[2:], self.strides, strict=True)):
            return self._spread_image(b, features, filters, sizes)

        def term(n: Array, c: Array, *rest: Array) -> Array:
            pixels, k, taps = rest[:rank], rest[rank], rest[rank + 1 :]
            if self.groups > 1:
                k, c = c // width * height + k, c % width
            steps = zip(pixels, taps, self._steps, strict=True)
            gaps = [(pixel + p - tap * d, s) for pixel, tap, (s, p, d) in steps]
            at, hits = [gap // s for gap, s in gaps], [gap % s == 0 for gap, s in gaps]
            return padded(features, [n, k], at, 0, *hits) * filters[k, c, *taps]

        shape = (features.shape[0], width * self.groups, *sizes)
        return summed(b, shape, (height, *filters.shape[2:]), term)

    def _spread_image(
        self, b: Builder, features: Array, filters: Array, sizes: Sequence[Size]
    ) -> Array:
        """A single tap reaches one pixel in each stride. Only those are summed; the rest are 0."""
        is_sparse = [taps == 1 for taps in filters.shape[2:]]

        def choose(sparse: Sequence[_T], dense: Sequence[_T]) -> list[_T]:
            return [each[not own] for own, *each in zip(is_sparse, sparse, dense, strict=True)]

        ones, zeros = [1] * len(sizes), [0] * len(sizes)
        compact = replace(
            self, strides=choose(ones, self.strides), paddings=choose(zeros, self.paddings)
        ).image(b, features, filters, choose(features.shape[2:], sizes))
        steps = [*zip(choose(self.strides, ones), choose(self.paddings, zeros), strict=True)]

        def pixel(n: Array, c: Array, *pixels: Array) -> Array:
            gaps = [(at + p, s) for at, (s, p) in zip(pixels, steps, strict=True)]
            at, hits = [gap // s for gap, s in gaps], [gap % s == 0 for gap, s in gaps]
            return padded(compact, [n, c], at, 0, *hits)

        return define((*compact.shape[:2], *sizes), pixel)

    def _pixel(
        self,
        image: Array,
        n: Array,
        k: Array,
        c: Array,
        points: Sequence[Array],
        taps: Sequence[Array],
        count: Size,
    ) -> Array:
        """What filter `k` of `count` sees of its channel `c`."""
        channel: Operand = c
        if self.groups > 1:
            channel = k // (count // self.groups) * (image.shape[1] // self.groups) + c
        steps = zip(points, taps, self._steps, strict=True)
        return padded(
            image, [n, channel], [at * s + tap * d - p for at, tap, (s, p, d) in steps], 0
        )


@lowers("convolution", "_convolution")
def convolution(
    b: Builder,
    x: Array,
    filters: Array,
    bias: Array | None = None,
    strides: Sequence[int] = (1,),
    paddings: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    transposed: bool = False,
    extra: Sequence[int] = (0,),
    groups: int = 1,
    *library_flags: bool,
) -> Array:
    require(x.ndim == filters.ndim > 2, "the ranks differ")
    geometry = _Geometry.of(filters, groups, strides, paddings, dilations)
    types = {each.dtype for each in (x, filters, bias) if each is not None}
    require(len(types) == 1 and x.dtype.kind != "bool", "it takes numbers of one type")
    channels = filters.shape[0] if transposed else filters.shape[1] * groups
    require(same(x.shape[1], channels) and channels != 0, "the channels do not fit the filters")
    require(same(filters.shape[0] % groups, 0), "the groups do not divide the filters")
    if transposed:
        extra = each_dimension(extra, x.ndim - 2)
        limits = map(max, geometry.strides, geometry.dilations)
        for width, limit in zip(extra, limits, strict=True):
            require(0 <= width < limit, "the output padding is as wide as a step")
        y = geometry.image(b, x, filters, geometry.image_sizes(x, filters, extra))
    else:
        y = geometry.features(b, x, filters, geometry.feature_sizes(x, filters))
    if bias is not None:
        require(bias.ndim == 1 and same(bias.shape[0], y.shape[1]), "the bias does not fit")
        y = y + along(bias, 1, y.ndim)
    return y.cast(x.dtype)


@lowers("_conv_depthwise2d")
def depthwise(
    b: Builder,
    x: Array,
    filters: Array,
    taps: Sequence[int],
    bias: Array | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Array:
    groups = x.shape[1] if x.ndim == 4 else None
    require(isinstance(groups, int), "it takes images whose count of channels is known")
    assert isinstance(groups, int)
    return convolution(b, x, filters, bias, strides, paddings, dilations, groups=groups)


@lowers("convolution_backward")
def convolution_backward(
    b: Builder,
    grad: Array,
    x: Array,
    filters: Array,
    bias_shape: Sequence[Size] | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    require(grad.dtype is x.dtype is filters.dtype and x.dtype.is_float, "it takes one float type")
    geometry = _Geometry.of(filters, groups, strides, paddings, dilations)
    of_input = geometry.features if transposed else geometry.image
    image, features = (grad, x) if transposed else (x, grad)
    return (
        of_input(b, grad, filters, x.shape[2:]) if wanted[0] else None,
        geometry.filters(b, image, features, filters.shape) if wanted[1] else None,
        b.sum(grad, (0, *range(2, grad.ndim))) if wanted[2] else None,
    )
