"""Index arithmetic: sums of terms with integer coefficients, their ranges, `//` and `%`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, Sym, as_expr, joined

Range = tuple[int, int]


@dataclass(frozen=True)
class Linear:
    """`constant` plus each term times its coefficient."""

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(size: Size) -> Linear:
        if isinstance(size, int):
            return Linear({}, size)
        known: Linear | None = vars(size).get("_linear")
        if known is not None:
            return known
        match size:
            case Const(value):
                return Linear({}, int(value))
            case Apply("add", (left, right)) if size.dtype is INT64:
                known = Linear.of(left) + Linear.of(right)
            case Apply("mul", (term, Const(factor))) if size.dtype is INT64:
                known = Linear.of(term) * int(factor)
            case _:
                return Linear({size: 1})
        vars(size)["_linear"] = known
        return known

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Linear({t: f for t, f in terms.items() if f}, self.constant + other.constant)

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        terms = {term: own * factor for term, own in self.terms.items() if factor}
        return Linear(terms, self.constant * factor)

    def ordered(self) -> list[tuple[Expr, int]]:
        return sorted(
            self.terms.items(),
            key=lambda item: (not item[0].free, -abs(item[1]), item[0].fingerprint),
        )

    def range(self) -> Range:
        low = high = self.constant
        for term, factor in self.terms.items():
            ends = [end * factor for end in bounds(term)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def never_wraps(self) -> bool:
        low, high = self.range()
        return INT64.limits[0] <= low and high <= INT64.limits[1]

    def divide(self, divisor: int) -> tuple[Linear, Linear]:
        """`whole` and `rest`, such that this is `whole * divisor + rest`."""
        whole = {t: f // divisor for t, f in self.terms.items() if f % divisor == 0}
        rest = {t: f for t, f in self.terms.items() if f % divisor}
        return Linear(whole, self.constant // divisor), Linear(rest, self.constant % divisor)

    def expr(self) -> Expr:
        whole = _rejoin_digits(self)
        parts = [
            term if factor == 1 else Apply("mul", (term, _wrapped(factor)), INT64)
            for term, factor in whole.ordered()
        ]
        if whole.constant or not parts:
            parts.append(_wrapped(whole.constant))
        return joined("add", parts)


def _wrapped(value: int) -> Expr:
    return as_expr((value + 2**63) % 2**64 - 2**63)


def _rejoin_digits(form: Linear) -> Linear:
    """Turns `x // c * c + x % c` back into `x`, which is how flattened loops become contiguous."""
    digits = [(term, *digit) for term in form.terms if (digit := _as_remainder(term))]
    for term, value, base in digits if len(form.terms) > 1 else ():
        factor, above = form.terms[term], quotient(value, base)
        # The digit above may itself be wrapped, as in `x // c % d * c + x % c`.
        for wrap in (0, *(other for _, _, other in digits if other * base < 2**62)):
            high = (remainder(above, wrap) if wrap else above) * (base * factor)
            if high.terms and all(form.terms.get(t) == f for t, f in high.terms.items()):
                whole = remainder(value, base * wrap) if wrap else value
                rest = form - high - Linear({term: factor})
                if term not in whole.terms:
                    return _rejoin_digits(rest + whole * factor)
    return form


def _as_remainder(term: Expr) -> tuple[Linear, int] | None:
    match term:
        case Apply("mod", (value, Const(int(base)))) if base > 0:
            return Linear.of(value), base
    return None


def _coarser(rest: Linear, divisor: int) -> tuple[int, Linear, Linear] | None:
    """A factor of `divisor` such that `rest` is `high * factor + low`, with `low` under it."""
    for factor in sorted({math.gcd(f, divisor) for f in rest.terms.values()} - {1}, reverse=True):
        high, low = rest.divide(factor)
        least, most = low.range()
        if least // factor == most // factor:
            carry = least // factor
            return factor, high + carry, low + -carry * factor
    return None


def quotient(form: Linear, divisor: int) -> Linear:
    """`form // divisor`, for a positive divisor."""
    whole, rest = form.divide(divisor)
    if not (form.never_wraps() and rest.never_wraps()):
        return Linear({Apply("floordiv", (form.expr(), as_expr(divisor)), INT64): 1})
    low, high = rest.range()
    if low // divisor == high // divisor:
        return whole + low // divisor
    if coarser := _coarser(rest, divisor):
        return whole + quotient(coarser[1], divisor // coarser[0])
    match rest.expr():
        case Apply("floordiv", (value, Const(int(inner)))) if 0 < inner * divisor < 2**62:
            return whole + quotient(Linear.of(value), inner * divisor)
        case value:
            return whole + Linear({Apply("floordiv", (value, as_expr(divisor)), INT64): 1})


def remainder(form: Linear, divisor: int) -> Linear:
    """`form % divisor`, for a positive divisor."""
    rest = form.divide(divisor)[1]
    if not (form.never_wraps() and rest.never_wraps()):
        return Linear({Apply("mod", (form.expr(), as_expr(divisor)), INT64): 1})
    rest = Linear(
        {t: f for t, f in rest.terms.items() if known_factor(t) * f % divisor}, rest.constant
    )
    low, high = rest.range()
    if low // divisor == high // divisor:
        return rest + -(low // divisor) * divisor
    if coarser := _coarser(rest, divisor):
        factor, upper, lower = coarser
        return remainder(upper, divisor // factor) * factor + lower
    match rest.expr():
        case Apply("mod", (value, Const(int(outer)))) if outer > 0 and outer % divisor == 0:
            return remainder(Linear.of(value), divisor)
        case value:
            return Linear({Apply("mod", (value, as_expr(divisor)), INT64): 1})


def known_factor(size: Size) -> int:
    """A number that always divides `size`; 0 where `size` is 0."""
    match size:
        case int(value) | Const(int(value)):
            return abs(value)
        case Sym(multiple=multiple):
            return multiple
        case Apply("add", (left, right)) if size.is_index:
            return math.gcd(known_factor(left), known_factor(right))
        case Apply("mul", (left, right)) if size.is_index:
            return known_factor(left) * known_factor(right)
    return 1


def bounds(size: Size) -> Range:
    """The least and greatest value that an integer or bool expression can take."""
    if isinstance(size, int):
        return size, size
    known: Range | None = vars(size).get("_bounds")
    if known is None:
        least, most = size.dtype.limits
        known = _unwrapped_bounds(size)
        if known is None or known[0] < least or known[1] > most:
            known = least, most
        vars(size)["_bounds"] = known
    return known


def _unwrapped_bounds(expr: Expr) -> Range | None:
    match expr:
        case Const(value):
            return int(value), int(value)
        case Axis(extent=extent):
            return 0, max(bounds(extent)[1] - 1, 0)
        case Sym():
            return 0, expr.limit
        case Apply("select", (_, left, right)):
            (a, b), (c, d) = bounds(left), bounds(right)
            return min(a, c), max(b, d)
        case Apply("cast" | "promote", (value,)) if not value.dtype.is_float:
            return bounds(value) if expr.dtype.is_integer else None
        case Apply(name, (left, right)) if expr.dtype.is_integer:
            return _binary_bounds(name, bounds(left), bounds(right))
    return None


def _binary_bounds(name: str, left: Range, right: Range) -> Range | None:
    (a, b), (c, d) = left, right
    match name:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            corners = (a * c, a * d, b * c, b * d)
            return min(corners), max(corners)
        case "max":
            return max(a, c), max(b, d)
        case "min":
            return min(a, c), min(b, d)
        case "floordiv" if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "floordiv" if c == 0:
            return min(a, 0), max(b, 0)
        case "mod" if c >= 0:
            return 0, max(d - 1, 0) if a < 0 else min(b, max(d - 1, 0))
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "shr" if a >= 0:
            return 0, b >> min(max(c, 0), 64)
    return None


def is_nonnegative(form: Linear) -> bool:
    """Whether `form` is provably 0 or more, also where extents are symbolic."""
    if form.range()[0] >= 0:
        return True
    for term, factor in form.ordered():
        ceiling = _exclusive_ceiling(term) if factor < 0 else None
        if ceiling is not None:
            return is_nonnegative(form + (Linear.of(ceiling) + -1 - Linear({term: 1})) * factor)
    return False


def _exclusive_ceiling(term: Expr) -> Expr | None:
    match term:
        # An axis has a value only where its extent is positive, so a clamp at 0 is redundant.
        case Axis(extent=Apply("max", (extent, Const(0)))):
            return extent
        case Axis(extent=Expr() as whole):
            return whole
    return None


def slope(size: Size, axis: Axis) -> Size | None:
    """How much an index grows with each step of `axis`, or None where that varies."""
    if isinstance(size, int) or axis not in size.free:
        return 0
    match size:
        case Axis():
            return 1
        case Apply("add", (left, right)) if size.dtype is INT64:
            first, second = slope(left, axis), slope(right, axis)
            return None if first is None or second is None else first + second
        case Apply("mul", (left, right)) if size.dtype is INT64:
            moving, fixed = (left, right) if axis in left.free else (right, left)
            step = None if axis in fixed.free else slope(moving, axis)
            return None if step is None else step * fixed
    return None


def is_injective(indices: tuple[Expr, ...]) -> bool:
    """Whether the indices' values surely give each of their axes, as digits of numbers do."""
    unknown = set().union(*(index.free for index in indices))
    for index in sorted(indices, key=lambda each: len(each.free)):
        terms = {term: step for term, step in Linear.of(index).terms.items() if term.free & unknown}
        reach = 0
        for term, step in sorted(terms.items(), key=lambda pair: abs(pair[1])):
            if not isinstance(term, Axis) or abs(step) <= reach:
                break
            reach += abs(step) * bounds(term)[1]
        else:
            unknown -= index.free
    return not unknown
