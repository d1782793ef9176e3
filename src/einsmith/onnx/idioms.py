"""Better forms for what exporters write out. The planner fuses these chains either way.

    x / sqrt(variance)                    ->   x * rsqrt(variance), one root and no division a row
    erf(x / c),  (q @ k) / c              ->   a product with 1 / c
    (q * c) @ (k * c)                     ->   (q @ k) * c**2, so that q, k and v are made alike
    where(isnan(p), 0, p), p = softmax    ->   a test of each row's sum, so that attention fuses
    log(sum(exp(x - max(x))))             ->   the same by log1p, as LogSoftmax has it

Each looks back from the chain's last node. Those that it passes over stay only if they are read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import DType
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.arithmetic import OPERATORS
from einsmith.onnx.converters.norms import log_total
from einsmith.onnx.converters.products import matmul
from einsmith.onnx.converters.shapes import reshape
from einsmith.onnx.qdq import quantised_convolution, quantised_product, quantised_result
from einsmith.onnx.registry import elementwise_operator, operator
from einsmith.onnx.rounded_sizes import rounded_size
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, where
from einsmith.ops.builder import Builder
from einsmith.ops.types import widened

_TAME = 2.0**14
"""A divisor and its reciprocal are normal numbers of every float type of 16 bits or more."""


@elementwise_operator
def scale(b: Builder, x: Array, factor: float) -> Array:
    return x * factor


@elementwise_operator
def rsqrt(b: Builder, x: Array) -> Array:
    return call("rsqrt", x)


@operator
def safe_softmax(b: Builder, x: Array, dim: int) -> Array:
    """A row of a softmax is NaN throughout or nowhere, and its sum says which."""
    weights = call("exp", widened(x) - b.max(widened(x), dim, keepdim=True))
    total = b.sum(weights, dim, keepdim=True)
    return where(total > 0, weights / total, 0).to(x.dtype)


@operator
def log_sum_exp(b: Builder, gaps: Array, dims: list[int]) -> Array:
    return log_total(b, widened(gaps), dims, keepdim=True).to(gaps.dtype)


def _by_reciprocal(c: NodeContext, x: OnnxTensor, y: OnnxTensor) -> Any:
    divisor = y.number
    if divisor is None or y.is_weight or y.ndim > x.ndim or not x.dtype.is_float:
        return None
    return c.call(scale, x, 1 / divisor) if 1 / _TAME <= abs(divisor) <= _TAME else None


def _quotient(c: NodeContext, x: OnnxTensor, y: OnnxTensor) -> Any:
    root = y.made_by("Sqrt")
    if root and y.dtype.bits >= 32 and x.ndim and volume(y.shape) != volume(x.shape):
        return c.apply(OPERATORS["Mul"], x, c.apply(rsqrt, *root.inputs))
    return _by_reciprocal(c, x, y) if x.made_by("MatMul") else None


def _unscaled(x: OnnxTensor) -> tuple[OnnxTensor, float]:
    product = x.made_by("Mul")
    own, factor = product.inputs if product else (x, x)
    number = factor.number if product and own.shape == x.shape and not factor.is_weight else None
    return (own, number) if number and 1 / _TAME <= number <= 1 else (x, 1)


def _product(c: NodeContext, x: OnnxTensor, y: OnnxTensor) -> Any:
    """float16 keeps the exporter's form, which is there to stay within its range."""
    (left, p), (right, q) = _unscaled(x), _unscaled(y)
    if 1 in (p, q) or x.dtype not in (DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64):
        return quantised_product(c, x, y)
    return c.call(scale, matmul(c, left, right), p * q)


def _reshape(c: NodeContext, y: OnnxTensor, shape: OnnxTensor, **attributes: Any) -> Any:
    """Keys are transposed with their batch and heads merged, which would take a copy."""
    turn = y.made_by("Transpose")
    merge = turn and turn.attributes.get("perm") == [0, 2, 1] and turn.inputs[0].made_by("Reshape")
    if not merge or merge.inputs[0].shape[-2:] != y.shape[:0:-1]:
        return None
    moved, result = c.move(merge.inputs[0], -1, -2), reshape(c, y, shape, **attributes)
    return moved if moved.shape == result.shape else result


def _erf(c: NodeContext, x: OnnxTensor) -> Any:
    quotient = x.made_by("Div")
    product = quotient and _by_reciprocal(c, *quotient.inputs)
    return product and c.call(OPERATORS["Erf"], product)


def _choice(c: NodeContext, condition: OnnxTensor, chosen: OnnxTensor, x: OnnxTensor) -> Any:
    test, softmax = condition.made_by("IsNaN"), x.made_by("Softmax")
    is_zero = (
        isinstance(chosen.content, np.ndarray) and chosen.number == 0 and chosen.ndim <= x.ndim
    )
    if not (test and softmax and is_zero and test.inputs[0] is x):
        return None
    dim = axis_of(softmax.attributes["axis"], x.ndim)
    return c.call(safe_softmax, softmax.inputs[0], dim) if dim == x.ndim - 1 else None


def _log(c: NodeContext, total: OnnxTensor) -> Any:
    summed = total.made_by("ReduceSum")
    power = summed and summed.inputs[0].made_by("Exp")
    difference = power and power.inputs[0].made_by("Sub")
    if not (summed and power and difference and difference.inputs[1].made_by("ReduceMax")):
        return None
    gaps = power.inputs[0]
    if total.ndim != gaps.ndim:
        return None
    dims = [dim for dim, size in enumerate(gaps.shape) if size != total.shape[dim]]
    return c.call(log_sum_exp, gaps, dims) if dims else None


_IDIOMS: Mapping[str, Callable[..., Any]] = {
    "Cast": rounded_size,
    "Conv": quantised_convolution,
    "Gemm": quantised_product,
    "Div": _quotient,
    "Erf": _erf,
    "Log": _log,
    "QuantizeLinear": quantised_result,
    "Reshape": _reshape,
    "MatMul": _product,
    "Where": _choice,
}


def rewritten(
    c: NodeContext, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> OnnxTensor | None:
    return _IDIOMS[op](c, *inputs, **attributes) if op in _IDIOMS else None
