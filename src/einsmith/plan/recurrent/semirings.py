"""The senses in which a step may be linear: `a * h + x`, `max(h + a, x)` and `min(h + a, x)`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from einsmith.ir.build import apply, const, is_finite, promote, select
from einsmith.ir.dtypes import BOOL, DType
from einsmith.ir.expr import Apply, Expr
from einsmith.ir.terms import Term, call, where


@dataclass(frozen=True)
class Semiring:
    plus: str
    times: str
    zero: float
    one: float

    @property
    def _is_ordinary(self) -> bool:
        return self.plus == "add"

    def takes(self, dtype: DType) -> bool:
        """Integers that wrap are a ring, but have no zero for a maximum."""
        return dtype.is_float or (self._is_ordinary and dtype is not BOOL)

    def tracks_infinities(self, dtype: DType) -> bool:
        """Whether a chunk also records what it makes of an infinite state."""
        return self._is_ordinary and dtype.is_float

    def part(self, node: Apply, parts: Mapping[Expr, Expr]) -> Expr | None:
        """The terms of `node` that depend on the state, given its operands'. None if not linear."""
        name, own = node.name, [parts.get(arg) for arg in node.args]
        inverse = "div" if self._is_ordinary else "sub"
        match own:
            case [Expr() as left, Expr() as right]:
                adds = name == self.plus or (name == "sub" and self._is_ordinary)
                return apply(name, left, right) if adds else None
            case [Expr() as part, None] if name in (self.times, inverse):
                return apply(name, part, node.args[1])
            case [None, Expr() as part] if name == self.times:
                return apply(name, node.args[0], part)
            case [Expr() as part, None] | [None, Expr() as part] if name == self.plus:
                return part
            case [Expr() as part, None] if name == "sub":
                return part
            case [None, Expr() as part] | [Expr() as part] if name in ("sub", "neg"):
                return apply("neg", part) if self._is_ordinary else None
            case [None, chosen, otherwise] if name == "select":
                zero = const(self.zero, node.dtype)
                return select(node.args[0], chosen or zero, otherwise or zero)
            case [Expr() as part] if part.dtype.computed is node.dtype.computed:
                is_exact = name == "cast" and not node.dtype.is_narrow_float
                return promote(part, node.dtype) if is_exact or name in ("promote", "pin") else None
        return None

    def applied(self, gates: Sequence[Expr], state: Sequence[Expr]) -> Expr:
        """What a chunk makes of the state that enters it. After the gates may come what it makes
        of infinities: 0 if it resets the state, and NaN if it multiplies that by 0."""
        values, factors = [Term(each) for each in state], [Term(each) for each in gates]
        terms = [call(self.times, *pair) for pair in zip(factors, values, strict=False)]
        if not self.tracks_infinities(values[0].dtype):
            return reduce(partial(call, self.plus), terms).expr
        pairs = zip(values, terms, strict=True)
        finite = reduce(
            Term.__add__, (where(value.equals(0), value, term) for value, term in pairs)
        )
        total, infinite = reduce(Term.__add__, values), factors[-1]
        unbounded = where(infinite.equals(0), infinite, infinite * total)
        return select(is_finite(total.expr), finite.expr, unbounded.expr)


SEMIRINGS = (
    Semiring("add", "mul", 0, 1),
    Semiring("max", "add", -math.inf, 0),
    Semiring("min", "add", math.inf, 0),
)
