"""`cat` and `stack` in the eager door, where a list of any length must need no new kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from einsmith.torch.eager.operators import Operator, copy, expected_results
from einsmith.torch.lowerings.table import performs, table
from einsmith.torch.symbolic.array import require

_MOST_CHOSEN = 3
"""Up to this many parts are one kernel that chooses among them. More are copied one by one."""


class _Join:
    def __init__(self, name: str) -> None:
        self._op = getattr(torch.ops.aten, name).default
        self._whole: Operator | None = None

    def __call__(self, tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        entry = table()[self._op]
        if len(tensors) <= _MOST_CHOSEN:
            self._whole = self._whole or Operator(entry)
            joined: torch.Tensor = self._whole(tensors, dim)
            return joined
        require(len({x.device for x in tensors}) == 1, "the tensors are on several devices")
        (layout,) = expected_results(self._op, (tensors, dim), {})
        result = torch.empty_like(layout, device=tensors[0].device)
        start = 0
        for part in tensors:
            part = part if self._op is torch.ops.aten.cat.default else part.unsqueeze(dim)
            if part.shape != (0,):
                copy(result.narrow(dim, start, part.shape[dim]), part)
                start += part.shape[dim]
        return result


for _name in ("cat", "stack"):
    performs(_name)(_Join(_name))
