"""Pattern matching for prefix scans: a reduction under a triangular mask runs in linear time.

y[I] +=! x[K] * (K <= I)   ->   y = cumsum(x)
"""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.ir.expr import Apply, Axis, Expr, Fold
from einsmith.ir.linear import Linear
from einsmith.plan.algebra import assume, support


@dataclass(frozen=True)
class RunningFold:
    """At `axis`, the fold of `term` up to `axis + shift`; or from there on, if `reverse`."""

    fold: Fold
    term: Expr
    axis: Axis
    shift: int
    reverse: bool


def running_fold(fold: Fold) -> RunningFold | None:
    for condition in support(fold) if len(fold.axes) == 1 else ():
        match condition:
            case Apply(("lt" | "le") as order, (left, right)) if condition.is_index:
                slack = Linear.of(right) - Linear.of(left) + -(order == "lt")
            case _:
                continue
        sign = slack.terms.get(fold.axes[0], 0)
        others = [(t, factor) for t, factor in slack.terms.items() if t is not fold.axes[0]]
        if abs(sign) == 1 and len(others) == 1:
            (axis, factor), term = others[0], assume(fold.body, [condition])
            if isinstance(axis, Axis) and factor == -sign and axis not in term.free:
                return RunningFold(fold, term, axis, -sign * slack.constant, reverse=sign > 0)
    return None
