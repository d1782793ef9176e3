"""A traced graph's sizes: plain ints, or SymPy expressions over PyTorch's size symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy
import torch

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


def volume(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return dim_of(total)


def symbols_in(sizes: Iterable[Dim]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def value_at(size: Dim, values: Values) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace({each: sympy.Integer(values[each]) for each in size.free_symbols}))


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
