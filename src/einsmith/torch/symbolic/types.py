"""PyTorch's element types and its rules for the type of a result."""

from __future__ import annotations

from functools import reduce

import torch

from einsmith.api.pytorch import torch_type
from einsmith.ir.dtypes import BOOL, DTYPES, FLOAT64, DType
from einsmith.language.values import category, promote_types
from einsmith.ops.array import Array, Operand, as_array, is_tensor, require


def dtype_of(dtype: torch.dtype | None, default: DType | None = None) -> DType:
    """Our type for a `dtype` argument. Without a `default`, None means PyTorch's default float."""
    if dtype is None:
        return default or dtype_of(torch.get_default_dtype())
    label = str(dtype).removeprefix("torch.")
    require(label in DTYPES, f"the type {label} is not supported")
    return DTYPES[label]


def number_type(dtype: DType) -> type:
    """The Python type of one element."""
    return float if dtype.is_float else bool if dtype is BOOL else int


def finfo(dtype: DType) -> torch.finfo:
    return torch.finfo(torch_type(dtype))


def result_type(*operands: Operand) -> DType:
    """As `torch.result_type`: tensors of rank 0, and then numbers, count only by their kind."""
    tiers: tuple[list[DType], ...] = [], [], []
    for operand in operands:
        array = as_array(operand)
        if is_tensor(operand):
            tiers[array.ndim == 0].append(array.dtype)
        else:
            tiers[2].append(dtype_of(None) if array.dtype.is_float else array.dtype)
    return max((reduce(promote_types, tier) for tier in tiers if tier), key=category)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_float else dtype_of(None)


def promoted(*operands: Operand, to_float: bool = False) -> list[Array]:
    """The operands in their common type. As in ATen's arithmetic, a number keeps its digits."""
    dtype = result_type(*operands)
    dtype = floating(dtype) if to_float else dtype
    arrays = map(as_array, operands)
    return [x.cast(dtype) if x.ndim or dtype is BOOL else x.to(dtype) for x in arrays]


def rounded_to_common(*operands: Operand) -> list[Array]:
    """As `promoted`, but numbers are rounded too: a float16 0.1 must equal the number 0.1."""
    dtype = result_type(*operands)
    return [as_array(operand).cast(dtype) for operand in operands]


def fitted(value: Operand, dtype: DType) -> Array:
    """A `Scalar` argument as an element of `dtype`."""
    x = as_array(value)
    is_cut = x.dtype.is_float and dtype.is_integer and not is_tensor(value)
    return (x.to(FLOAT64) if is_cut else x).cast(dtype)


def widened(x: Array) -> Array:
    """In the type that arithmetic on it is done in, so that what is stored keeps its digits."""
    return x.to(x.dtype.computed)
