"""A variance in one pass, from the moments of its parts (Chan, Golub and LeVeque).

    sum((x - c)**2)   ->   sum over parts of (squares + n * (mean - c)**2)

`c` is then needed only when the parts are merged, so it may be the mean of them all.
"""

from __future__ import annotations

from einsmith.ir.build import apply, promote
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Read
from einsmith.ir.factors import unwidened
from einsmith.plan.algebra import Factor, factors, multiply, unpinned
from einsmith.plan.group import moment_tensors, part_size


def centred_value(term: Expr, kept: frozenset[Axis]) -> Expr | None:
    """`x`, where the term is a multiple of `x - c` or of its square."""
    moving = [part for part in factors(term) if not part.value.free <= kept]
    match unpinned(moving[0].value) if moving and term.dtype.is_float else None:
        case Apply("sub", (value, centre)) if centre.free <= kept:
            return promote(value, value.dtype.computed)
    return None


def from_moments(combine: Combine, term: Expr, value: Expr, part: Read) -> Expr | None:
    """One part's sum of `term`, from its moments of `value`, if the term allows that."""
    kept, dtype = part.free, part.dtype
    parts = factors(term) if combine is Combine.SUM and term.dtype.computed is dtype else []
    moving = [each for each in parts if not each.value.free <= kept]
    if len(moving) not in (1, 2) or len(set(moving)) > 1 or moving[0].divides:
        return None
    centre, rest, squares = (Read(each, part.indices) for each in moment_tensors(part.tensor))
    match unpinned(moving[0].value):
        case Apply("sub", (own, by)) if unwidened(own) is unwidened(value) and by.free <= kept:
            mean = apply("add", apply("sub", centre, promote(by, dtype)), rest)
        case own if unwidened(own) is unwidened(value):
            mean = apply("add", centre, rest)
        case _:
            return None
    scales = [Factor(promote(p.value, dtype), p.divides) for p in parts if p not in moving]
    count = Factor(part_size(dtype))
    if len(moving) == 1:  # the count is scaled first, so that a mean does not overflow
        return apply("mul", mean, multiply([count, *scales], dtype))
    total = apply("add", squares, multiply([Factor(mean), Factor(mean), count], dtype))
    return multiply([Factor(total), *scales], dtype)
