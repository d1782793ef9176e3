"""Pattern matching for prefix scans: a reduction under a triangular mask runs in linear time.

y[I] +=! x[K] * (K <= I)   ->   y = cumsum(x)
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from einsmith.ir.expr import Apply, Axis, Expr, Fold
from einsmith.ir.linear import Linear
from einsmith.ir.walk import substitute
from einsmith.plan.algebra import assume, support


@dataclass(frozen=True)
class RunningFold:
    """At `axis`, the fold of `term` up to `axis + shift`; or from there on, if `reverse`."""

    fold: Fold
    term: Expr
    axis: Axis
    shift: int
    reverse: bool


@lru_cache(maxsize=1024)
def running_fold(fold: Fold) -> RunningFold | None:
    """Read backwards, as behind a flip, it is a scan of its terms in the opposite order."""
    if len(fold.axes) != 1 or not support(fold) or fold.combine.gives_index:
        return _along_terms(fold, fold)
    (axis,) = fold.axes
    mirrored = substitute(fold.body, {axis: axis.extent - 1 - axis})
    return _along_terms(fold, fold) or _along_terms(fold, Fold(fold.combine, fold.axes, mirrored))


def _along_terms(whole: Fold, fold: Fold) -> RunningFold | None:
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
                return RunningFold(whole, term, axis, -sign * slack.constant, reverse=sign > 0)
    return None
