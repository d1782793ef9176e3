"""Sizes and layouts at run time, when every symbol has a value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from einsmith.codegen.sizes import byte_span
from einsmith.ir.expr import Expr, Size, Sym, Tensor, as_size
from einsmith.ir.walk import find, substitute, value_of

Sizes: TypeAlias = Mapping[str, int]
"""The value of each symbol, by name."""

ALIGNMENT = 16
"""No kernel gains from more."""


def values_of(extents: Iterable[Size], sizes: Sizes) -> tuple[int, ...]:
    return tuple([size if type(size) is int else value_of(size, sizes) for size in extents])


def known(extents: Iterable[Size]) -> tuple[int, ...]:
    """The shape or strides of a tensor that has no symbols."""
    return values_of(extents, {})


def concrete(tensor: Tensor, sizes: Sizes) -> Tensor:
    shape, strides = values_of(tensor.shape, sizes), values_of(tensor.strides, sizes)
    return Tensor(tensor.name, tensor.dtype, shape, strides, tensor.alignment)


def substituted(tensor: Tensor, sizes: Mapping[str, Size]) -> Tensor:
    """With the symbols that `sizes` names replaced, by numbers or by other symbols."""
    named = (each for each in symbols_of([tensor]) if each.name in sizes) if sizes else ()
    values: dict[Expr, Size] = {symbol: sizes[symbol.name] for symbol in named}
    if not values:
        return tensor
    shape, strides = (
        tuple(n if isinstance(n, int) else as_size(substitute(n, values)) for n in extents)
        for extents in (tensor.shape, tensor.strides)
    )
    return replace(tensor, shape=shape, strides=strides)


def symbols_of(tensors: Iterable[Tensor]) -> list[Sym]:
    extents = (extent for tensor in tensors for extent in (*tensor.shape, *tensor.strides))
    return find(Sym, *(extent for extent in extents if isinstance(extent, Expr)))


def span(tensor: Tensor) -> tuple[int, int]:
    """The bytes that hold a concrete tensor, as a range of offsets from its first element."""
    return byte_span(tensor, {})


def end_of(tensor: Tensor, sizes: Sizes) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    shape = values_of(tensor.shape, sizes)
    if 0 in shape:
        return 0
    pairs = zip(shape, values_of(tensor.strides, sizes), strict=True)
    return (
        1 + sum([(size - 1) * step for size, step in pairs if step > 0])
    ) * tensor.dtype.itemsize


def alignment_of(address: int) -> int:
    return min(address & -address or ALIGNMENT, ALIGNMENT)


def normalised(tensor: Tensor) -> Tensor:
    """One spelling for layouts that differ only where no element can tell."""
    shape, strides = known(tensor.shape), list(known(tensor.strides))
    if 0 in shape:
        return Tensor.dense(tensor.name, tensor.dtype, shape)
    following = 1
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = following
        following = abs(strides[dim]) * shape[dim] or following
    return replace(tensor, strides=tuple(strides))


def is_dense(tensor: Tensor) -> bool:
    return tensor == Tensor.dense(tensor.name, tensor.dtype, tensor.shape)
