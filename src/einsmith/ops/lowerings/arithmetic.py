"""Pointwise arithmetic, comparisons and logic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from einsmith.ir.dtypes import BOOL
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    call,
    is_tensor,
    known,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers_elementwise
from einsmith.ops.scalars import require_nonzero
from einsmith.ops.types import fitted, largest, promoted, result_type, rounded_to_common

_CHEAP_POWERS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)
"""Each gets a kernel of its own, with no `pow`. All other exponents share one."""
_BY_ZERO = "ZeroDivisionError: an integer is divided by zero"


def _scaled(x: Array, factor: Operand) -> Array:
    kind = as_array(factor).dtype
    require(x.dtype.is_float or not kind.is_float, "a float factor for integers")
    require(x.dtype is BOOL or kind is not BOOL, "a bool factor for numbers")
    if isinstance(factor, int) and factor == 1:
        return x
    return x * (as_array(factor).cast(BOOL) if x.dtype is BOOL else factor)


@lowers_elementwise("add.Tensor", "add.Scalar")
def add(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    x, y = promoted(b, x, y)
    return x + _scaled(y, alpha)


@lowers_elementwise("sub.Tensor", "sub.Scalar")
def sub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    require(BOOL not in (as_array(x).dtype, as_array(y).dtype), "bool cannot be subtracted")
    x, y = promoted(b, x, y)
    return x - _scaled(y, alpha)


@lowers_elementwise("rsub.Tensor", "rsub.Scalar")
def rsub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    return sub(b, y, x, alpha)


def _dividing(b: Builder, x: Operand, y: Operand) -> list[Array]:
    """ATen's CUDA kernels take a tensor's zero, so there a model may mask such results."""
    top, bottom = promoted(b, x, y)
    if bottom.dtype.is_integer and not is_tensor(y):
        require_nonzero(b, y, bottom.dtype, _BY_ZERO)
    elif bottom.dtype.is_integer and b.device == "cpu" and top.numel != 0:
        b.check(bottom != 0, _BY_ZERO)
    return [top, bottom]


@lowers_elementwise("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return call("/", *promoted(b, x, y, to_float=True))
    require(rounding_mode in ("floor", "trunc"), "there is no such rounding mode")
    x, y = _dividing(b, x, y)
    if rounding_mode == "floor":
        return x // y
    if x.dtype.is_float:
        return call("trunc", _rounded(x / y) if y.ndim else x / y)  # as ATen has it for a number
    return (x - call("fmod", x, y)) // y


def _rounded(x: Array) -> Array:
    """A narrow float without the extra digits that it is computed with."""
    return x.to(x.dtype.computed).cast(x.dtype)


@lowers_elementwise("floor_divide", "floor_divide.Scalar")
def floor_divide(b: Builder, x: Operand, y: Operand) -> Array:
    return div(b, x, y, "floor")


@lowers_elementwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(b: Builder, x: Operand, y: Operand) -> Array:
    return call("remainder", *map(_rounded, _dividing(b, x, y)))


@lowers_elementwise("fmod.Tensor", "fmod.Scalar")
def fmod(b: Builder, x: Operand, y: Operand) -> Array:
    return call("fmod", *map(_rounded, _dividing(b, x, y)))


@lowers_elementwise("pow.Tensor_Tensor", "pow.Scalar")
def power(b: Builder, x: Operand, y: Operand) -> Array:
    return call("pow", *promoted(b, x, y))


@lowers_elementwise("pow.Tensor_Scalar")
def scalar_power(b: Builder, x: Array, y: Operand) -> Array:
    base, exponent = x.cast(result_type(b, x, y)), known(y)
    require(base.dtype.is_float or exponent >= 0, "an integer to a negative power")
    return base ** (exponent if exponent in _CHEAP_POWERS else y)


def _binary(name: str, to_float: bool, b: Builder, x: Operand, y: Operand) -> Array:
    return call(name, *promoted(b, x, y, to_float=to_float))


for _function, _names in {
    "*": ("mul.Tensor", "mul.Scalar"),
    "max": ("maximum",),
    "min": ("minimum",),
    "&": ("bitwise_and.Tensor", "bitwise_and.Scalar", "bitwise_and.Scalar_Tensor"),
    "|": ("bitwise_or.Tensor", "bitwise_or.Scalar", "bitwise_or.Scalar_Tensor"),
    "^": ("bitwise_xor.Tensor", "bitwise_xor.Scalar", "bitwise_xor.Scalar_Tensor"),
    "<<": ("bitwise_left_shift.Tensor", "__lshift__.Tensor", "__lshift__.Scalar"),
    ">>": ("bitwise_right_shift.Tensor", "__rshift__.Tensor", "__rshift__.Scalar"),
}.items():
    lowers_elementwise(*_names)(partial(_binary, _function, False))
lowers_elementwise("atan2")(partial(_binary, "atan2", True))
lowers_elementwise("copysign.Tensor", "copysign.Scalar")(partial(_binary, "copysign", True))


@lowers_elementwise("hypot")
def hypot(b: Builder, x: Array, y: Array) -> Array:
    require(result_type(b, x, y).is_float, "it takes floats")
    return call("hypot", *promoted(b, x, y))


def _skipping_nan(name: str, b: Builder, x: Array, y: Array) -> Array:
    x, y = promoted(b, x, y)
    return where(call("isnan", x), y, where(call("isnan", y), x, call(name, x, y)))


for _name in ("min", "max"):
    lowers_elementwise(f"f{_name}")(partial(_skipping_nan, _name))


def _compare(relation: Callable[[Array, Array], Array], b: Builder, x: Array, y: Operand) -> Array:
    sides = rounded_to_common(b, x, y)
    # An element must equal its tensor's maximum, though only one of the two was stored.
    return relation(*((side.rounded() for side in sides) if is_tensor(y) else sides))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers_elementwise(f"{_name}.Tensor", f"{_name}.Scalar")(
        partial(_compare, getattr(operator, _name))
    )


def _logic(symbol: str, b: Builder, x: Array, y: Array) -> Array:
    return call(symbol, x.cast(BOOL), y.cast(BOOL))


for _name, _function in {"and": "&", "or": "|", "xor": "^"}.items():
    lowers_elementwise(f"logical_{_name}")(partial(_logic, _function))


@lowers_elementwise("logical_not")
def logical_not(b: Builder, x: Array) -> Array:
    return ~x.cast(BOOL)


@lowers_elementwise("where.self")
def choose(b: Builder, condition: Array, x: Operand, y: Operand) -> Array:
    require(condition.dtype is BOOL, "the condition is not bool")
    return where(condition, *rounded_to_common(b, x, y))


@lowers_elementwise("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(b: Builder, x: Array, mask: Array, value: Operand) -> Array:
    require(mask.dtype is BOOL and as_array(value).ndim == 0, "it takes a bool mask and a number")
    return where(mask, fitted(value, x.dtype), x)


@lowers_elementwise("clamp", "clamp.Tensor")
def clamp(b: Builder, x: Array, low: Operand | None = None, high: Operand | None = None) -> Array:
    limits = {name: at for name, at in (("max", low), ("min", high)) if at is not None}
    require(limits, "it has no limit")
    dtype = result_type(b, x, *limits.values())
    result = x.cast(dtype)
    for name, limit in limits.items():
        result = call(name, result, fitted(limit, dtype))
    return result


lowers_elementwise("clamp_min", "clamp_min.Tensor")(clamp)


@lowers_elementwise("clamp_max", "clamp_max.Tensor")
def clamp_max(b: Builder, x: Array, high: Operand) -> Array:
    return clamp(b, x, None, high)


@lowers_elementwise("lerp.Scalar", "lerp.Tensor")
def lerp(b: Builder, start: Array, end: Array, weight: Operand) -> Array:
    require(start.dtype.is_float and end.dtype is start.dtype, "it takes floats of one type")
    weight, gap = as_array(weight).to(start.dtype), end - start
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@lowers_elementwise("addcmul")
def addcmul(b: Builder, x: Array, y: Array, z: Array, value: Operand = 1) -> Array:
    x, y, z = promoted(b, x, y, z)
    require(x.dtype is not BOOL, "it takes no bool")
    return x + _scaled(y, value) * z


@lowers_elementwise("addcdiv")
def addcdiv(b: Builder, x: Array, y: Array, z: Array, value: Operand = 1) -> Array:
    require(y.dtype.is_float or z.dtype.is_float, "it does not divide integers")
    x, y, z = promoted(b, x, y, z)
    return x + _scaled(y, value) / z


@lowers_elementwise("nan_to_num")
def nan_to_num(
    b: Builder,
    x: Array,
    nan: float | None = None,
    high: float | None = None,
    low: float | None = None,
) -> Array:
    if not x.dtype.is_float:
        return x
    edge = largest(x.dtype)
    given = zip((nan, high, low), (0.0, edge, -edge), strict=True)
    for_nan, top, bottom = (b.number(usual if value is None else value) for value, usual in given)
    return where(x != x, for_nan, where(call("isinf", x), where(x > 0, top, bottom), x))
