"""Pointwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.operations import UNARY_MATH
from einsmith.onnx.context import NodeContext
from einsmith.onnx.registry import converts, elementwise_operator, implements, named_operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, where
from einsmith.ops.builder import Builder

_OF_FLOATS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp"),
    *("Expm1", "Floor", "Log", "Log1p", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)
assert {*map(str.lower, _OF_FLOATS)} <= UNARY_MATH


def _of_floats(name: str, x: Array) -> Array:
    return call(name, x) if x.dtype.is_float else call(name, x.cast(FLOAT64)).cast(x.dtype)


def quotient(x: Array, y: Array) -> Array:
    """That of integers is truncated."""
    if x.dtype.is_float:
        return x / y
    return x // y if x.dtype.kind == "uint" else (x - call("fmod", x, y)) // y


def _sign(x: Array) -> Array:
    if x.dtype.kind == "uint":
        return (x != 0).cast(x.dtype)
    return where(call("isnan", x), x, call("sign", x))


_FORMULAS: dict[str, Callable[..., Array]] = {
    **{name: partial(_of_floats, name.lower()) for name in _OF_FLOATS},
    "Abs": abs,
    "Add": partial(call, "+"),
    "And": partial(call, "&"),
    "BitwiseAnd": partial(call, "&"),
    "BitwiseNot": partial(call, "~"),
    "BitwiseOr": partial(call, "|"),
    "BitwiseXor": partial(call, "^"),
    "Div": quotient,
    "Equal": lambda x, y: x.rounded() == y.rounded(),
    "Greater": lambda x, y: x.rounded() > y.rounded(),
    "GreaterOrEqual": lambda x, y: x.rounded() >= y.rounded(),
    "IsNaN": partial(call, "isnan"),
    "Less": lambda x, y: x.rounded() < y.rounded(),
    "LessOrEqual": lambda x, y: x.rounded() <= y.rounded(),
    "Mul": partial(call, "*"),
    "Neg": partial(call, "-"),
    "Not": partial(call, "~"),
    "Or": partial(call, "|"),
    "Reciprocal": lambda x: 1 / x,
    "Relu": partial(call, "relu"),
    "Sign": _sign,
    "Sub": partial(call, "-"),
    "Where": where,
    "Xor": partial(call, "^"),
}


def _applied(formula: Callable[..., Array], b: Builder, *xs: Array) -> Array:
    return formula(*xs)


_EXTREMES: dict[str, Callable[..., Array]] = {
    "Max": partial(call, "max"),
    "Min": partial(call, "min"),
}
OPERATORS = {
    name: named_operator(name.lower(), partial(_applied, formula), elementwise=True)
    for name, formula in (_FORMULAS | _EXTREMES).items()
}
for _name in _FORMULAS:
    implements(_name)(OPERATORS[_name])


def _merged(name: str, c: NodeContext, *xs: OnnxTensor) -> OnnxTensor:
    return reduce(partial(c.apply, OPERATORS[name]), xs)


converts("Max")(partial(_merged, "Max"))
converts("Min")(partial(_merged, "Min"))
converts("Sum")(partial(_merged, "Add"))


@converts("Mean")
def mean(c: NodeContext, *xs: OnnxTensor) -> Any:
    return c.apply(OPERATORS["Div"], _merged("Add", c, *xs), c.full((), len(xs), xs[0]))


@implements("Pow")
@elementwise_operator
def power(b: Builder, x: Array, y: Array) -> Array:
    if x.dtype.is_integer and y.dtype.is_float:
        return call("pow", x.cast(FLOAT64), y.cast(FLOAT64)).cast(x.dtype)
    if x.dtype.is_integer:
        return call("pow", x, y.cast(x.dtype))
    wide = FLOAT64 if y.dtype is FLOAT64 else x.dtype.computed
    result = call("pow", x.to(wide), y.cast(wide))
    return result.cast(x.dtype) if wide is FLOAT64 else result.to(x.dtype)


@implements("Mod", fmod=(0, 1))
@elementwise_operator
def mod(b: Builder, x: Array, y: Array, *, fmod: int) -> Array:
    return call("fmod" if fmod else "remainder", x.rounded(), y.rounded())


@implements("BitShift", direction=("LEFT", "RIGHT"))
@elementwise_operator
def shift(b: Builder, x: Array, y: Array, *, direction: str) -> Array:
    return x << y if direction == "LEFT" else x >> y


@implements("IsInf")
@elementwise_operator
def isinf(b: Builder, x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    wide = x.rounded().to(x.dtype.computed)
    is_low, is_high = wide == -math.inf, wide == math.inf
    return is_low & bool(detect_negative) | is_high & bool(detect_positive)


@elementwise_operator
def clamp(b: Builder, x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else call("max", x, low)
    return x if high is None else call("min", x, high)


@converts("Clip")
def clip(
    c: NodeContext, x: OnnxTensor, low: OnnxTensor | None = None, high: OnnxTensor | None = None
) -> Any:
    return c.apply(clamp, x, low and c.scalar(low), high and c.scalar(high))
