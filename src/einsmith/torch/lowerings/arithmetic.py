"""Pointwise arithmetic."""

from __future__ import annotations

from einsmith.torch.lowerings.table import lowers
from einsmith.torch.symbolic.array import Array, Operand
from einsmith.torch.symbolic.builder import Builder
from einsmith.torch.symbolic.types import promoted


@lowers("add.Tensor", "add.Scalar")
def add(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    x, y = promoted(x, y)
    return x + y * alpha
