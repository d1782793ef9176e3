"""Special functions that the language lacks, from their series."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from einsmith.ir.dtypes import FLOAT64
from einsmith.ops.array import Array, as_array, call, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers_elementwise
from einsmith.ops.types import floating

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The Bernoulli numbers B2, B4, ..."""


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """By Horner's rule. The constant term comes first."""
    total = as_array(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _bessel(order: int, is_scaled: bool, x: Array) -> Array:
    """The modified Bessel function I0 or I1; times `exp(-|x|)` if it `is_scaled`.

    Up to `edge` it is the power series, whose terms are all positive. Beyond, it is the asymptotic
    series (DLMF 10.25.2 and 10.40.1), whose least term there is below the type's precision.
    """
    edge, near_terms, far_terms = (19, 36, 30) if x.dtype is FLOAT64 else (9, 17, 12)
    size = abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)]
    near = _polynomial(x * x * 0.25, powers)
    inverses = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, far_terms):
        inverses.append(inverses[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = _polynomial(1 / size, inverses) / call("sqrt", size)
    if order:
        near, far = near * (x * 0.5), call("copysign", far, x)
    if is_scaled:
        return where(size <= edge, near * call("exp", -size), far)
    return where(size <= edge, near, far * call("exp", size))


def _erfinv(x: Array) -> Array:
    """Halley's method, from a Taylor series near 0 and from Winitzki's formula elsewhere."""
    size, half_root_pi, a = abs(x), math.sqrt(math.pi) / 2, 0.147
    is_small = size < 0.5
    log = call("log", (1 - size) * (1 + size))
    middle = log * 0.5 + 2 / (math.pi * a)
    winitzki = call("sqrt", call("sqrt", middle * middle - log / a) - middle)
    y = where(is_small, size * half_root_pi * (1 + size * size * (math.pi / 12)), winitzki)
    for _ in range(3 if x.dtype is FLOAT64 else 2):
        # Near 1, only the complement keeps its digits.
        miss = where(is_small, call("erf", y) - size, (1 - size) - call("erfc", y))
        step = miss * half_root_pi * call("exp", y * y)
        y = y - step / (1 + y * step)
    return call("copysign", where(size == 1, math.inf, y), x)


def _digamma(x: Array) -> Array:
    """Reflection, recurrence, and then the asymptotic series (DLMF 5.5.4, 5.5.2 and 5.11.2)."""
    shift, terms = (10, 7) if x.dtype is FLOAT64 else (5, 4)
    z = where(x < 0, 1 - x, x)
    inverse = 1 / (z + shift)
    series = [0.0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI[:terms], 1))]
    total = call("log", z + shift) - inverse * 0.5 - _polynomial(inverse * inverse, series)
    for k in reversed(range(shift)):
        total = total - 1 / (z + k if k else z)  # adding 0 would lose the sign of -0.0
    fraction = x - call("round", x)
    reflected = where(fraction == 0, math.nan, total - math.pi / call("tan", fraction * math.pi))
    return where(x < 0, reflected, total)


def _in_wide_floats(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    dtype = floating(b, x.dtype)
    return function(x.cast(dtype).to(dtype.computed)).to(dtype)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "i0": partial(_bessel, 0, False),
    "special_i0e": partial(_bessel, 0, True),
    "special_i1": partial(_bessel, 1, False),
    "special_i1e": partial(_bessel, 1, True),
    "erfinv": _erfinv,
    "digamma": _digamma,
}
for _name, _function in _FUNCTIONS.items():
    lowers_elementwise(_name)(partial(_in_wide_floats, _function))
