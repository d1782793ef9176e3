"""What the type of a value says about its magnitude and its digits."""

from __future__ import annotations

import math
from collections.abc import Iterable

from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis
from einsmith.ir.linear import bounds
from einsmith.reference.accuracy import precision


def exponents(dtype: DType) -> tuple[float, float]:
    """The binary logarithms of the least and greatest finite magnitude but zero."""
    if not dtype.is_float:
        return 0, dtype.bits
    return math.log2(precision(dtype).tiny), math.log2(precision(dtype).largest)


def digits(dtype: DType) -> float:
    """About the bits of a significand."""
    return -math.log2(precision(dtype).roundoff) if dtype.is_float else dtype.bits


def growth(axes: Iterable[Axis]) -> float:
    """The most bits by which a sum over `axes` exceeds its largest term."""
    return min(sum(math.log2(max(bounds(axis.extent)[1], 1)) for axis in axes), 62)
