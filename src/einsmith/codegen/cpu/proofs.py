"""Proving that a mask holds wherever a tile's dims are in use."""

from __future__ import annotations

from collections import Counter

from einsmith.codegen.cpu.loops import LoopCounter
from einsmith.ir.build import TRUE, apply
from einsmith.ir.expr import Apply, Const, Expr, Size, as_size, product
from einsmith.ir.linear import Linear
from einsmith.ir.walk import rewrite, substitute
from einsmith.lower.tile import TileDim


def is_implied(mask: Expr, ends: dict[TileDim, Size]) -> bool:
    """Whether `mask` holds wherever each dim is below its end."""
    for dim, end in ends.items():
        match end:
            case Apply("min", (left, Const())):
                # The dim is some place below a total, less where its tile starts.
                form = Linear.of(left)
                start = Linear({term: -by for term, by in form.terms.items() if term.free})
                place = LoopCounter("place", as_size((form + start).expr()), dim)
                known = {apply("lt", dim, left): TRUE}
                mask = substitute(substitute(mask, known), {dim: place - start.expr()})
            case int():
                mask = substitute(mask, {dim: LoopCounter("place", end, dim)})
            case _:
                mask = substitute(mask, {apply("lt", dim, end): TRUE})
    return mask is TRUE or rewrite(mask, _digit) is TRUE


def _digit(node: Expr) -> Expr | None:
    """A digit of a flattened place as an axis, whose extent bounds it even if that is a symbol."""
    match node:
        case Apply("lt", (LoopCounter() as place, end)) if end is place.extent:
            return TRUE
        case Apply("floordiv" | "mod", (LoopCounter() as place, divisor)) if not divisor.free:
            size = divisor.children[0] if _is_at_least_one(divisor) else divisor
            rest = _divided(place.extent, size)
            if rest is not None:
                extent = rest if node.name == "floordiv" else as_size(size)
                return LoopCounter(f"{node.name} {divisor.fingerprint}", extent, place)
    return None


def _is_at_least_one(divisor: Expr) -> bool:
    match divisor:
        case Apply("max", (_, Const(1))):
            return True
    return False


def _divided(total: Size, size: Size) -> Size | None:
    (whole, own), (part, theirs) = _factors(total), _factors(size)
    if part < 1 or whole % part or theirs - own:
        return None
    return product([whole // part, *(own - theirs).elements()])


def _factors(size: Size) -> tuple[int, Counter[Expr]]:
    match size:
        case int(value) | Const(int(value)):
            return value, Counter()
        case Apply("mul", (left, right)):
            (first, some), (second, more) = _factors(left), _factors(right)
            return first * second, some + more
    assert isinstance(size, Expr)
    return 1, Counter([size])
