"""A layer between `DequantizeLinear` nodes runs in integers, where the device multiplies int8.

    Conv(DQ(x, s, p), DQ(w, t, q), bias)   ->   ConvInteger(x, w, p, q) * (s * t) + bias

The sum is then exact. The `QuantizeLinear` that follows joins the same kernel's epilogue, where it
multiplies by the reciprocal of its scale.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import FLOAT32
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.convolution import filter_widths
from einsmith.onnx.converters.integers import (
    Quantised,
    has_integer_unit,
    integer_convolution,
    integer_product,
)
from einsmith.onnx.converters.quantised import Zero, levels, spread, unless_zero
from einsmith.onnx.converters.windows import Steps, windows_over
from einsmith.onnx.elements import OnnxType
from einsmith.onnx.registry import elementwise_operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, require
from einsmith.ops.builder import Builder

_LAYERS = ("Conv", "MatMul", "Gemm", "Add")
_TAME = 2.0**100
_DEEPEST = 2**31 // 255**2
"""int32 holds every sum of so many products."""


class _Dequantised(NamedTuple):
    levels: Quantised
    scale: OnnxTensor


@elementwise_operator
def rescale(b: Builder, total: Array, s: Array, t: Array, bias: Array | None) -> Array:
    y = total.cast(FLOAT32) * (s * t)
    return y if bias is None else y + bias


def _source(x: OnnxTensor, dim: int | None) -> _Dequantised | None:
    """Of 8-bit integers, with one scale or with one for each index of `dim`."""
    origin = x.made_by("DequantizeLinear")
    if not origin or x.dtype is not FLOAT32 or origin.attributes.get("block_size"):
        return None
    values, scale, zero, *_ = *origin.inputs, None
    is_even = all(volume(each.shape) == 1 for each in (scale, zero) if each)
    is_along = x.ndim and origin.attributes.get("axis", 1) % x.ndim == dim
    is_small = values.dtype.is_integer and values.dtype.bits == 8 and scale.dtype is FLOAT32
    return (
        _Dequantised(Quantised(values, zero), scale) if is_small and (is_even or is_along) else None
    )


def _sources(c: NodeContext, x: OnnxTensor, w: OnnxTensor, dim: int) -> Any:
    """`w` is weights, with the result's channels along `dim`."""
    left, right = _source(x, None), _source(w, dim)
    if not (left and right and has_integer_unit(c) and min(x.ndim, w.ndim) > 1):
        return None
    is_weights = c.graph.builder.is_constant(c.graph.view(w)) and 0 not in w.shape
    return (left, right) if is_weights and volume(w.shape) // w.shape[dim] <= _DEEPEST else None


def _rescaled(
    c: NodeContext, total: OnnxTensor, found: Any, dim: int, bias: OnnxTensor | None
) -> Any:
    left, right = found
    y = c.call(rescale, total, c.scalar(left.scale), spread(c, right.scale, total, dim), bias)
    require(c.same_shape(y.shape, total.shape), "its bias does not fit")
    return y


def quantised_product(
    c: NodeContext,
    x: OnnxTensor,
    w: OnnxTensor,
    bias: OnnxTensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    """For `MatMul` and `Gemm`. None where the operands are otherwise."""
    is_plain = w.ndim == 2 and alpha == beta == 1 and not transA
    if not is_plain or not (found := _sources(c, x, w, 0 if transB else 1)):
        return None
    values, zero = found[1].levels
    right = Quantised(c.move(values, 0, 1) if transB else values, zero)
    return _rescaled(c, integer_product(c, found[0].levels, right), found, -1, bias)


def quantised_convolution(
    c: NodeContext,
    x: OnnxTensor,
    w: OnnxTensor,
    bias: OnnxTensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    if group != 1 or not (found := _sources(c, x, w, 0)):
        return None
    widths = filter_widths(c, w, kernel_shape)
    windows = windows_over(c, x.shape, widths, strides, dilations, pads, auto_pad)
    total = integer_convolution(c, found[0].levels, found[1].levels, windows, group)
    return _rescaled(c, total, found, 1, bias and spread(c, bias, total, 1))


@elementwise_operator
def quantize_by_product(
    b: Builder, x: Array, factor: Array, zero: Array | None, to: OnnxType
) -> Array:
    return levels(x * factor, zero, to)


def quantised_result(
    c: NodeContext, y: OnnxTensor, scale: OnnxTensor, zero: Zero = None, **options: int
) -> Any:
    """For `QuantizeLinear`. A layer's result has been rounded already, so no tie is exact."""
    relu = y.made_by("Relu")
    layer = (relu.inputs[0] if relu else y).origin
    if not layer or layer.op not in _LAYERS or not (zero and zero.dtype.is_integer):
        return None
    is_plain = y.dtype is scale.dtype is FLOAT32 and zero.number is not None
    is_plain &= not options.get("precision") and options.get("output_dtype", 0) in (
        0,
        zero.element.number,
    )
    is_quantised = all(x.made_by("DequantizeLinear") for x in layer.inputs[:2])
    if not (is_plain and is_quantised and scale.number and 1 / _TAME < scale.number < _TAME):
        return None
    factor, own = OnnxTensor.of(np.float32(1 / scale.number)), unless_zero(c.scalar(zero))
    return zero.holding(c.call(quantize_by_product, y, factor, own, zero.element).content)
