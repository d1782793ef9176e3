"""Small constant powers as roots and products.

x ** -1.5   ->   r * r * r, where r = rsqrt(x)

Each has C's `pow` at zeros, infinities and negative numbers. No step leaves the type's range unless
the result does, since every factor lies on the result's side of 1.
"""

from __future__ import annotations

import math

from einsmith.ir.terms import Term, call, where

_LARGEST = 16
"""The error grows by about one rounding for each unit of the exponent."""


def small_power(x: Term, exponent: float, is_approx: bool, has_approx_sqrt: bool) -> Term | None:
    """None unless the exponent is a small multiple of a quarter. `is_approx`: 16 bits suffice."""
    if not 0 < abs(exponent) <= _LARGEST or exponent % 0.25:
        return None
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    prefix = "approx_" * is_approx
    if not quarters:
        return _product(x, whole) if exponent > 0 else _inverse(x, whole, prefix)
    # Unlike a root, a power takes -inf for inf, and -0 for 0.
    x = where(x.equals(-math.inf) | x.equals(0), abs(x), x)
    sqrt = "approx_sqrt" if is_approx and has_approx_sqrt else "sqrt"
    half = call(sqrt, x)
    if exponent > 0:
        root = (call(sqrt, half), half, half * call(sqrt, half))[quarters - 1]
        return _product(x, whole) * root if whole else root
    root = call(f"{prefix}rsqrt", x if quarters == 2 else half)
    if quarters == 2 and (whole < 2 or is_approx):
        return _product(root, 2 * whole + 1)
    root = _product(root, 3) if quarters == 3 else root
    return _inverse(x, whole, prefix) * root if whole else root


def _product(x: Term, count: int) -> Term:
    if count == 1:
        return x
    half = _product(x, count // 2)
    return half * x * half if count % 2 else half * half


def _inverse(x: Term, count: int, prefix: str) -> Term:
    """The whole power could overflow where its inverse is still a number, but its half cannot."""
    half = call(f"{prefix}div", 1, _product(x, max(count // 2, 1)))
    if count < 4:
        return _product(half, count)
    return call(f"{prefix}div", half, x) * half if count % 2 else half * half
