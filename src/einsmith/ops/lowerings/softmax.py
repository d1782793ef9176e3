"""Softmax, its logarithm and their gradients."""

from __future__ import annotations

import math

import numpy as np

from einsmith.ir.dtypes import FLOAT32, FLOAT64, DType
from einsmith.ir.expr import ceil_div
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.types import widened
from einsmith.ops.views import pad, unsqueeze

_BLOCK = 2048
_LOWEST = {dtype: float(np.finfo(dtype.numpy).min) for dtype in (FLOAT32, FLOAT64)}


def _shifted(b: Builder, x: Array, dim: int, half_to_float: bool) -> Array:
    require(x.dtype.is_float, "softmax takes floats")
    require(b.device != "cpu" or not half_to_float, "the CPU has no half_to_float")
    return widened(x) - b.max(widened(x), dim, keepdim=True)


@lowers("_softmax")
def softmax(b: Builder, x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = call("exp", _shifted(b, x, dim, half_to_float))
    # A row's one reciprocal spares each element a division, which is slowest for a masked zero.
    shares = weights * (1 / b.sum(weights, dim, keepdim=True))
    return shares.to(FLOAT32 if half_to_float else x.dtype)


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


def long_row_statistics(b: Builder, x: Array) -> tuple[Array, Array]:
    """Each row's maximum, and its sum of `exp(x - maximum)`, from one read of a long row.

    A block of the row fits in registers. Its own two statistics are rescaled to the whole row's.
    """
    *rows, width = x.shape
    count = ceil_div(width, _BLOCK)
    padded = pad(x, [(0, count * _BLOCK - width)], -math.inf)
    blocks = padded.view((*rows, count, _BLOCK), lambda *at: (*at[:-2], at[-2] * _BLOCK + at[-1]))
    tops = b.max(blocks, -1)
    shifts = call("max", tops, _LOWEST[x.dtype])  # a block may be masked throughout
    totals = b.sum(call("exp", blocks - unsqueeze(shifts, -1)), -1)
    top = b.max(tops, -1, keepdim=True)
    return top, b.sum(totals * call("exp", tops - top), -1, keepdim=True)


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: Array, y: Array, dim: int, dtype: DType) -> Array:
    grad, y = widened(grad), widened(y)
    return (y * (grad - b.sum(grad * y, dim, keepdim=True))).to(dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: Array, y: Array, dim: int, dtype: DType) -> Array:
    grad, y = widened(grad), widened(y)
    return (grad - call("exp", y) * b.sum(grad, dim, keepdim=True)).to(dtype)
