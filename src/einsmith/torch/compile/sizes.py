"""A traced graph's sizes: plain ints, or SymPy expressions over PyTorch's size symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.functions import Max

Dim: TypeAlias = Any
"""An int, or an expanded SymPy expression, so that equal polynomials compare equal."""

Values: TypeAlias = Mapping[sympy.Symbol, int]


def dim_of(size: Any) -> Dim:
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


def dims_of(sizes: Iterable[Any]) -> tuple[Dim, ...]:
    return tuple(map(dim_of, sizes))


def without_floors(size: Any, shapes: set[Dim]) -> Dim:
    """A stride or an offset with `n` for `max(1, n)`: if a size is 0, no element is reached."""
    size = dim_of(size)
    if isinstance(size, int):
        return size
    floors = (each for each in size.atoms(sympy.Function, Max) if isinstance(each, Max))
    pairs = ((floor, floor.args[-1]) for floor in floors if floor.args[:-1] == (1,))
    idle = {floor: n for floor, n in pairs if n in shapes or {*sympy.Mul.make_args(n)} <= shapes}
    return dim_of(size.xreplace(idle))


def volume(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return dim_of(total)


def symbols_in(sizes: Iterable[Dim]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def value_at(size: Dim, values: Values) -> int:
    return size if isinstance(size, int) else int(_substituted(size, values))


def _substituted(formula: sympy.Expr, values: Values) -> sympy.Expr:
    return formula.xreplace({each: sympy.Integer(values[each]) for each in formula.free_symbols})


@dataclass(frozen=True)
class Formula:
    """A float that follows from sizes, as `1 / sqrt(x.shape[0])` does."""

    expr: sympy.Expr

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
