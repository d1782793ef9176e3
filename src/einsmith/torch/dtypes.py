"""PyTorch's element types, as the compiler's."""

from __future__ import annotations

import torch

from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ops.array import require


def dtype_of(dtype: torch.dtype) -> DType:
    """Raises `Declined` for a type that has no counterpart."""
    label = str(dtype).removeprefix("torch.")
    require(label in DTYPES, f"the type {label} is not supported")
    return DTYPES[label]
