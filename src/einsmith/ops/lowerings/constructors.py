"""Tensors made from numbers alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from einsmith.ir.build import maximum
from einsmith.ir.dtypes import BOOL, FLOAT64, INT64, DType
from einsmith.ir.expr import Expr, Size
from einsmith.ops.array import Array, Operand, as_array, define, known, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.types import fitted, result_type


@lowers("full")
def full(
    b: Builder, shape: Sequence[Size], value: Operand, dtype: DType | None = None, **_: Any
) -> Array:
    return fitted(value, dtype or result_type(b, value)).expand(shape)


@lowers("new_full")
def new_full(
    b: Builder,
    x: Array,
    shape: Sequence[Size],
    value: Operand,
    dtype: DType | None = None,
    **_: Any,
) -> Array:
    return fitted(value, dtype or x.dtype).expand(shape)


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def full_like(b: Builder, x: Array, value: Operand, dtype: DType | None = None, **_: Any) -> Array:
    require(as_array(value).ndim == 0, "the value is not one number")
    return new_full(b, x, x.shape, value, dtype)


def _filled(
    value: int, b: Builder, shape: Sequence[Size], dtype: DType | None = None, **_: Any
) -> Array:
    return fitted(b.number(value), dtype or b.default_float).expand(shape)


def _filled_like(value: int, b: Builder, x: Array, dtype: DType | None = None, **_: Any) -> Array:
    return full_like(b, x, b.number(value), dtype)


def _new_filled(
    value: int, b: Builder, x: Array, shape: Sequence[Size], dtype: DType | None = None, **_: Any
) -> Array:
    return new_full(b, x, shape, b.number(value), dtype)


for _value, _name in enumerate(("zeros", "ones")):
    lowers(_name)(partial(_filled, _value))
    lowers(f"{_name}_like")(partial(_filled_like, _value))
    lowers(f"new_{_name}")(partial(_new_filled, _value))
lowers("zero")(partial(_filled_like, 0))


@lowers("scalar_tensor")
def scalar_tensor(b: Builder, value: Operand, dtype: DType | None = None, **_: Any) -> Array:
    return fitted(value, dtype or b.default_float)


@lowers("eye", "eye.m")
def eye(
    b: Builder, rows: Size, columns: Size | None = None, dtype: DType | None = None, **_: Any
) -> Array:
    shape = rows, rows if columns is None else columns
    return define(shape, lambda i, j: i == j).cast(dtype or b.default_float)


@lowers("arange", "arange.start", "arange.start_step")
def arange(b: Builder, *numbers: Operand, dtype: DType | None = None, **_: Any) -> Array:
    """`numbers` are those of Python's `range`."""
    zero, one = b.number(0), b.number(1)
    start, end = (zero, numbers[0]) if len(numbers) == 1 else numbers[:2]
    step = numbers[2] if len(numbers) == 3 else one
    has_floats = any(as_array(each).dtype.is_float for each in numbers)
    kind = dtype or (b.default_float if has_floats else INT64)
    require(kind is not BOOL and (kind.is_float or not has_floats), "integers with float limits")
    if has_floats:
        length: Size = math.ceil((known(end) - known(start)) / known(step))
    else:
        first, last, stride = (n if isinstance(n, Expr) else known(n) for n in (start, end, step))
        length = maximum(-((first - last) // stride), 0)
    float_type = FLOAT64 if b.device == "cpu" else kind.computed  # as ATen's kernels have it
    wide = float_type if kind.is_float else INT64
    origin, pace = as_array(start).to(wide), as_array(step).to(wide)
    return define([length], lambda i: origin + pace * i.to(wide)).cast(kind)


@lowers("linspace")
def linspace(
    b: Builder, start: Operand, end: Operand, count: int, dtype: DType | None = None, **_: Any
) -> Array:
    kind = dtype or b.default_float
    require(kind is not BOOL, "it makes no bool")
    wide = kind.computed if kind.is_float or b.device != "cpu" else FLOAT64
    require(wide.is_float, "ATen rounds integers on a GPU in its own way")
    first, last = (fitted(each, kind).to(wide) for each in (start, end))
    step = (last - first) / b.number(max(count - 1, 1))
    half = max(count // 2, 1)  # each half counts from its own end, so both ends are exact
    rising = define([count], lambda i: first + step * i)
    falling = define([count], lambda i: last - step * (count - 1 - i))
    return where(define([count], lambda i: i < half), rising, falling).cast(kind)


@lowers("logspace")
def logspace(
    b: Builder,
    start: Operand,
    end: Operand,
    count: int,
    base: float = 10.0,
    dtype: DType | None = None,
    **_: Any,
) -> Array:
    kind = dtype or b.default_float
    require(kind.is_float, "a power's last digit decides how it truncates to an integer")
    wide = FLOAT64 if b.device == "cpu" else kind.computed
    ends = kind if count > 1 else wide  # as ATen rounds them
    exponents = linspace(b, fitted(start, ends), fitted(end, ends), count, wide)
    return (b.number(float(base)).to(wide) ** exponents).cast(kind)
