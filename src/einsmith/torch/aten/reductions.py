"""Reductions whose result the host reads."""

from __future__ import annotations

import torch

from einsmith.ir.expr import Combine
from einsmith.ops.array import (
    Array,
    require,
)
from einsmith.ops.builder import Builder
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp


@EagerOp
def _all_equal(b: Builder, x: Array, y: Array) -> Array:
    return b.reduce(Combine.MIN, x == y)


@performs("equal")
def equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    require(x.dtype == y.dtype and x.device == y.device, "the types or the devices differ")
    return x.shape == y.shape and bool(_all_equal(x, y).item())
