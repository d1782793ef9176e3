"""Floats that follow from run-time sizes, as `1 / sqrt(n)` does. A plan passes them to kernels."""

from __future__ import annotations

import numpy as np

from einsmith.ir.expr import Apply, Const, Expr
from einsmith.ir.walk import value_of
from einsmith.runtime.layout import Sizes

FUNCTIONS = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "min": np.fmin,
    "max": np.fmax,
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "log2", "floor", "ceil")},
}
"""All that a formula may use, in float64, beside a `cast` of a size."""


def float_of(formula: Expr, sizes: Sizes) -> float:
    match formula:
        case Const(value):
            return float(value)
        case Apply("cast", (size,)):
            return float(value_of(size, sizes))
        case Apply(name, args):
            with np.errstate(all="ignore"):
                return float(FUNCTIONS[name](*(float_of(arg, sizes) for arg in args)))
    raise ValueError(f"not a formula: {formula}")
