"""Spells out operators that torch.compile leaves to ATen, which a whole model does not have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from einsmith.graph.values import Buffer
from einsmith.ir.dtypes import BOOL
from einsmith.torch.compile.entry import decompositions
from einsmith.torch.compile.inlined_ops import CALL, inlined_call
from einsmith.torch.compile.tensors import dims_of

aten = torch.ops.aten

_PYTORCHS = (
    *("_batch_norm_no_update", "dist", "grid_sampler_2d", "ldexp", "narrow_copy"),
    *("permute_copy", "tril_indices", "triu_indices", "unbind_copy", "view_copy"),
)
_SUM, _MEAN = 0, 1


@cache
def model_decompositions() -> dict[Any, Callable[..., Any]]:
    writes = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)
    return {
        **get_decompositions([getattr(aten, name) for name in _PYTORCHS]),
        **decompositions(),
        **{op.default: partial(_without_gaps, op.default) for op in writes},
        CALL: inlined_call,
        aten.empty.memory_format: _empty,
        aten.empty_permuted.default: _empty_permuted,
        aten._embedding_bag.default: _embedding_bag,
        aten._embedding_bag_forward_only.default: _embedding_bag,
    }


def _without_gaps(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A write to a slice is traced with the slice's strides, and a result must fill its memory."""
    shape, strides = dims_of(x.shape), dims_of(x.stride())
    if 0 in shape or Buffer(BOOL, shape, strides).whole.order is not None:
        return NotImplemented
    if op is aten.copy.default:
        return args[0].to(x.dtype).expand(x.shape).clone(memory_format=torch.contiguous_format)
    packed = x.clone(memory_format=torch.contiguous_format)
    return NotImplemented if dims_of(packed.stride()) == strides else op(packed, *args, **kwargs)


def _empty(shape: Sequence[int], *, memory_format: Any = None, **options: Any) -> Tensor:
    """Zeros cost nothing where they are written over."""
    zeros = torch.zeros(shape, **options)
    return zeros.contiguous(memory_format=memory_format) if memory_format else zeros


def _empty_permuted(shape: Sequence[int], order: Sequence[int], **options: Any) -> Tensor:
    zeros = torch.zeros([shape[dim] for dim in order], **options)
    return zeros.permute([order.index(dim) for dim in range(len(order))])


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Only its first result has values: the others are for gradients."""
    if mode not in (_SUM, _MEAN):
        return NotImplemented
    starts = offsets.long()
    marks = starts.new_zeros(indices.size(0) + 1).index_add(0, starts, torch.ones_like(starts))
    bags, counts = marks[:-1].cumsum(0) - 1, (indices != padding_idx)[:, None]
    rows = aten.embedding(weight, indices).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]

    def totals(terms: Tensor) -> Tensor:
        return terms.new_zeros(starts.size(0), terms.size(1)).index_add(0, bags, terms)

    sums = totals(rows.where(counts, 0))
    sums = sums / totals(counts.long()).clamp(min=1) if mode == _MEAN else sums
    unused = starts.new_zeros(0)
    return sums[: starts.size(0) - include_last_offset].to(weight.dtype), unused, unused, unused
