"""The values of scalar arguments that ATen refuses, or treats in a way of its own."""

from __future__ import annotations

import math

from einsmith.ir.dtypes import BOOL, FLOAT64, INT64, DType
from einsmith.ir.expr import Expr
from einsmith.ops.array import Operand, as_array, is_tensor, require, require_of
from einsmith.ops.builder import Builder
from einsmith.ops.types import largest


def _range(dtype: DType, source: DType) -> tuple[float, float]:
    if dtype.is_float:
        return -largest(dtype), largest(dtype)
    low, high = dtype.limits
    return low if low or source.is_float else -high, high  # ATen wraps these into an unsigned type


def require_fit(b: Builder, value: Operand, dtype: DType) -> None:
    """ATen raises where a `Scalar` would overflow the type that it is converted to."""
    source = as_array(value).dtype
    if BOOL in (source, dtype) or dtype is FLOAT64:
        return
    (low, high), reason = _range(dtype, source), f"a number does not fit in {dtype}"
    least, most = _range(source, source)
    if (source.is_integer or is_tensor(value)) and low <= least and most <= high:
        return
    if isinstance(value, Expr):
        require(b.holds("le", int(low), value) and b.holds("le", value, int(high)), reason)
    elif is_tensor(value):
        wide = as_array(value).to(FLOAT64 if source.is_float else INT64)
        overflows = (wide < low) | (wide > high)
        b.check(~(overflows & (abs(wide) != math.inf) if dtype.is_float else overflows), reason)
    else:
        is_open = dtype.is_float
        require_of(value, lambda n: low <= n <= high or (is_open and not math.isfinite(n)), reason)


def require_nonzero(b: Builder, value: Operand, dtype: DType, reason: str) -> None:
    """Of a number as an operand of `dtype`, into which it may wrap."""
    if isinstance(value, Expr):
        wraps = dtype.is_integer and dtype.bits < 64
        require(b.holds("ne", value % 2**dtype.bits if wraps else value, 0), reason)
    else:
        require_of(value, lambda n: n % 2**dtype.bits if dtype.is_integer else n, reason)
