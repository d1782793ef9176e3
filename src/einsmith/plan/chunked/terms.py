"""An expression as a sum of guarded products.

a * select(c, s, s0) + k * v   ->   (a, s) where c;  (a, s0) where not c;  (k, v)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from einsmith.ir.build import FALSE, all_of, apply, cast, conjuncts, const, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, as_expr
from einsmith.ir.linear import Linear
from einsmith.ir.walk import substitute

_MOST_TERMS, _MOST_FACTORS = 12, 16


class NotChunkable(Exception):
    """The program does not have the structure that the chunked form needs."""


@dataclass(frozen=True)
class GuardedProduct:
    """The product of `factors`, each in its own type, where all `conditions` hold; else zero."""

    factors: tuple[Expr, ...]
    conditions: tuple[Expr, ...] = ()
    narrow: DType | None = None
    """The 16-bit type that the program gives the product, if it gives it one."""

    def times(self, other: GuardedProduct) -> GuardedProduct:
        conditions = tuple(dict.fromkeys((*self.conditions, *other.conditions)))
        return GuardedProduct(self.factors + other.factors, conditions, self.narrow or other.narrow)

    def at(self, values: Mapping[Axis, Size]) -> GuardedProduct:
        factors = tuple(substitute(each, values) for each in self.factors)
        conditions = conjuncts(substitute(all_of(self.conditions), values))
        return replace(self, factors=factors, conditions=tuple(conditions))

    def value(self, dtype: DType) -> Expr:
        return where(self.conditions, product_of(self.factors, dtype))

    def only_step(self, axis: Axis) -> Size | None:
        """The first or last value of `axis`, if the conditions hold at no other."""
        for end in (0, axis.extent - 1):
            if any(_holds_only_at(each, axis, end) for each in self.conditions):
                return end
        return None


def where(conditions: Iterable[Expr], value: Expr) -> Expr:
    """Zero unless all hold. Each stays under those before it, which may guard its reads."""
    for condition in reversed(list(conditions)):
        value = select(condition, value, const(0, value.dtype))
    return value


def product_of(factors: Iterable[Expr], dtype: DType) -> Expr:
    own = [cast(each, dtype) for each in factors]
    return reduce(lambda total, each: apply("mul", total, each), own or [const(1, dtype)])


def sum_of(terms: Iterable[Expr], dtype: DType) -> Expr:
    return reduce(lambda total, each: apply("add", total, each), list(terms) or [const(0, dtype)])


def _holds_only_at(condition: Expr, axis: Axis, end: Size) -> bool:
    match condition:
        case Apply("eq" | "lt" | "le" as name, (left, right)) if left.is_index and right.is_index:
            gap = Linear.of(right) - Linear.of(left) + -(name == "lt")
            step = gap.terms.get(axis, 0)
            there = substitute(gap.expr(), {axis: end})
            is_inward = name == "eq" or (step < 0) == (end == 0)
            return step != 0 and is_inward and there is as_expr(0)
    return False


def expanded(root: Expr, opens: Callable[[Expr], bool]) -> list[GuardedProduct]:
    """Products are always taken apart. Sums and choices are only where `opens` accepts them."""
    done: dict[Expr, list[GuardedProduct]] = {}

    def terms(node: Expr) -> list[GuardedProduct]:
        if node not in done:
            found = [each for each in split(node) if FALSE not in each.conditions]
            if len(found) > _MOST_TERMS or any(len(t.factors) > _MOST_FACTORS for t in found):
                raise NotChunkable
            if node.dtype.is_narrow_float and opens(node):
                found = [replace(each, narrow=node.dtype) for each in found]
            done[node] = found
        return done[node]

    def scaled(node: Expr, by: GuardedProduct) -> list[GuardedProduct]:
        return [by.times(each) for each in terms(node)]

    def split(node: Expr) -> list[GuardedProduct]:
        minus = GuardedProduct((const(-1, node.dtype),))
        match node:
            case Apply("mul", (left, right)):
                return [a.times(b) for a in terms(left) for b in terms(right)]
            case Apply("div", (top, bottom)) if top.free - bottom.free:
                return scaled(top, GuardedProduct((apply("div", const(1, node.dtype), bottom),)))
            case Apply("cast" | "promote", (inner,)) if _keeps_value(node, inner):
                return terms(inner)
            case Apply("neg", (inner,)):
                return scaled(inner, minus)
            case Apply("add", (left, right)) if opens(node):
                return terms(left) + terms(right)
            case Apply("sub", (left, right)) if opens(node):
                return terms(left) + scaled(right, minus)
            case Apply("select", (test, *choices)) if opens(node):
                tests = (GuardedProduct((), (*conjuncts(t),)) for t in (test, apply("not", test)))
                pairs = zip(choices, tests, strict=True)
                return [t for own, by in pairs if not _is_zero(own) for t in scaled(own, by)]
        return [GuardedProduct((node,))]

    return terms(root)


def _keeps_value(conversion: Apply, inner: Expr) -> bool:
    is_wider = conversion.name == "promote" or inner.dtype.bits < conversion.dtype.bits
    return inner.dtype.is_float and is_wider


def _is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0
