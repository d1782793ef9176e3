"""Functions with a complex result, which a program gives as its two parts."""

from __future__ import annotations

import torch

from einsmith.ops.array import (
    Array,
    call,
    require,
)
from einsmith.ops.builder import Builder
from einsmith.ops.views import concatenate, unsqueeze
from einsmith.torch.aten.table import performs
from einsmith.torch.eager_ops.eager_op import EagerOp


@EagerOp
def _parts(b: Builder, radius: Array, angle: Array) -> Array:
    parts = [unsqueeze(radius * call(name, angle), -1) for name in ("cos", "sin")]
    return concatenate(parts, parts[0].ndim - 1)


@performs("polar")
def polar(radius: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    is_real = radius.dtype in (torch.float32, torch.float64)
    require(is_real and angle.dtype == radius.dtype, "it takes float32 or float64")
    return torch.view_as_complex(_parts(radius, angle))
