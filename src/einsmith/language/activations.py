"""The built-in activations. Each keeps its relative accuracy where it nears 0.

`lower.fast_math` knows these formulas, and has cheaper ones for most.
"""

from __future__ import annotations

import math

from einsmith.ir.terms import Term, call, where

GELU_CUBIC = 0.044715
GELU_SLOPE = math.sqrt(2 / math.pi)


def normcdf(x: Term) -> Term:
    return call("erfc", x * -math.sqrt(0.5)) * 0.5


def gelu(x: Term) -> Term:
    return x * normcdf(x)


def gelu_tanh(x: Term) -> Term:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel."""
    return x * call("sigmoid", x * (x * x * (2 * GELU_SLOPE * GELU_CUBIC) + 2 * GELU_SLOPE))


def silu(x: Term) -> Term:
    return x * call("sigmoid", x)


def softplus(x: Term) -> Term:
    """Above the limit it rounds to `x`, long before `exp` overflows."""
    return where(x > x.per_type(20, 40), x, call("log1p", call("exp", x)))


ACTIVATIONS = (normcdf, gelu, gelu_tanh, silu, softplus)
