"""How a launch on a GPU passes scalars, and how every launch passes error flags."""

from __future__ import annotations

from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Sym

FAULT_BYTES = 4
"""A launch is given one int32 for each of its kernels, side by side."""


def scalar_type(scalar: Sym | Param) -> DType:
    """The type that a symbol or a parameter is passed in."""
    if isinstance(scalar, Sym):
        return DType.INT32 if scalar.limit < 2**31 else DType.INT64
    return DType.INT32 if scalar.dtype is DType.BOOL else scalar.dtype
