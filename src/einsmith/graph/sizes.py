"""A graph's sizes: ints, or SymPy expressions where a front end has sizes that vary.

SymPy comes with such a front end, so a graph of fixed sizes does not import it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Dim: TypeAlias = Any
"""An int, or an expanded SymPy expression, so that equal polynomials compare equal."""

Values: TypeAlias = Mapping[Any, int]
"""The value of each SymPy symbol."""


def is_symbolic(value: object) -> bool:
    return hasattr(value, "free_symbols")


def expanded(size: Dim) -> Dim:
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else size.expand()


def volume(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return expanded(total)


def symbols_in(sizes: Iterable[Dim]) -> set[Any]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def value_at(size: Dim, values: Values) -> int:
    """SymPy takes long to substitute, so a polynomial is worked out here."""
    if isinstance(size, int):
        return size
    if size.is_Symbol:
        return values[size]
    if (size.is_Add or size.is_Mul) and all(each.is_integer for each in size.args):
        parts = [value_at(each, values) for each in size.args]
        return sum(parts) if size.is_Add else math.prod(parts)
    return int(size if size.is_Integer else _substituted(size, values))


def _substituted(formula: Any, values: Values) -> Any:
    import sympy

    return formula.xreplace({each: sympy.Integer(values[each]) for each in formula.free_symbols})


@dataclass(frozen=True)
class Formula:
    """A float that follows from sizes, as `1 / sqrt(x.shape[0])` does."""

    expr: Any

    def at(self, values: Values) -> float:
        return float(_substituted(self.expr, values))


def common_factor(size: Dim) -> int:
    """A number that always divides `size`; 0 where `size` is 0."""
    if isinstance(size, int):
        return abs(size)
    factor, rest = size.as_content_primitive()
    return int(factor) if factor.is_Integer and rest.is_integer else 1


def packed_strides(shape: tuple[Dim, ...], order: Iterable[int]) -> tuple[Dim, ...]:
    """Strides without gaps. `order` lists the dimensions from the innermost out."""
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    for dim in order:
        strides[dim], step = step, volume([step, shape[dim]])
    return tuple(strides)


def overlaps_itself(shape: Iterable[int], strides: Iterable[int]) -> bool:
    """False only where each dimension steps past all those inside it."""
    reach = 0
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
