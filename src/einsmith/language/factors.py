"""Taking a product apart, for the reference's sums and the gradient's guards."""

from __future__ import annotations

from einsmith.ir.build import apply, const
from einsmith.ir.expr import Const, Expr, Op

_MAX_FACTORS = 6


def factors_of(value: Expr) -> list[Expr]:
    """`value` as a product of a few factors."""
    factors: list[Expr] = []
    pending = [value]
    while pending:
        node = pending.pop()
        splits = len(factors) + len(pending) + 2 <= _MAX_FACTORS
        match node:
            case Op("mul", args) if splits:
                pending += args[::-1]
            case Op("div", (top, bottom)) if splits and not isinstance(top, Const):
                pending += [apply("div", const(1, node.dtype), bottom), top]
            case _:
                factors.append(node)
    return factors
