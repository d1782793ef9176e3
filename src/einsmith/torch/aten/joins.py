"""Joins and embeddings of views in eager dispatch, where a copy for each part serves any list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.ops.array import Declined, require
from einsmith.torch.aten.table import overload, performs, table
from einsmith.torch.eager_ops.operators import EagerOverload, copy, expected_results

_MOST_CHOSEN = 3
"""Up to this many parts may be one kernel that chooses among them. More are copied one by one."""
_FEW_ELEMENTS = 8192
"""A CPU copies more than this much faster than it chooses."""

_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


@cache
def _choosing(op: OpOverload) -> EagerOverload:
    return EagerOverload(table()[op])


@lru_cache(maxsize=1024)
def _joined_layout(op: OpOverload, parts: tuple[_Layout, ...], dim: int) -> _Layout:
    metas = [torch.empty_strided(*layout, dtype=dtype, device="meta") for dtype, *layout in parts]
    (joined,) = expected_results(op, (metas, dim), {})
    return joined.dtype, joined.shape, joined.stride()


def _join(op: OpOverload, tensors: Sequence[torch.Tensor], dim: int) -> Any:
    require(len({x.device for x in tensors}) == 1, "the tensors are not on one device")
    is_cheap = tensors[0].is_cuda or sum(x.numel() for x in tensors) <= _FEW_ELEMENTS
    if is_cheap and len(tensors) <= _MOST_CHOSEN:
        return _choosing(op)(tensors, dim)
    parts = tuple((x.dtype, x.shape, x.stride()) for x in tensors)
    dtype, shape, strides = _joined_layout(op, parts, dim)
    result, start = torch.empty_strided(shape, strides, dtype=dtype, device=tensors[0].device), 0
    for part in tensors:
        part = part if op is torch.ops.aten.cat.default else part.unsqueeze(dim)
        if part.shape != (0,):
            copy(result.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return result


for _name in ("cat", "stack"):
    performs(_name)(partial(_join, overload(_name)))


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


@performs("diagonal_scatter")
def diagonal_scatter(x: torch.Tensor, source: torch.Tensor, *place: Any) -> Any:
    return _replacing(x, source, torch.diagonal, *place)


@performs("as_strided_scatter")
def as_strided_scatter(x: torch.Tensor, source: torch.Tensor, *place: Any) -> Any:
    return _replacing(x, source, torch.as_strided, *place)
