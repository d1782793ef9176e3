"""Tensors whose values are the same in every call, such as a model's weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from einsmith.ir.expr import Expr, Param, Read, Sym, Tensor, as_expr
from einsmith.ir.walk import find


@dataclass(frozen=True)
class ConstantTensor(Tensor):
    """An input of fixed sizes, or scratch that a pre-pass makes of such inputs alone.

    That pre-pass costs a call nothing: see `graph/packing.py`.
    """

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        return cls(tensor.name, tensor.dtype, tensor.shape, tensor.strides, tensor.alignment)


@dataclass(frozen=True)
class SpreadFilters(ConstantTensor):
    """3 by 3 filters, along its first dimension, that pass `plan.winograd.are_spread`."""


def is_constant(value: Expr) -> bool:
    """Whether it reads constants, and depends on nothing else but axes of fixed extents."""
    reads, extents = find(Read, value), (as_expr(axis.extent) for axis in value.free)
    is_fixed = not find(Sym, value, *extents) and not find(Param, value)
    are_constant = all(isinstance(r.tensor, ConstantTensor) and not r.checked for r in reads)
    return bool(reads) and is_fixed and are_constant
