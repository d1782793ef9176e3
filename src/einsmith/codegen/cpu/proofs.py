"""Proving that a mask holds wherever a tile's lanes are in use."""

from __future__ import annotations

from collections import Counter as Multiset

from einsmith.codegen.cpu.loops import Counter
from einsmith.ir.build import TRUE, apply
from einsmith.ir.expr import Const, Expr, Op, Size, as_size, product
from einsmith.ir.linear import Linear
from einsmith.ir.walk import rewrite, substitute
from einsmith.lower.tile import Lane


def is_implied(mask: Expr, ends: dict[Lane, Size]) -> bool:
    """Whether `mask` holds wherever each lane is below its end."""
    for lane, end in ends.items():
        match end:
            case Op("min", (left, Const())):
                # The lane is some place below a total, less where its tile starts.
                form = Linear.of(left)
                start = Linear({term: -by for term, by in form.terms.items() if term.free})
                place = Counter("place", as_size((form + start).expr()), lane)
                known = {apply("lt", lane, left): TRUE}
                mask = substitute(substitute(mask, known), {lane: place - start.expr()})
            case int():
                mask = substitute(mask, {lane: Counter("place", end, lane)})
            case _:
                mask = substitute(mask, {apply("lt", lane, end): TRUE})
    return mask is TRUE or rewrite(mask, _digit) is TRUE


def _digit(node: Expr) -> Expr | None:
    """A digit of a flattened place as an axis, whose extent bounds it even if that is a symbol."""
    match node:
        case Op("lt", (Counter() as place, end)) if end is place.extent:
            return TRUE
        case Op("floordiv" | "mod", (Counter() as place, divisor)) if not divisor.free:
            size = divisor.children[0] if _is_at_least_one(divisor) else divisor
            rest = _divided(place.extent, size)
            if rest is not None:
                extent = rest if node.name == "floordiv" else as_size(size)
                return Counter(f"{node.name} {divisor.fingerprint}", extent, place)
    return None


def _is_at_least_one(divisor: Expr) -> bool:
    match divisor:
        case Op("max", (_, Const(1))):
            return True
    return False


def _divided(total: Size, size: Size) -> Size | None:
    (whole, own), (part, theirs) = _factors(total), _factors(size)
    if part < 1 or whole % part or theirs - own:
        return None
    return product([whole // part, *(own - theirs).elements()])


def _factors(size: Size) -> tuple[int, Multiset[Expr]]:
    match size:
        case int(value) | Const(int(value)):
            return value, Multiset()
        case Op("mul", (left, right)):
            (first, some), (second, more) = _factors(left), _factors(right)
            return first * second, some + more
    assert isinstance(size, Expr)
    return 1, Multiset([size])
