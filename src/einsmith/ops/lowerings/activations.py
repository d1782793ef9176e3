"""Activation functions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from einsmith.ir.dtypes import BOOL
from einsmith.language.activations import GELU_CUBIC, GELU_SLOPE
from einsmith.ops.array import (
    Array,
    Operand,
    call,
    full,
    is_tensor,
    known,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.arithmetic import clamp
from einsmith.ops.registry import lowers, lowers_elementwise
from einsmith.ops.types import fitted, promoted, widened
from einsmith.ops.views import concatenate, dimension, narrow


def _of_floats(name: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Registers a formula whose tensors are floats of one type, and which needs no builder."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        @lowers_elementwise(name)
        def lowering(b: Builder, *args: Any, **kwargs: Any) -> Array:
            tensors = list(filter(is_tensor, args))
            require(all(x.dtype.is_float for x in tensors), "it takes floats")
            common = iter(promoted(b, *tensors))
            return formula(*(next(common) if is_tensor(x) else x for x in args), **kwargs)

        return formula

    return register


def _normal_share(x: Array) -> Array:
    """By `erf`, as in ATen: `normcdf` is more exact in the tail, and many times slower."""
    return 0.5 + 0.5 * call("erf", x * math.sqrt(0.5))


def _gelu_tanh(x: Array, approximate: str) -> Array:
    require(approximate == "tanh", "there is no such approximation")
    return call("tanh", GELU_SLOPE * (x + GELU_CUBIC * x * x * x))


@_of_floats("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "none":
        return x * _normal_share(x)
    return 0.5 * x * (1 + _gelu_tanh(x, approximate))


@_of_floats("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str = "none") -> Array:
    if approximate == "none":
        density = call("exp", -0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return grad * (_normal_share(x) + x * density)
    tanh, inner = _gelu_tanh(x, approximate), GELU_SLOPE * (1 + 3 * GELU_CUBIC * x * x)
    return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner)


@_of_floats("silu")
def silu(x: Array) -> Array:
    return call("silu", x)


@_of_floats("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    gate = call("sigmoid", x)
    return grad * gate * (1 + x * (1 - gate))


@_of_floats("sigmoid_backward")
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * (1 - y) * y


@_of_floats("tanh_backward")
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * (1 - y * y)


@_of_floats("elu")
def elu(x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Array:
    return where(x > 0, x, call("expm1", x * input_scale) * alpha) * scale


@_of_floats("elu_backward")
def elu_backward(
    grad: Array, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Array
) -> Array:
    require(not is_result or known(alpha) >= 0, "the result does not tell the input's sign")
    depth = call("*", alpha, scale)
    curve = x + depth if is_result else call("exp", x * input_scale) * depth
    return where(x <= 0, grad * input_scale * curve, grad * scale)


@_of_floats("leaky_relu")
def leaky_relu(x: Array, slope: Operand = 0.01) -> Array:
    return where(x > 0, x, x * slope)


@_of_floats("leaky_relu_backward")
def leaky_relu_backward(grad: Array, x: Array, slope: Operand, is_result: bool) -> Array:
    require(not is_result or known(slope) >= 0, "the result does not tell the input's sign")
    return where(x > 0, grad, grad * slope)


@_of_floats("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return call("clamp", x + 3, 0, 6) / 6


@_of_floats("hardsigmoid_backward")
def hardsigmoid_backward(grad: Array, x: Array) -> Array:
    return where(abs(x) < 3, grad / 6, 0)


@_of_floats("hardswish")
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@_of_floats("hardswish_backward")
def hardswish_backward(grad: Array, x: Array) -> Array:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


@lowers_elementwise("hardtanh")
def hardtanh(b: Builder, x: Array, low: Operand = -1, high: Operand = 1) -> Array:
    require(x.dtype is not BOOL, "it takes no bool")
    return clamp(b, x, fitted(low, x.dtype), fitted(high, x.dtype))


@_of_floats("hardtanh_backward")
def hardtanh_backward(grad: Array, x: Array, low: Operand, high: Operand) -> Array:
    return where((widened(x) <= low) | (widened(x) >= high), 0, grad)


@_of_floats("softplus")
def softplus(x: Array, beta: Operand = 1, limit: Operand = 20) -> Array:
    if known(beta) == 1:
        return where(widened(x) > known(limit), x, call("log1p", call("exp", x)))
    return where(widened(x) * beta > limit, x, call("log1p", call("exp", x * beta)) / beta)


@_of_floats("mish")
def mish(x: Array) -> Array:
    return x * call("tanh", softplus(x))


@_of_floats("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: Operand, limit: Operand) -> Array:
    return where(widened(x) * beta > limit, grad, grad * call("sigmoid", x * beta))


@lowers_elementwise("threshold")
def threshold(b: Builder, x: Array, limit: Operand, value: Operand) -> Array:
    require(x.dtype is not BOOL, "it takes no bool")
    return where(_at_most(b, x, limit), fitted(value, x.dtype), x)


@lowers_elementwise("threshold_backward")
def threshold_backward(b: Builder, grad: Array, x: Array, limit: Operand) -> Array:
    grad, x = promoted(b, grad, x)
    return where(_at_most(b, x, limit), 0, grad)


def _at_most(b: Builder, x: Array, limit: Operand) -> Array:
    dtype = x.dtype.computed if b.device == "cpu" else x.dtype
    return x.to(dtype) <= fitted(limit, dtype)


@lowers("log_sigmoid_forward")
def log_sigmoid(b: Builder, x: Array) -> tuple[Array, Array]:
    """ATen's CPU kernel of the gradient reads the second result."""
    require(x.dtype.is_float, "it takes floats")
    tail = call("exp", -abs(x))
    buffer = tail if b.device == "cpu" else full([0], 0, x.dtype)
    return call("min", x, 0) - call("log1p", tail), buffer


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(b: Builder, grad: Array, x: Array, buffer: Array) -> Array:
    return grad * call("sigmoid", -x)


def _halves(x: Array, dim: int) -> tuple[Array, Array]:
    require(x.dtype.is_float and x.ndim, "it takes a tensor of floats")
    half = x.shape[dim] // 2
    return narrow(x, dim, 0, half), call("sigmoid", narrow(x, dim, half, half))


@lowers("glu")
def glu(b: Builder, x: Array, dim: int = -1) -> Array:
    value, gate = _halves(x, dim)
    return value * gate


@lowers("glu_backward")
def glu_backward(b: Builder, grad: Array, x: Array, dim: int) -> Array:
    value, gate = _halves(x, dim)
    return concatenate([grad * gate, grad * value * gate * (1 - gate)], dimension(dim, x.ndim))
