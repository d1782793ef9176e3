"""Index maps: arrays that are other arrays' elements in another order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from einsmith.ir.expr import Size, product
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, Operand, define, require, same, where

_Item = TypeVar("_Item")


def dimension(dim: int, rank: int) -> int:
    """Counted from the front. As in PyTorch, a tensor of rank 0 has the dimensions 0 and -1."""
    rank = max(rank, 1)
    require(-rank <= dim < rank, "a dimension is out of range")
    return dim % rank


def dimensions(dims: int | Iterable[int] | None, rank: int) -> list[int]:
    """In order. None, or an empty list, means all."""
    listed = [dimension(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims or ())]
    require(len(set(listed)) == len(listed), "a dimension is repeated")
    return sorted(listed) if listed and rank else list(range(rank))


def replaced(items: Sequence[_Item], dim: int, *new: _Item) -> tuple[_Item, ...]:
    """With `new`, which may be none or several, in place of the item at `dim`."""
    return (*items[:dim], *new, *items[dim + 1 :])


def permute(x: Array, dims: Sequence[int]) -> Array:
    order = [dimension(dim, x.ndim) for dim in dims]
    shape = [x.shape[dim] for dim in order]
    return x.view(shape, lambda *at: [at[order.index(dim)] for dim in range(x.ndim)])


def transpose(x: Array, first: int, second: int) -> Array:
    first, second = dimension(first, x.ndim), dimension(second, x.ndim)
    return permute(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


def unsqueeze(x: Array, *dims: int) -> Array:
    """`dims` are places in the result."""
    rank = x.ndim + len(dims)
    new, sizes = {dimension(dim, rank) for dim in dims}, iter(x.shape)
    shape = [1 if dim in new else next(sizes) for dim in range(rank)]
    return x.view(shape, lambda *at: [index for dim, index in enumerate(at) if dim not in new])


def select(x: Array, dim: int, index: Size) -> Array:
    dim = dimension(dim, x.ndim)
    return x.view(replaced(x.shape, dim), lambda *at: (*at[:dim], index, *at[dim:]))


def narrow(x: Array, dim: int, start: Size, length: Size, step: Size = 1) -> Array:
    dim = dimension(dim, x.ndim)
    shape = replaced(x.shape, dim, length)
    return x.view(shape, lambda *at: replaced(at, dim, at[dim] * step + start))


def along(x: Array, dim: int, rank: int) -> Array:
    """A vector, laid along one dimension so that it broadcasts over the others."""
    return unsqueeze(x, *(other for other in range(rank) if other != dim))


def reshape(x: Array, sizes: Sequence[Size]) -> Array:
    shape = tuple(sizes)
    if -1 in shape:
        at = shape.index(-1)
        shape = replaced(shape, at, _quotient(x.shape, replaced(shape, at)))
    if shape == x.shape:
        return x
    require(same(product(shape), x.numel), "the shapes hold different numbers of elements")
    if x.numel == 0:
        return x.view(shape, lambda *_: [0] * x.ndim)
    runs = _runs(x.shape, shape)

    def source(*at: Size) -> list[Size]:
        indices: list[Size] = [0] * x.ndim
        for old, new in runs:
            flat: Size = 0
            for dim in new:
                flat = flat * shape[dim] + at[dim]
            for dim in reversed(old[1:]):
                indices[dim], flat = flat % x.shape[dim], flat // x.shape[dim]
            indices[old[0]] = flat
        return indices

    return x.view(shape, source)


def _quotient(sizes: Sequence[Size], divisors: Sequence[Size]) -> Size:
    """Equal sizes cancel first, so that symbols need no division."""
    left, rest = list(sizes), []
    for divisor in divisors:
        if divisor in left:
            left.remove(divisor)
        else:
            rest.append(divisor)
    require(0 not in divisors, "a size of -1 is ambiguous")
    return product(left) // product(rest)


def _runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions, on either side, that hold the same elements."""
    sources, targets = ([d for d, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while sources and targets:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while gap := hint(product([old[d] for d in left]) - product([new[d] for d in right])):
            if gap > 0:
                right.append(targets.pop(0))
            else:
                left.append(sources.pop(0))
        runs.append((left, right))
    return runs


def concatenate(parts: Sequence[Array], dim: int) -> Array:
    """By halves, so that an element of many parts is found in few choices."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = concatenate(parts[:half], dim), concatenate(parts[half:], dim)
    edge = first.shape[dim]

    def element(*at: Array) -> Array:
        return where(at[dim] < edge, first[at], second[replaced(at, dim, at[dim] - edge)])

    return define(replaced(first.shape, dim, edge + second.shape[dim]), element)


def pad(x: Array, widths: Sequence[tuple[Size, Size]], value: Operand = 0) -> Array:
    """`widths` holds what goes before and after each of the last dimensions, and may cut."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]

    def element(*at: Array) -> Array:
        inner = [index - before for index, (before, _) in zip(at, widths, strict=True)]
        result = x[inner]
        for index, size, width in zip(inner, x.shape, widths, strict=True):
            if width != (0, 0):
                result = where((index >= 0) & (index < size), result, value)
        return result

    return define([a + size + b for size, (a, b) in zip(x.shape, widths, strict=True)], element)
