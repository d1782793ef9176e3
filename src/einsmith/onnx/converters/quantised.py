"""Quantisation: by tensor, by axis and by block."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import FLOAT32, INT32, DType
from einsmith.ir.expr import Combine, Size
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.casts import converted
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.elements import OWN_ELEMENTS, OnnxType, element_of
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


def spread(c: NodeContext, given: OnnxTensor, x: OnnxTensor, axis: int, block: int = 0) -> Any:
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


def levels(steps: Array, zero: Array | None, to: OnnxType, saturate: bool = True) -> Array:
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
    to: OnnxType,
    within: DType,
    saturate: bool,
) -> Array:
    return levels(x.cast(within) / scale.cast(within), zero, to, saturate)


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
    scales, zeros = (each and spread(c, each, x, axis, block_size) for each in (scale, zero))
    within = within if within.is_float else FLOAT32
    return OnnxTensor(c.call(quantize, x, scales, zeros, to, within, bool(saturate)).content, to)


def centred(x: Array, zero: Array | None, dtype: DType) -> Array:
    return x.cast(dtype) if zero is None else x.cast(dtype) - zero.cast(dtype)


@elementwise_operator
def dequantize(b: Builder, x: Array, scale: Array, zero: Array | None, dtype: DType) -> Array:
    steps = centred(x, zero, INT32 if x.dtype is INT32 else FLOAT32).cast(dtype.computed)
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
    scales, zeros = (p and spread(c, p, x, axis, block_size) for p in (scale, unless_zero(zero)))
    return c.call(dequantize, x, scales, zeros, dtype)


@operator
def quantization_range(b: Builder, x: Array) -> tuple[Array, Array]:
    """The scale and the zero point of uint8 for a range that holds `x` and 0."""
    low, high = call("min", b.reduce(Combine.MIN, x), 0), call("max", b.max(x), 0)
    scale = where(low == high, 1, (high - low) / 255)
    return scale, levels(-low / scale, None, _UINT8)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(c: NodeContext, x: OnnxTensor) -> Any:
    scale, zero = c.call(quantization_range, x)
    return c.call(quantize, x, scale, zero, _UINT8, FLOAT32, True), scale, zero
