"""Grouped products in eager dispatch. A compiled graph keeps ATen's, which needs no padding."""

from __future__ import annotations

from typing import Any

import torch

from einsmith.ops.array import require
from einsmith.ops.grouped_products import grouped_product
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp

_product = EagerOp(grouped_product)


@performs("_grouped_mm")
def grouped_mm(
    x: torch.Tensor,
    y: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None,
) -> Any:
    require(bias is None and dtype in (None, x.dtype), "it has a bias, or converts its result")
    require(y.ndim and y.shape[-1] * y.itemsize % 16 == 0, "ATen pads its rows to 16 bytes")
    return _product(x, y, offsets)
