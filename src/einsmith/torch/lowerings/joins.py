"""Joins and embeddings of views in the eager door, where a copy for each part serves any list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from einsmith.torch.eager.operators import Operator, copy, expected_results
from einsmith.torch.lowerings.table import performs, table
from einsmith.torch.symbolic.array import Declined, require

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


def _replacing(x: torch.Tensor, source: torch.Tensor, view: Callable[..., Any], *at: Any) -> Any:
    """ATen's result has the storage, offset and strides of `x`, which functionalization needs."""
    if torch._debug_has_internal_overlap(x) == 1:
        result = copy(torch.empty_like(x), x)
    else:
        whole = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
        result = copy(torch.empty_like(whole), whole)
        result = result.as_strided(x.shape, x.stride(), x.storage_offset())
    try:
        part = view(result, *at)
    except (IndexError, RuntimeError) as error:
        raise Declined(str(error)) from None
    require(part.shape == source.shape, "the source does not fit")
    copy(part, source)
    return result


@performs("select_scatter")
def select_scatter(x: torch.Tensor, source: torch.Tensor, *place: Any) -> Any:
    return _replacing(x, source, torch.select, *place)


@performs("slice_scatter")
def slice_scatter(x: torch.Tensor, source: torch.Tensor, *place: Any) -> Any:
    return _replacing(x, source, torch.ops.aten.slice, *place)
