"""Sizes that may be symbolic: what is assumed of them, and the range of an index in their terms."""

from __future__ import annotations

from dataclasses import dataclass, field

from einsmith.ir.build import TRUE, apply, maximum, minimum
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, Sym, as_expr, as_size
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find, hint, substitute


@dataclass
class Assumptions:
    """Conditions on symbols that hold at their hints, gathered while a program is typed."""

    conditions: dict[Expr, None] = field(default_factory=dict)
    _same: dict[Sym, Size] = field(default_factory=dict)

    def assume(self, condition: Expr) -> None:
        if condition is not TRUE:
            self.conditions[condition] = None

    def resolve(self, size: Size) -> Size:
        """`size` without the symbols that are assumed to equal something else."""
        if isinstance(size, int) or not self._same:
            return size
        while known := {sym: self._same[sym] for sym in find(Sym, size) if sym in self._same}:
            size = substitute(size, known)
        return as_size(size)

    def equate(self, first: Size, second: Size) -> bool:
        """Assumes that two sizes are equal, unless they differ at the hints."""
        first, second = self.resolve(first), self.resolve(second)
        if first == second or hint(first) != hint(second):
            return first == second
        self.assume(apply("eq", first, second))
        for sym, other in ((second, first), (first, second)):
            if isinstance(sym, Sym) and sym not in find(Sym, as_expr(other)):
                self._same[sym] = other
                break
        return True

    def pin(self, size: Size) -> int:
        """The hint of `size`, assumed from now on."""
        self.equate(size, hint(size))
        return hint(size)


def unclamped(extent: Size) -> Size:
    """An extent as it stands wherever its axis has a value, so that a clamp at 0 is redundant."""
    match extent:
        case Apply("max", (inner, Const(0))):
            return inner
    return extent


def extremes(index: Size) -> tuple[Size, Size]:
    """Sizes that an integer expression lies between, wherever its axes have values."""
    form = Linear.of(index)
    if not form.never_wraps():
        return bounds(index)
    low: Size = form.constant
    high: Size = form.constant
    for term, factor in form.terms.items():
        least, most = _term_extremes(term)[:: 1 if factor > 0 else -1]
        low, high = low + least * factor, high + most * factor
    return low, high


def _term_extremes(term: Expr) -> tuple[Size, Size]:
    if not term.is_index:
        return bounds(term)
    if not term.free:
        return term, term
    match term:
        case Axis(extent=extent):
            return 0, unclamped(extent) - 1
        case Apply("max" | "min" as name, (left, right)):
            pick = maximum if name == "max" else minimum
            (a, b), (c, d) = extremes(left), extremes(right)
            return pick(a, c), pick(b, d)
        case Apply("floordiv", (value, divisor)) if not divisor.free and bounds(divisor)[0] >= 0:
            low, high = extremes(value)
            return low // as_size(divisor), high // as_size(divisor)
        case Apply("mod", (_, divisor)) if (
            not isinstance(divisor, Const) and bounds(divisor)[0] >= 0
        ):
            return 0, maximum(extremes(divisor)[1] - 1, 0)
        case Apply("mul", (left, right)) if min(bounds(left)[0], bounds(right)[0]) >= 0:
            (a, b), (c, d) = extremes(left), extremes(right)
            if bounds(left)[1] * bounds(right)[1] < 2**63:
                return maximum(a, 0) * maximum(c, 0), b * d
    return bounds(term)
