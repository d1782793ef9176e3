"""Activations, and dropout, which does nothing in inference."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith.onnx.context import NodeContext
from einsmith.onnx.registry import converts, elementwise_operator, implements
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings import activations

_APPROXIMATIONS = ("none", "tanh")


@implements("Gelu", approximate=_APPROXIMATIONS)
@elementwise_operator
def gelu(b: Builder, x: Array, *, approximate: str) -> Array:
    return activations.gelu(x, approximate)


@implements("Elu")
@elementwise_operator
def elu(b: Builder, x: Array, *, alpha: float) -> Array:
    return where(x < 0, alpha * call("expm1", x), x)


@implements("Celu")
@elementwise_operator
def celu(b: Builder, x: Array, *, alpha: float) -> Array:
    return call("max", x, 0) + call("min", alpha * call("expm1", x / alpha), 0)


@implements("Selu")
@elementwise_operator
def selu(b: Builder, x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * where(x > 0, x, alpha * call("expm1", x))


@implements("LeakyRelu")
@elementwise_operator
def leaky_relu(b: Builder, x: Array, *, alpha: float) -> Array:
    return where(x < 0, x * alpha, x)


@implements("PRelu")
@elementwise_operator
def prelu(b: Builder, x: Array, slope: Array) -> Array:
    return where(x < 0, x * slope, x)


@implements("ThresholdedRelu")
@elementwise_operator
def thresholded_relu(b: Builder, x: Array, *, alpha: float) -> Array:
    return where(x > alpha, x, 0)


@implements("HardSigmoid")
@elementwise_operator
def hardsigmoid(b: Builder, x: Array, *, alpha: float, beta: float) -> Array:
    return call("clamp", x * alpha + beta, 0, 1)


@implements("HardSwish")
@elementwise_operator
def hardswish(b: Builder, x: Array) -> Array:
    return x * call("clamp", x * (1 / 6) + 0.5, 0, 1)


@implements("Softplus")
@elementwise_operator
def softplus(b: Builder, x: Array) -> Array:
    return call("max", x, 0) + call("log1p", call("exp", -abs(x)))


@implements("Softsign")
@elementwise_operator
def softsign(b: Builder, x: Array) -> Array:
    return x / (1 + abs(x))


@implements("Mish")
@elementwise_operator
def mish(b: Builder, x: Array) -> Array:
    return activations.mish(x)


@implements("Swish")
@elementwise_operator
def swish(b: Builder, x: Array, *, alpha: float) -> Array:
    return x * call("sigmoid", x if alpha == 1 else x * alpha)


@implements("Shrink")
@elementwise_operator
def shrink(b: Builder, x: Array, *, bias: float, lambd: float) -> Array:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)).cast(x.dtype)


@converts("Dropout", is_test=(1,))
def dropout(
    c: NodeContext,
    x: OnnxTensor,
    ratio: OnnxTensor | None = None,
    training: OnnxTensor | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> Any:
    if training and c.real(training):
        require(ratio and c.real(ratio) == 0, "training_mode is not supported: it is random")
    like = x if c.opset < 10 else OnnxTensor.of(np.True_)
    return x, c.full(x.shape, True, like) if c.wants(1) else None
