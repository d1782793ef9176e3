"""Attention under the signatures that FlashAttention 2.8 gives it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from einsmith.errors import ProgramError, ShapeError
from einsmith.torch.ops.attention import attend, refuse_options, window_of
from einsmith.torch.ops.caches import reshape_and_cache_flash
from einsmith.torch.ops.layers import rotated

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Result = Tensor | tuple[Tensor, ...]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    refuse_options(dropout_p=dropout_p)
    window, cap = window_of(window_size, causal), max(softcap, 0.0)
    results = attend((q, k, v), window, softmax_scale, slopes=alibi_slopes, cap=cap, empty=math.inf)
    return _returned(results, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    refuse_options(dropout_p=dropout_p)
    results = attend(
        (q, k, v),
        window_of(window_size, causal),
        softmax_scale,
        longest=(max_seqlen_q, max_seqlen_k),
        starts=(cu_seqlens_q, cu_seqlens_k),
        pages=block_table,
        slopes=alibi_slopes,
        cap=max(softcap, 0.0),
        empty=math.inf,
    )
    return _returned(results, return_attn_probs)


def _returned(results: tuple[Tensor, Tensor], return_attn_probs: bool) -> Result:
    """Without dropout, FlashAttention's probabilities are an empty tensor."""
    return (*results, results[0].new_empty(0)) if return_attn_probs else results[0]


def _unpacked(x: Tensor, count: int) -> tuple[Tensor, ...]:
    if x.ndim < 4 or x.shape[-3] != count:
        raise ShapeError(f"a packed tensor is (..., {count}, heads, width), not {tuple(x.shape)}")
    return x.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Result:
    q, k, v = _unpacked(qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    k, v = _unpacked(kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Result:
    q, k, v = _unpacked(qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    k, v = _unpacked(kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends `k` and `v` to the caches, in place, and then attends to the caches."""
    if q.ndim != 4 or k_cache.ndim != 4:
        raise ShapeError("q and the caches must have four dimensions")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ProgramError("k and v come together, and need cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ProgramError("rotary_cos and rotary_sin come together, and need k and v")
    if block_table is None:  # each row of the caches is then one long block
        rows = torch.arange(len(q), device=q.device) if cache_batch_idx is None else cache_batch_idx
        block_table = rows[:, None]
    elif cache_batch_idx is not None:
        raise ProgramError("a paged cache takes no cache_batch_idx")
    size, window = k_cache.shape[1], window_of(window_size, causal)
    capacity = block_table.shape[1] * size
    lengths = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((len(q),), lengths, device=q.device)
    lengths = lengths[: len(q)]
    if k is not None and v is not None:
        places = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            steps = torch.arange(q.shape[1], device=q.device) * (max(window) >= 0)
            q = _partly_rotated(
                q, rotary_cos, rotary_sin, lengths[:, None] + steps, rotary_interleaved
            )
            k = _partly_rotated(k, rotary_cos, rotary_sin, places, rotary_interleaved)
        slots = (block_table.gather(1, places // size).long() * size + places % size).flatten()
        reshape_and_cache_flash(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)
        lengths = lengths + k.shape[1]
    results = attend(
        (q, k_cache, v_cache),
        window,
        softmax_scale,
        longest=(q.shape[1], capacity),
        used=lengths,
        pages=block_table,
        slopes=alibi_slopes,
        cap=max(softcap, 0.0),
        empty=math.inf,
        skipped=cache_leftpad,
    )
    return results if return_softmax_lse else results[0]


def _partly_rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool
) -> Tensor:
    """The features that the tables do not reach stay as they are."""
    width = 2 * cos.shape[-1]
    turned = rotated(x[..., :width], cos, sin, positions, interleaved)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)
