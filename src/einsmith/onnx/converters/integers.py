"""Products and convolutions of quantised tensors, on the matrix unit's int8.

    sum((x - p) * (y - q))  =  sum(x * y) - p * sum(y) - q * (sum(x) - p * depth)

So the zero points stay out of the long sum, whose terms keep their 8 bits. The sums of weights are
constants. uint8 becomes int8 by taking 128 from both the values and their zero point.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import FLOAT32, INT32, DType
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.convolution import convolved, filter_widths
from einsmith.onnx.converters.products import as_matrices, without_added_dimensions
from einsmith.onnx.converters.quantised import Zero, centred, levels, spread, unless_zero
from einsmith.onnx.converters.shapes import pad
from einsmith.onnx.converters.windows import AUTO_PADS, SlidingWindow, Steps, windows_over
from einsmith.onnx.elements import OnnxType
from einsmith.onnx.registry import converts, elementwise_operator, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, require
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings import convolution as library

_EXACT_DEPTH = 2**24 // 255**2
"""float32 holds every sum of so many products of 8-bit levels."""


class Quantised(NamedTuple):
    values: OnnxTensor
    zero: Zero


def has_integer_unit(c: NodeContext) -> bool:
    return DType.INT8 in c.graph.builder.matrix_types


@elementwise_operator
def to_int8(b: Builder, x: Array) -> Array:
    return (x ^ 128).cast(DType.INT8)


def _signed(c: NodeContext, x: Quantised) -> Quantised:
    if x.values.dtype is DType.INT8:
        return Quantised(x.values, unless_zero(x.zero))
    zero = x.zero or OnnxTensor.of(np.uint8(0))
    if zero.small is None:
        return Quantised(c.call(to_int8, x.values), c.call(to_int8, zero))
    moved = OnnxTensor.of((zero.small ^ np.uint8(128)).astype(np.int8))
    return Quantised(c.call(to_int8, x.values), unless_zero(moved))


@elementwise_operator
def centre(b: Builder, x: Array, zero: Array | None, dtype: DType) -> Array:
    return centred(x, zero, dtype)


@operator
def int_sum(b: Builder, x: Array, dims: Sequence[int]) -> Array:
    return b.sum(x.to(INT32), dims, keepdim=True)


@operator
def convolution(b: Builder, x: Array, filters: Array, *rest: Any) -> Array:
    """The library's, with sums of 32 bits. It keeps the name, by which layouts are chosen."""
    return library.convolution(b, x.to(INT32), filters.to(INT32), *rest)


@elementwise_operator
def offset(b: Builder, total: Array, depth: Size, *terms: Array | None) -> Array:
    p, y_sums, q, x_sums = (None if each is None else each.to(INT32) for each in terms)
    if p is not None and y_sums is not None:
        total = total - p * y_sums
    if q is not None and x_sums is not None:
        total = total - q * (x_sums if p is None else x_sums - p * b.number(depth).cast(INT32))
    return total


def _by_row(c: NodeContext, given: OnnxTensor) -> OnnxTensor:
    if c.holds("eq", volume(given.shape), 1):
        return c.scalar(given)
    return c.unsqueeze(given, 1) if given.ndim == 1 else given


def _by_column(c: NodeContext, given: OnnxTensor) -> OnnxTensor:
    return c.scalar(given) if c.holds("eq", volume(given.shape), 1) else given


def integer_product(c: NodeContext, left: Quantised, right: Quantised) -> Any:
    """Of matrices, in int32."""
    (x, p), (y, q) = _signed(c, left), _signed(c, right)
    total = c.call("_int_mm", x, y)
    if not p and not q:
        return total
    y_sums, x_sums = p and c.call(int_sum, y, [-2]), q and c.call(int_sum, x, [-1])
    terms = p and _by_row(c, p), y_sums, q and _by_column(c, q), x_sums
    result = c.call(offset, total, x.shape[-1], *terms)
    require(c.same_shape(result.shape, total.shape), "its zero points do not fit")
    return result


def integer_convolution(
    c: NodeContext, image: Quantised, taps: Quantised, windows: Sequence[SlidingWindow], group: int
) -> Any:
    """In int32. The image is padded with its zero point."""
    depth = c.fixed(volume(taps.values.shape[1:]))
    (x, p), (w, q) = _signed(c, image), _signed(c, taps)
    is_shallow = depth <= _EXACT_DEPTH
    if (group > 1 and (q or is_shallow)) or not has_integer_unit(c):
        dtype = FLOAT32 if is_shallow else INT32
        x = c.call(centre, image.values, image.zero and c.scalar(image.zero), dtype)
        w = c.call(centre, taps.values, taps.zero and spread(c, taps.zero, w, 0), dtype)
        return c.call("_to_copy", convolved(c, x, w, None, windows, group), INT32)
    p, widths = p and c.scalar(p), [(window.before, window.after) for window in windows]
    if p and any(map(any, widths)):
        x = c.call(pad, x, p, [(0, 0), (0, 0), *widths], "constant")
        windows = [window._replace(before=0, after=0) for window in windows]
    total = convolved(c, x, w, None, windows, group, convolution)
    if not p and not q:
        return total
    w_sums = p and c.move(c.call(int_sum, w, [*range(1, w.ndim)]), 0, 1)
    x_sums = q and convolved(c, x, c.full((1, *w.shape[1:]), 1, w), None, windows, 1, convolution)
    return c.call(offset, total, depth, p, w_sums, q and spread(c, q, total, 1), x_sums)


@converts("MatMulInteger")
def matmul_integer(
    c: NodeContext, x: OnnxTensor, y: OnnxTensor, p: Zero = None, q: Zero = None
) -> Any:
    operands = map(Quantised, as_matrices(c, x, y), (p, q))
    return without_added_dimensions(c, integer_product(c, *operands), x, y)


@elementwise_operator
def requantize(
    b: Builder, total: Array, bias: Array | None, zero: Array, to: OnnxType, *scales: Array
) -> Array:
    left, right, own = (each.cast(FLOAT32) for each in scales)
    total = total if bias is None else total + bias
    return levels(total.cast(FLOAT32) * (left * right / own), zero, to)


@converts("QLinearMatMul")
def quantised_matmul(c: NodeContext, *inputs: OnnxTensor) -> Any:
    x, x_scale, p, y, y_scale, q, scale, zero = inputs
    left, right = as_matrices(c, x, y)
    if x.dtype.is_float or y.dtype.is_float:
        pairs = (left, _by_row(c, p)), (right, _by_column(c, q))
        total = c.call("bmm", *(c.call(centre, *pair, FLOAT32) for pair in pairs))
    else:
        total = integer_product(c, Quantised(left, p), Quantised(right, q))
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
    return integer_convolution(c, Quantised(x, p), Quantised(filters, q), windows, group)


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
    widths = filter_widths(c, filters, kernel_shape)
    windows = windows_over(c, x.shape, widths, strides, dilations, pads, auto_pad)
    total = integer_convolution(c, Quantised(x, p), Quantised(filters, q), windows, group)
    bias = next((spread(c, each, total, 1) for each in rest if each), None)
    scales = c.scalar(x_scale), spread(c, filter_scale, total, 1), c.scalar(scale)
    return c.call(requantize, total, bias, c.scalar(zero), zero.element, *scales)
