"""Tensors made from attributes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import INT64, DType
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.elements import element_of
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, define, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.views import along, unsqueeze

_LONGEST_LIST = 16
"""A longer range is an operation, so that a mask made of it is a function of the indices."""


@converts("Constant")
def constant(
    c: NodeContext,
    *,
    value: OnnxTensor | None = None,
    sparse_value: OnnxTensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> OnnxTensor:
    numbers = {np.float32: (value_float, value_floats), np.int64: (value_int, value_ints)}
    given = [np.array(x, kind) for kind, own in numbers.items() for x in own if x is not None]
    tensors = [*filter(None, (value, sparse_value)), *map(OnnxTensor.of, given)]
    require(len(tensors) == 1, "it needs exactly one value")
    return tensors[0]


@converts("ConstantOfShape")
def constant_of_shape(
    c: NodeContext, shape: OnnxTensor, *, value: OnnxTensor | None = None
) -> OnnxTensor:
    like, sizes = value or OnnxTensor.of(np.float32(0)), c.sizes(shape)
    require(like.number is not None, "its value is not one number")
    assert like.number is not None
    require(all(c.holds("le", 0, size) for size in sizes), "a size is negative")
    return c.full(sizes, like.number, like)


@converts("Shape")
def shape_of(c: NodeContext, x: OnnxTensor, *, start: int = 0, end: int | None = None) -> Any:
    return OnnxTensor.of_sizes(x.shape[start:end])


@converts("Size")
def size_of(c: NodeContext, x: OnnxTensor) -> OnnxTensor:
    return OnnxTensor.of_sizes(volume(x.shape))


@operator
def arange(b: Builder, start: Array, step: Array, length: Size) -> Array:
    wide = start.dtype.computed
    return define([length], lambda i: start.to(wide) + step.to(wide) * i.cast(wide)).cast(
        start.dtype
    )


@converts("Range")
def range_of(
    c: NodeContext, start: OnnxTensor, limit: OnnxTensor, step: OnnxTensor, *, stash_type: int = 1
) -> Any:
    if start.dtype.is_float:
        first, last, pace = map(c.real, (start, limit, step))
        require(pace != 0, "its step is 0")
        wide = start.dtype.computed.numpy.type
        length = max(math.ceil((wide(last) - wide(first)) / wide(pace)), 0)
        return c.apply(arange, c.scalar(start), c.scalar(step), length)
    begin, end, stride = c.size(start), c.size(limit), c.fixed(c.size(step))
    require(stride != 0, "its step is 0")
    count = -((begin - end) // stride)
    count = count if c.holds("le", 0, count) else 0
    if isinstance(count, int) and count <= _LONGEST_LIST:
        return OnnxTensor.of_sizes([begin + stride * at for at in range(count)], start.dtype)
    return c.call(index_range, begin, stride, count, start.dtype)


@operator
def index_range(b: Builder, start: Size, step: int, length: Size, dtype: DType) -> Array:
    return define([length], lambda i: i * step + start).cast(dtype)


@operator
def eye(b: Builder, shape: list[Size], k: int, dtype: DType) -> Array:
    return define(shape, lambda i, j: j - i == k).cast(dtype)


@converts("EyeLike")
def eye_like(c: NodeContext, x: OnnxTensor, *, k: int, dtype: int | None = None) -> Any:
    require(x.ndim == 2, "it takes a matrix")
    return c.call(eye, list(x.shape), k, element_of(dtype).dtype if dtype else x.dtype)


@operator
def one_hot(b: Builder, indices: Array, values: Array, depth: Size, axis: int) -> Array:
    index = unsqueeze(indices.cast(INT64), axis)
    places = along(define([depth], lambda i: i), axis, index.ndim)
    return where(where(index < 0, index + depth, index) == places, values[1], values[0])


@converts("OneHot")
def one_hot_of(
    c: NodeContext, indices: OnnxTensor, depth: OnnxTensor, values: OnnxTensor, *, axis: int
) -> Any:
    count = c.size(depth)
    require(c.same_shape(values.shape, [2]), "it needs two values")
    require(c.holds("le", 0, count), "its depth is negative")
    return c.call(one_hot, indices, values, count, axis_of(axis, indices.ndim + 1))
