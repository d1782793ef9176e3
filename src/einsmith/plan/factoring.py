"""Loop-invariant code motion for sums, by the distributive law.

    sum(c * x[K] for K)   ->   c * sum(x[K] for K)

A factor moves only where that cannot overflow or underflow what was finite.
"""

from __future__ import annotations

import math
from functools import lru_cache

from einsmith.ir.build import all_of, apply, const, select
from einsmith.ir.dtypes import BOOL, DType
from einsmith.ir.expr import Apply, Combine, Const, Expr, Fold, Param, Read
from einsmith.ir.walk import find, walk
from einsmith.plan.algebra import Factor, factors, multiply, unpinned, without
from einsmith.plan.mapping import exact_type
from einsmith.plan.ranges import exponents, growth
from einsmith.plan.scan import running_fold

_MODEST = 2.0**16
"""A constant beyond this is there to keep an operand in range, so it is not hoisted."""
_MOST_SHIFT = 100
"""A power of two up to this exponent is a normal float32."""


@lru_cache(maxsize=1024)
def factor_out(fold: Fold) -> Expr:
    """The sum, with the invariant factors that can safely move hoisted out of it."""
    if fold.combine is not Combine.SUM:
        return fold
    parts = factors(fold.body)
    fixed = [at for at, part in enumerate(parts) if part.value.free.isdisjoint(fold.axes)]
    inside = [part for at, part in enumerate(parts) if at not in fixed]
    if not fixed or not inside:
        return fold
    data = [part for part in inside if exact_type(part.value) is not BOOL]
    if not fold.dtype.is_float or _has_room(fold, inside) or _becomes_scan(fold, fixed, data):
        moved = fixed
    elif len({part.value.free for part in data}) > 1:
        moved = _scales_of_product(fold, parts, fixed, data)
    else:
        is_lone = len(inside) == 1 and not inside[0].divides
        return _with_constants_split(fold, parts, fixed if is_lone else _outermost(fold, fixed))
    if not moved:
        return fold
    return _scaled(fold, without(fold.body, moved), [parts[at] for at in moved])


def _scaled(fold: Fold, term: Expr, outside: list[Factor]) -> Expr:
    total = multiply([Factor(Fold(Combine.SUM, fold.axes, term)), *outside], fold.dtype)
    if isinstance(total, Apply) and total.name == "mul" and total.dtype.is_float:
        total = apply("pin", total)  # an FMA in one of its readers would give it two values
    # An empty sum is 0 even where the factor is not finite.
    filled = all_of(apply("lt", 0, axis.extent) for axis in fold.axes)
    return select(filled, total, const(0, fold.dtype))


def _has_room(fold: Fold, parts: list[Factor]) -> bool:
    """Whether the parts' types keep any sum of their products in range, as float16's do."""
    low, high = 0.0, growth(fold.axes)
    for part in parts:
        least, most = exponents(exact_type(part.value))
        low, high = (low - most, high - least) if part.divides else (low + least, high + most)
    least, most = exponents(fold.dtype.computed)
    return least < low and high < most


def _becomes_scan(fold: Fold, fixed: list[int], data: list[Factor]) -> bool:
    """Whether hoisting the invariant factors leaves a prefix sum, which takes linear time."""
    if len(data) > 1 or running_fold(fold):
        return False
    return running_fold(Fold(Combine.SUM, fold.axes, without(fold.body, fixed))) is not None


def _outermost(fold: Fold, fixed: list[int]) -> list[int]:
    """The invariant factors that are applied last, to the finished term."""
    term = unpinned(fold.body)
    while isinstance(term, Apply) and term.name in ("mul", "div"):
        left, right = term.args
        if right.free.isdisjoint(fold.axes):
            term = unpinned(left)
        elif left.free.isdisjoint(fold.axes) and term.name == "mul":
            term = unpinned(right)
        else:
            break
    return [at for at in fixed if term in walk(without(fold.body, [at]))]


def _scales_of_product(
    fold: Fold, parts: list[Factor], fixed: list[int], data: list[Factor]
) -> list[int]:
    """What BLAS applies to a finished product: its `alpha`, and a quantised operand's scales."""
    quantised = [part.value.free for part in data if _is_short(exact_type(part.value))]
    numbers = [at for at in fixed if not find(Read, parts[at].value)]
    given = [at for at in numbers if find(Param, parts[at].value)]

    def is_scale(at: int) -> bool:
        value = parts[at].value
        if isinstance(value, Const):
            return 1 / _MODEST <= abs(value.value) <= _MODEST
        if at in numbers and not value.free and given in ([], [at]):
            return True
        return not parts[at].divides and any(value.free <= free for free in quantised)

    return sorted({*_outermost(fold, fixed), *filter(is_scale, fixed)})


def _is_short(dtype: DType) -> bool:
    return exponents(dtype)[1] <= 16


def _with_constants_split(fold: Fold, parts: list[Factor], movable: list[int]) -> Expr:
    """Each constant as a power of two, which stays and is exact, and a rest from 1 to 2 outside.

    No partial sum is then larger than it was, and a mean needs no division for each term.
    """
    moved, outside, shift = [], [], 0
    for at in movable:
        value, divides = parts[at].value, parts[at].divides
        if isinstance(value, Const) and 0 < abs(value.value) < math.inf:
            exponent = (math.ceil if divides else math.floor)(math.log2(abs(value.value)))
            rest = math.ldexp(value.value, -exponent)
            moved.append(at)
            outside += [Factor(const(rest, fold.dtype), divides)] * (rest != 1)
            shift += -exponent if divides else exponent
    if not moved or abs(shift) > _MOST_SHIFT:
        return fold
    term = without(fold.body, moved)
    term = apply("mul", term, const(2.0**shift, fold.dtype)) if shift else term
    return _scaled(fold, term, outside)
