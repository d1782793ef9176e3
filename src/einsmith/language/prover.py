"""Proves that conditions on integers cannot all hold, by Fourier-Motzkin elimination.

It is sound and incomplete: it gives up where the cases or the rows grow too many.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from einsmith.ir.build import FALSE, TRUE, apply
from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Apply, Axis, Const, Expr, as_expr
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import hint
from einsmith.language.sizes import extremes, unclamped

Claim = tuple[Expr, bool] | Linear
"""A condition with the value that it has, or a row: a form that is 0 or more."""
Cases = list[list[Claim]]
"""Alternatives, one of which holds."""

_MAX_ROWS = 300
_MAX_CASES = 48
_MAX_TERMS = 50_000
"""How many of its rows' terms one elimination may visit."""


def refute(claims: Sequence[Claim], may_assume: bool = False) -> list[Expr] | None:
    """What must be assumed of symbols for the claims to be contradictory; None if unproved."""
    return _Search(may_assume).refute(list(claims), [], [], frozenset())


class _Search:
    def __init__(self, may_assume: bool) -> None:
        self.may_assume = may_assume
        self.budget = _MAX_CASES

    def refute(
        self, claims: list[Claim], rows: list[Linear], splits: list[Cases], seen: frozenset[Expr]
    ) -> list[Expr] | None:
        self.budget -= 1
        if self.budget < 0:
            return None
        rows, splits, defined = list(rows), list(splits), set(seen)
        while claims:
            claim = claims.pop()
            if isinstance(claim, Linear):
                rows.append(claim)
                found = [cases for t in claim.terms if t not in defined for cases in _define(t)]
                defined.update(claim.terms)
            else:
                found = [_expand(*claim)]
            for cases in found:
                if not cases:
                    return []
                if len(cases) == 1:
                    claims.extend(cases[0])
                else:
                    splits.append(cases)
        on_sizes = _eliminate(rows, {t for t in defined if t.free or not t.is_index})
        if on_sizes is None or _eliminate(on_sizes, defined) is None:
            return []
        if self.may_assume and (false := [row for row in on_sizes if hint(row.expr()) < 0]):
            return [apply("lt", min(false, key=lambda row: hint(row.expr())).expr(), 0)]
        if not splits:
            return None
        assumed: list[Expr] = []
        for case in splits[0]:
            needed = self.refute(list(case), rows, splits[1:], frozenset(defined))
            if needed is None:
                return None
            assumed += needed
        return assumed


def form_of(expr: Expr) -> Linear:
    """An integer expression as a form with the same value, which so cannot wrap."""
    if isinstance(expr, Const):
        return Linear({}, int(expr.value))
    form = Linear.of(expr) if expr.dtype is INT64 else None
    return form if form and form.never_wraps() else Linear({expr: 1})


def _equal(left: Linear, right: Linear) -> list[Claim]:
    return [left - right, right - left]


def _expand(condition: Expr, holds: bool) -> Cases:
    match condition:
        case Const(value):
            return [[]] if value == holds else []
        case Apply("not", (inner,)):
            return [[(inner, not holds)]]
        case Apply("and" | "or" as name, (left, right)):
            both: list[Claim] = [(left, holds), (right, holds)]
            return [both] if (name == "and") == holds else [[each] for each in both]
        case Apply("select", (test, left, right)):
            cases = ((True, left), (False, right))
            never = FALSE if holds else TRUE
            return [[(test, side), (part, holds)] for side, part in cases if part is not never]
        case Apply("lt" | "le" | "eq" | "ne" as name, (left, right)) if left.dtype.is_integer:
            first, second = form_of(left), form_of(right)
            if name in ("lt", "le"):
                gap = second - first + -(name == "lt")
                return [[gap if holds else gap * -1 + -1]]
            if (name == "eq") == holds:
                return [_equal(first, second)]
            return [[second - first + -1], [first - second + -1]]
    return [[]]


def _define(term: Expr) -> Iterator[Cases]:
    """The constraints that follow from a term's definition."""
    own = Linear({term: 1})
    low, high = bounds(term)
    yield [[own + -low, own * -1 + high]]
    match term:
        case Axis(extent=extent):
            yield [[form_of(as_expr(unclamped(extent))) - own + -1]]
        case Apply("floordiv", (value, Const(int(step)))) if step > 0:
            rest = form_of(value) - own * step
            yield [[rest, rest * -1 + (step - 1)]]
        case Apply("mod", (value, Const(int(step)) as divisor)) if step > 0:
            yield [_equal(form_of(value), form_of(apply("floordiv", value, divisor)) * step + own)]
        case Apply("max" | "min" as name, args):
            gaps = [(own - form_of(arg)) * (1 if name == "max" else -1) for arg in args]
            yield [list(gaps)]
            yield [[gap * -1] for gap in gaps]
        case Apply("select", (test, left, right)):
            cases = ((True, left), (False, right))
            yield [[(test, side), *_equal(own, form_of(part))] for side, part in cases]
        case Apply("cast", (value,)) if value.dtype is BOOL:
            yield [[(value, True), own + -1], [(value, False), own * -1]]
        case Apply("cast", (value,)) if value.dtype.is_integer and bounds(value) == (low, high):
            yield [_equal(own, form_of(value))]
        case Apply("mul" | "floordiv" | "mod") if term.free and term.is_index:
            least, most = (form_of(as_expr(end)) for end in extremes(term))
            yield [[own - least, most - own]]


def _tightest(rows: Iterable[Linear]) -> list[Linear] | None:
    """The rows in lowest terms, without those that another implies; None if one is false."""
    best: dict[frozenset[tuple[Expr, int]], Linear] = {}
    for row in rows:
        if not row.terms:
            if row.constant < 0:
                return None
            continue
        common = math.gcd(*row.terms.values())
        row = Linear({t: f // common for t, f in row.terms.items()}, row.constant // common)
        key = frozenset(row.terms.items())
        if key not in best or row.constant < best[key].constant:
            best[key] = row
    return list(best.values())


def _eliminate(rows: list[Linear], terms: set[Expr]) -> list[Linear] | None:
    """Rows without `terms` that the given ones imply; None if they are contradictory."""
    current, visited = _tightest(rows), 0
    while current is not None:
        if (visited := visited + sum(len(row.terms) for row in current)) > _MAX_TERMS:
            return [row for row in current if terms.isdisjoint(row.terms)]
        signs: dict[Expr, tuple[list[Linear], list[Linear]]] = {}
        for row in current:
            for term, factor in row.terms.items():
                if term in terms:
                    signs.setdefault(term, ([], []))[factor < 0].append(row)
        if not signs:
            break
        term = min(signs, key=lambda term: _elimination_cost(term, *signs[term]))
        below, above = signs[term]
        merged = (a * -b.terms[term] + b * a.terms[term] for a in below for b in above)
        kept = [row for row in current if term not in row.terms]
        current = _tightest([*kept, *islice(merged, _MAX_ROWS)])
    return current


def _elimination_cost(term: Expr, below: list[Linear], above: list[Linear]) -> tuple[bool, int]:
    # With unit factors on one side, elimination loses nothing of what integers imply.
    inexact = all(any(abs(row.terms[term]) > 1 for row in side) for side in (below, above))
    return inexact, len(below) * len(above)
