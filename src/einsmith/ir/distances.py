"""Telling a distance's term from another: `(a - b) ** 2` or `abs(a - b)`, of floats."""

from __future__ import annotations

from typing import NamedTuple

from einsmith.ir.expr import Apply, Axis, Const, Expr


class Difference(NamedTuple):
    """The term `abs(a - b) ** power`."""

    a: Expr
    b: Expr
    power: int

    @staticmethod
    def of(term: Expr, only_b: frozenset[Axis]) -> Difference | None:
        """With `b` as the side that depends on some of `only_b`, if just one does."""
        match term:
            case Apply("mul", (gap, same)) if gap is same:
                power = 2
            case Apply("pow", (gap, Const(2))):
                power = 2
            case Apply("abs", (gap,)):
                power = 1
            case _:
                return None
        if not (isinstance(gap, Apply) and gap.name == "sub" and gap.dtype.is_float):
            return None
        a, b = sorted(gap.args, key=lambda side: bool(side.free & only_b))
        return Difference(a, b, power) if b.free & only_b and not a.free & only_b else None
