"""Quantisation, and the products and convolutions of integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import FLOAT32, INT32, DType
from einsmith.ir.expr import Combine, Size
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.casts import converted
from einsmith.onnx.converters.convolution import convolved, filter_widths
from einsmith.onnx.converters.products import as_matrices, without_added_dimensions
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.converters.windows import AUTO_PADS, Steps, windows_over
from einsmith.onnx.elements import OWN_ELEMENTS, Element, element_of
from einsmith.onnx.registry import converts, elementwise_operator, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.views import replaced

_UINT8 = OWN_ELEMENTS[DType.UINT8]
Zero = OnnxTensor | None


@operator
def by_block(b: Builder, x: Array, dim: int, block: int, size: Size) -> Array:
    return x.view(replaced(x.shape, dim, size), lambda *at: replaced(at, dim, at[dim] // block))


def _spread(c: NodeContext, given: OnnxTensor, x: OnnxTensor, axis: int, block: int = 0) -> Any:
    """A scale or a zero point, so that it broadcasts over `x`."""
    if c.holds("eq", volume(given.shape), 1):
        return c.scalar(given)
    dim = axis_of(axis, x.ndim)
    if not block:
        require(c.same_shape(given.shape, [x.shape[dim]]), "its scales do not fit its axis")
        return c.reshape(given, [x.shape[dim], *[1] * (x.ndim - 1 - dim)])
    blocks = replaced(x.shape, dim, divided(x.shape[dim] + block - 1, block))
    require(block > 0 and c.same_shape(given.shape, blocks), "its scales do not fit its blocks")
    return c.call(by_block, given, dim, block, x.shape[dim])


def unless_zero(zero: Zero) -> Zero:
    """None for zero points that are known to be 0."""
    known = zero.content if zero and not zero.has_sizes else None
    return None if isinstance(known, np.ndarray) and not known.any() else zero


def _levels(steps: Array, zero: Array | None, to: Element, saturate: bool = True) -> Array:
    """From a value in units of the scale."""
    if to.dtype.is_float:
        return converted(steps if zero is None else steps + zero.cast(steps.dtype), to, saturate)
    nearest = call("round", steps.rounded()).to(steps.dtype.computed)
    nearest = nearest if zero is None else nearest + zero.cast(nearest.dtype)
    return call("clamp", nearest, *to.limits).cast(INT32).cast(to.dtype)


@elementwise_operator
def quantize(
    b: Builder,
    x: Array,
    scale: Array,
    zero: Array | None,
    to: Element,
    within: DType,
    saturate: bool,
) -> Array:
    return _levels(x.cast(within) / scale.cast(within), zero, to, saturate)


@converts("QuantizeLinear")
def quantize_linear(
    c: NodeContext,
    x: OnnxTensor,
    scale: OnnxTensor,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> OnnxTensor:
    to = element_of(output_dtype) if output_dtype else zero.element if zero else _UINT8
    require(not zero or zero.element == to, "its zero point is not of its output_dtype")
    require(to.bits <= 16 and to.dtype.kind != "bool", f"it cannot give the type {to}")
    within = element_of(precision).dtype if precision else scale.dtype
    zero = unless_zero(zero) if to.dtype.is_integer or not to.is_widened else zero
    scales, zeros = (each and _spread(c, each, x, axis, block_size) for each in (scale, zero))
    within = within if within.is_float else FLOAT32
    return OnnxTensor(c.call(quantize, x, scales, zeros, to, within, bool(saturate)).content, to)


def _centred(x: Array, zero: Array | None, dtype: DType) -> Array:
    return x.cast(dtype) if zero is None else x.cast(dtype) - zero.cast(dtype)


@elementwise_operator
def dequantize(b: Builder, x: Array, scale: Array, zero: Array | None, dtype: DType) -> Array:
    steps = _centred(x, zero, INT32 if x.dtype is INT32 else FLOAT32).cast(dtype.computed)
    return (steps * scale.cast(dtype.computed)).cast(dtype)


@converts("DequantizeLinear")
def dequantize_linear(
    c: NodeContext,
    x: OnnxTensor,
    scale: OnnxTensor,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    dtype = element_of(output_dtype).dtype if output_dtype else scale.dtype
    require(dtype.is_float, "its output_dtype is no float")
    scales, zeros = (p and _spread(c, p, x, axis, block_size) for p in (scale, unless_zero(zero)))
    return c.call(dequantize, x, scales, zeros, dtype)


@operator
def quantization_range(b: Builder, x: Array) -> tuple[Array, Array]:
    """The scale and the zero point of uint8 for a range that holds `x` and 0."""
    low, high = call("min", b.reduce(Combine.MIN, x), 0), call("max", b.max(x), 0)
    scale = where(low == high, 1, (high - low) / 255)
    return scale, _levels(-low / scale, None, _UINT8)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(c: NodeContext, x: OnnxTensor) -> Any:
    scale, zero = c.call(quantization_range, x)
    return c.call(quantize, x, scale, zero, _UINT8, FLOAT32, True), scale, zero


@elementwise_operator
def centre(b: Builder, x: Array, zero: Array | None, dtype: DType) -> Array:
    return _centred(x, zero, dtype)


@operator
def int_sum(b: Builder, x: Array, dim: int) -> Array:
    return b.sum(x.to(INT32), dim, keepdim=True)


@elementwise_operator
def without_zero_points(b: Builder, product: Array, depth: Size, *terms: Array | None) -> Array:
    """sum((x - p) * (y - q)) = sum(x * y) - p * sum(y) - q * (sum(x) - p * depth)"""
    p, column_sums, q, row_sums = (None if each is None else each.to(INT32) for each in terms)
    if p is not None and column_sums is not None:
        product = product - p * column_sums
    if q is not None and row_sums is not None:
        product = product - q * (
            row_sums if p is None else row_sums - p * b.number(depth).cast(INT32)
        )
    return product


def _by_row(c: NodeContext, given: OnnxTensor) -> OnnxTensor:
    if c.holds("eq", volume(given.shape), 1):
        return c.scalar(given)
    return c.unsqueeze(given, 1) if given.ndim == 1 else given


def _by_column(c: NodeContext, given: OnnxTensor) -> OnnxTensor:
    return c.scalar(given) if c.holds("eq", volume(given.shape), 1) else given


def integer_product(c: NodeContext, x: OnnxTensor, y: OnnxTensor, p: Zero, q: Zero) -> Any:
    """Of matrices. The zero points stay out of the sum, whose terms so keep their 8 bits."""
    p, q = unless_zero(p), unless_zero(q)
    product = c.call("_int_mm", x, y)
    if not p and not q:
        return product
    columns, rows = p and c.call(int_sum, y, -2), q and c.call(int_sum, x, -1)
    terms = p and _by_row(c, p), columns, q and _by_column(c, q), rows
    result = c.call(without_zero_points, product, x.shape[-1], *terms)
    require(c.same_shape(result.shape, product.shape), "its zero points do not fit")
    return result


@converts("MatMulInteger")
def matmul_integer(
    c: NodeContext, x: OnnxTensor, y: OnnxTensor, p: Zero = None, q: Zero = None
) -> Any:
    return without_added_dimensions(c, integer_product(c, *as_matrices(c, x, y), p, q), x, y)


@elementwise_operator
def requantize(
    b: Builder, total: Array, bias: Array | None, zero: Array, to: Element, *scales: Array
) -> Array:
    left, right, own = (each.cast(FLOAT32) for each in scales)
    total = total if bias is None else total + bias
    return _levels(total.cast(FLOAT32) * (left * right / own), zero, to)


@converts("QLinearMatMul")
def quantised_matmul(c: NodeContext, *inputs: OnnxTensor) -> Any:
    x, x_scale, p, y, y_scale, q, scale, zero = inputs
    left, right = as_matrices(c, x, y)
    if x.dtype.is_float or y.dtype.is_float:
        pairs = (left, _by_row(c, p)), (right, _by_column(c, q))
        total = c.call("bmm", *(c.call(centre, *pair, FLOAT32) for pair in pairs))
    else:
        total = integer_product(c, left, right, p, q)
    scales = _by_row(c, x_scale), _by_column(c, y_scale), c.scalar(scale)
    result = c.call(requantize, total, None, c.scalar(zero), zero.element, *scales)
    return without_added_dimensions(c, result, x, y)


@converts("ConvInteger", auto_pad=AUTO_PADS)
def conv_integer(
    c: NodeContext,
    x: OnnxTensor,
    filters: OnnxTensor,
    p: Zero = None,
    q: Zero = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    widths = filter_widths(c, filters, kernel_shape)
    windows = windows_over(c, x.shape, widths, strides, dilations, pads, auto_pad)
    p, q = unless_zero(p), unless_zero(q)
    image = c.call(centre, x, p and c.scalar(p), INT32)
    taps = c.call(centre, filters, q and _spread(c, q, filters, 0), INT32)
    return convolved(c, image, taps, None, windows, group)


@converts("QLinearConv", auto_pad=AUTO_PADS)
def quantised_conv(
    c: NodeContext,
    *inputs: OnnxTensor,
    auto_pad: str,
    group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    x, x_scale, p, filters, filter_scale, q, scale, zero, *rest = inputs
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    total = conv_integer(c, x, filters, p, q, auto_pad=auto_pad, group=group, **window)
    bias = next((_spread(c, each, total, 1) for each in rest if each), None)
    scales = c.scalar(x_scale), _spread(c, filter_scale, total, 1), c.scalar(scale)
    return c.call(requantize, total, bias, c.scalar(zero), zero.element, *scales)
