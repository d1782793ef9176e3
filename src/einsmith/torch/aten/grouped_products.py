"""Grouped products in eager dispatch, where ATen takes the types that its meta kernel refuses."""

from __future__ import annotations

from einsmith.ops.lowerings.grouped_products import grouped_mm
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp

performs("_grouped_mm")(EagerOp(grouped_mm))
