"""Conversions between types."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from einsmith.ir.build import promote
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Apply
from einsmith.language.values import Value
from einsmith.onnx.context import NodeContext
from einsmith.onnx.elements import OnnxType, element_of
from einsmith.onnx.registry import converts, elementwise_operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, elementwise, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.types import largest

_ROUND_MODES = ("up", "down", "nearest")
_MANTISSA, _INFINITY = 23, 255
"""Of float32: the number of bits, and the exponent's field."""


def reinterpreted(x: Array, dtype: DType) -> Array:
    def bits(value: Value) -> Value:
        return Value(Apply("bitcast", (promote(value.expr, x.dtype),), dtype))

    return x if x.dtype is dtype else elementwise(bits, x)


def _power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """As float8e8m0, whose least value is the float32 subnormal with only its top bit set."""
    bits = reinterpreted(abs(x.cast(FLOAT32)), INT32)
    step, least = 1 << _MANTISSA, 1 << _MANTISSA - 1
    carry = {"up": step - 1, "nearest": step // 2, "down": 0}[round_mode]
    exponent = (call("min", bits, (_INFINITY - 1) * step + step - 1) + carry) >> _MANTISSA
    last_low = {"up": least, "nearest": least + least // 2 - 1, "down": step - 1}[round_mode]
    power = where(bits <= last_low, least, call("min", exponent, _INFINITY - 1) << _MANTISSA)
    is_nan = bits > _INFINITY * step
    if not saturate:
        is_nan = (bits >= _INFINITY * step) | (exponent == _INFINITY) | (bits < least)
    return where(is_nan, math.nan, reinterpreted(power, FLOAT32))


def _minifloat(x: Array, to: OnnxType) -> Array:
    """Rounds to a float of 4 or 6 bits, which has no infinity and no NaN."""
    info = ml_dtypes.finfo(to.numpy)
    wide = x.cast(FLOAT64 if x.dtype is FLOAT64 else FLOAT32)
    size = call("min", abs(wide), float(info.max))
    gap: Any = 2.0 ** (info.minexp - info.nmant)
    for exponent in range(info.minexp + 1, info.maxexp):
        gap = where(size >= 2.0**exponent, 2.0 ** (exponent - info.nmant), gap)
    nearest = call("copysign", call("round", size / gap) * gap, wide)
    return where(call("isnan", wide), -0.0, nearest).cast(to.dtype)


def converted(x: Array, to: OnnxType, saturate: bool = True, round_mode: str = "up") -> Array:
    dtype = to.dtype
    if to.is_widened and dtype.is_integer:
        low, high = to.limits
        if x.dtype.is_float:  # ONNX leaves one that does not fit undefined, and ml_dtypes gives 0
            whole = call("trunc", x)
            return where((whole >= low) & (whole <= high), whole, 0).cast(dtype)
        return (((x.cast(INT64 if x.dtype.bits > 32 else INT32) - low) & (high - low)) + low).cast(
            dtype
        )
    if to.is_widened:
        return _power_of_two(x, saturate, round_mode) if to.bits == 8 else _minifloat(x, to)
    if x.dtype.is_narrow_float:
        x = x.rounded().to(FLOAT32)
    if dtype.is_float and dtype.bits == 8 and saturate:
        x = call(
            "clamp", x if x.dtype.is_float else x.cast(FLOAT32), -largest(dtype), largest(dtype)
        )
    return x.cast(dtype)


@elementwise_operator
def cast(b: Builder, x: Array, to: OnnxType, saturate: bool, round_mode: str) -> Array:
    return converted(x, to, saturate, round_mode)


def cast_to(
    c: NodeContext, x: OnnxTensor, to: OnnxType, saturate: int = 1, round_mode: str = "up"
) -> OnnxTensor:
    if x.element == to:
        return x
    known, dtype = x.small, to.dtype
    if known is not None and x.has_sizes:
        if dtype is BOOL:
            tests = [c.holds("ne", size, 0) for size in known.flat]
            return OnnxTensor.of(np.array(tests).reshape(x.shape))
        if dtype in (INT32, INT64):
            fits = (isinstance(n, int) and abs(n) > dtype.limits[1] for n in known.flat)
            if not any(fits):
                return OnnxTensor.of_sizes(known, dtype)
    elif known is not None and not to.is_widened and not (dtype.is_float and dtype.bits == 8):
        with np.errstate(all="ignore"):
            wide = known.astype(np.float32) if x.dtype.is_narrow_float else known
            return OnnxTensor(wide.astype(dtype.numpy), to, is_weight=x.is_weight)
    return OnnxTensor(c.call(cast, x, to, bool(saturate), round_mode).content, to)


@converts("Cast", round_mode=_ROUND_MODES)
def convert(
    c: NodeContext, x: OnnxTensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> OnnxTensor:
    return cast_to(c, x, element_of(to), saturate, round_mode)


@converts("CastLike", round_mode=_ROUND_MODES)
def convert_like(
    c: NodeContext, x: OnnxTensor, like: OnnxTensor, *, saturate: int = 1, round_mode: str = "up"
) -> OnnxTensor:
    return cast_to(c, x, like.element, saturate, round_mode)


@elementwise_operator
def bitcast(b: Builder, x: Array, dtype: DType) -> Array:
    if BOOL in (x.dtype, dtype) or (x.dtype.is_integer and dtype.is_integer):
        require(not (x.dtype.is_float or dtype.is_float), "it does not pair bool with a float")
        return x.cast(dtype)
    return reinterpreted(x.rounded(), dtype)


@converts("BitCast")
def reinterpret(c: NodeContext, x: OnnxTensor, *, to: int) -> Any:
    element = element_of(to)
    require(element.bits == x.element.bits, f"{x.element} and {element} differ in width")
    for each in (x.element, element):
        require(not each.is_widened, f"the type {each} is not supported here")
    return c.call(bitcast, x, element.dtype)
