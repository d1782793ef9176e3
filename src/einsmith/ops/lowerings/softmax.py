"""Softmax, its logarithm and their gradients."""

from __future__ import annotations

import math

from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.types import widened


def _shifted(b: Builder, x: Array, dim: int, half_to_float: bool) -> Array:
    require(x.dtype.is_float, "softmax takes floats")
    require(b.device != "cpu" or not half_to_float, "the CPU has no half_to_float")
    return widened(x) - b.max(widened(x), dim, keepdim=True)


@lowers("_softmax")
def softmax(b: Builder, x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = call("exp", _shifted(b, x, dim, half_to_float))
    return (weights / b.sum(weights, dim, keepdim=True)).to(FLOAT32 if half_to_float else x.dtype)


@lowers("_safe_softmax")
def safe_softmax(b: Builder, x: Array, dim: int, dtype: DType | None = None) -> Array:
    """A row that is masked throughout gives zeros."""
    x = x.cast(dtype or x.dtype)
    top = b.max(widened(x), dim, keepdim=True)
    weights = call("exp", widened(x) - top)
    return where(top == -math.inf, 0, weights / b.sum(weights, dim, keepdim=True)).to(x.dtype)


@lowers("_log_softmax")
def log_softmax(b: Builder, x: Array, dim: int, half_to_float: bool = False) -> Array:
    shifted = _shifted(b, x, dim, half_to_float)
    total = b.sum(call("exp", shifted), dim, keepdim=True)
    return (shifted - call("log", total)).to(FLOAT32 if half_to_float else x.dtype)


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: Array, y: Array, dim: int, dtype: DType) -> Array:
    grad, y = widened(grad), widened(y)
    return (y * (grad - b.sum(grad * y, dim, keepdim=True))).to(dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: Array, y: Array, dim: int, dtype: DType) -> Array:
    grad, y = widened(grad), widened(y)
    return (grad - call("exp", y) * b.sum(grad, dim, keepdim=True)).to(dtype)
