"""Type promotion, by PyTorch's rules."""

from __future__ import annotations

from functools import reduce

import ml_dtypes

from einsmith.ir.dtypes import BOOL, FLOAT64, DType
from einsmith.language.values import category, promote_types
from einsmith.ops.array import Array, Operand, as_array, is_tensor
from einsmith.ops.builder import Builder


def number_type(dtype: DType) -> type:
    """The Python type of one element."""
    return float if dtype.is_float else bool if dtype is BOOL else int


def largest(dtype: DType) -> float:
    """The greatest finite value of a float type."""
    return float(ml_dtypes.finfo(dtype.numpy).max)


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next value of a float type."""
    return float(ml_dtypes.finfo(dtype.numpy).eps)


def result_type(b: Builder, *operands: Operand) -> DType:
    """As `torch.result_type`: tensors of rank 0, and then numbers, count only by their kind."""
    tiers: tuple[list[DType], ...] = [], [], []
    for operand in operands:
        array = as_array(operand)
        if is_tensor(operand):
            tiers[array.ndim == 0].append(array.dtype)
        else:
            tiers[2].append(b.default_float if array.dtype.is_float else array.dtype)
    return max((reduce(promote_types, tier) for tier in tiers if tier), key=category)


def floating(b: Builder, dtype: DType) -> DType:
    return dtype if dtype.is_float else b.default_float


def promoted(b: Builder, *operands: Operand, to_float: bool = False) -> list[Array]:
    """The operands in their common type. As in ATen's arithmetic, a number keeps its digits."""
    dtype = result_type(b, *operands)
    dtype = floating(b, dtype) if to_float else dtype
    arrays = map(as_array, operands)
    return [x.cast(dtype) if x.ndim or dtype is BOOL else x.to(dtype) for x in arrays]


def rounded_to_common(b: Builder, *operands: Operand) -> list[Array]:
    """As `promoted`, but numbers are rounded too: a float16 0.1 must equal the number 0.1."""
    dtype = result_type(b, *operands)
    return [as_array(operand).cast(dtype) for operand in operands]


def fitted(value: Operand, dtype: DType) -> Array:
    """A `Scalar` argument as an element of `dtype`."""
    x = as_array(value)
    is_cut = x.dtype.is_float and dtype.is_integer and not is_tensor(value)
    return (x.to(FLOAT64) if is_cut else x).cast(dtype)


def widened(x: Array) -> Array:
    """In the type that arithmetic on it is done in, so that what is stored keeps its digits."""
    return x.to(x.dtype.computed)
