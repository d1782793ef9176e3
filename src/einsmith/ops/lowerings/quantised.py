"""Products of quantised matrices: float8 with its scales, and weights of 8 or 4 bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Size, ceil_div
from einsmith.ops.array import Array, define, require, same
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.blas import matmul
from einsmith.ops.registry import lowers
from einsmith.ops.views import narrow, reshape, transpose

_BLOCK = 128
# The values of PyTorch's `ScalingType`.
_BY_TENSOR, _BY_ROW, _BY_RUN, _BY_SQUARE = 0, 1, 4, 5


def _transposed(x: Array) -> Array:
    return transpose(x, 0, 1)


def _has_shape(x: Array, *shape: Size) -> bool:
    return x.ndim == len(shape) and all(map(same, x.shape, shape))


def _block_scaled(x: Array, scales: Array) -> Array:
    """`x` has its depth last. Each 128 terms of one row, or of 128 rows, share a scale."""
    rows, blocks = x.shape[0], ceil_div(x.shape[1], _BLOCK)
    height = 1 if _has_shape(scales, rows, blocks) else _BLOCK
    require(_has_shape(scales, ceil_div(rows, height), blocks), "its scales fit no blocks of 128")
    return x.to(FLOAT32) * scales.view(x.shape, lambda row, k: (row // height, k // _BLOCK))


@lowers("_scaled_mm")
def scaled_mm(
    b: Builder,
    x: Array,
    y: Array,
    x_scale: Array,
    y_scale: Array,
    bias: Array | None = None,
    result_scale: Array | None = None,
    dtype: DType | None = None,
    fast_sums: bool = False,
) -> Array:
    result = dtype or x.dtype
    require(result.bits > 8, "the result is of 8 bits")
    require(x_scale.dtype is y_scale.dtype is FLOAT32, "its scales are for microscaling")
    scales = ((x_scale, (x.shape[0], 1)), (y_scale, (1, y.shape[1])))
    if all(scale.numel == 1 or scale.shape == shape for scale, shape in scales):
        product = matmul(b, x.to(FLOAT32), y.to(FLOAT32))
        for scale, _ in scales:
            product = product * (reshape(scale, ()) if scale.numel == 1 else scale)
    else:
        require(x_scale.ndim == y_scale.ndim == 2, "its scales fit no blocks of 128")
        columns = _block_scaled(_transposed(y), _transposed(y_scale))
        product = matmul(b, _block_scaled(x, x_scale), _transposed(columns))
    return (product if bias is None else product + bias.to(FLOAT32)).cast(result)


@lowers("_scaled_mm_v2")
def scaled_mm_by_recipe(
    b: Builder,
    x: Array,
    y: Array,
    x_scales: Sequence[Array],
    x_recipes: Sequence[int],
    x_swizzles: Sequence[int],
    y_scales: Sequence[Array],
    y_recipes: Sequence[int],
    y_swizzles: Sequence[int],
    bias: Array | None,
    dtype: DType | None,
    summed: Sequence[int] = (),
    fast_sums: bool = False,
) -> Array:
    is_plain = len(x_scales) == len(y_scales) == 1 and not any([*x_swizzles, *y_swizzles])
    require(is_plain and not summed, "it has several scales, swizzled ones or other dimensions")
    blocks = ceil_div(x.shape[1], _BLOCK)

    def by_rows(scale: Array, recipe: int) -> Array:
        if recipe == _BY_SQUARE:  # the depth comes first, and is padded
            return _transposed(narrow(scale, 0, 0, blocks))
        require(recipe in (_BY_TENSOR, _BY_ROW, _BY_RUN), "its scales are for microscaling")
        return scale if recipe == _BY_RUN else reshape(scale, (-1, 1))

    left, right = by_rows(x_scales[0], x_recipes[0]), by_rows(y_scales[0], y_recipes[0])
    return scaled_mm(b, x, y, left, _transposed(right), bias, None, dtype)


@lowers("_weight_int8pack_mm")
def weight_int8_mm(b: Builder, x: Array, weights: Array, scales: Array) -> Array:
    return matmul(b, x, _transposed(weights).to(x.dtype)) * scales.to(x.dtype)


def int4_mm(
    b: Builder,
    x: Array,
    level: Callable[[Array, Array], Array],
    scales: Array,
    zeros: Array,
    group: Size,
) -> Array:
    """`x` times weights that are `level(n, k) * scales[k // group, n] + zeros[k // group, n]`."""
    require(x.ndim == 2 and x.dtype.is_float, "it takes a matrix of floats")
    depth, width = x.shape[1], scales.shape[-1]
    fits = all(_has_shape(each, ceil_div(depth, group), width) for each in (scales, zeros))
    require(fits, "its scales and zeros are not one for each group")

    def weight(k: Array, n: Array) -> Array:
        scale, zero = (each[k // group, n].cast(x.dtype) for each in (scales, zeros))
        return level(n, k).cast(x.dtype) * scale + zero

    return matmul(b, x, define((depth, width), weight)).cast(x.dtype)
