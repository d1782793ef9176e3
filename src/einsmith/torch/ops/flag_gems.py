"""The fused functions under the signatures that FlagGems 5.0.2 gives them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from einsmith.torch.ops import attention, layers
from einsmith.torch.ops.attention import attend, refuse_options, window_of
from einsmith.torch.ops.caches import (
    concat_and_cache_mla,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from einsmith.torch.ops.layers import (
    apply_rotary_pos_emb,
    fused_add_rms_norm,
    gelu_and_mul,
    skip_layer_norm,
)
from einsmith.torch.ops.vllm import flash_attn_varlen_func

__all__ = [
    "apply_rotary_pos_emb",
    "concat_and_cache_mla",
    "flash_attention_forward",
    "flash_attn_varlen_func",
    "flash_mla",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "silu_and_mul",
    "silu_and_mul_out",
    "skip_layer_norm",
]


def silu_and_mul(A: Tensor, B: Tensor) -> Tensor:
    return layers.silu_and_mul(A, B)


def silu_and_mul_out(A: Tensor, B: Tensor, out: Tensor) -> Tensor:
    layers.gate_into(out, "silu", A, B)
    return out


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cumulative_sequence_length_q: None,
    cumulative_sequence_length_k: None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: None = None,
    alibi_slopes: Tensor | None = None,
    disable_splitkv: bool = False,
) -> tuple[Tensor, ...]:
    """The result and the logsumexp; then dropout's seed, offset and mask, which are zeros."""
    refuse_options(
        cumulative_sequence_length_q=cumulative_sequence_length_q,
        cumulative_sequence_length_k=cumulative_sequence_length_k,
        seqused_k=seqused_k,
        dropout_p=dropout_p,
        return_debug_mask=return_debug_mask,
    )
    sides = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    results = attend(
        (query, key, value),
        window_of(sides, is_causal),
        scale or None,
        slopes=alibi_slopes,
        cap=max(softcap, 0.0),
        empty=math.inf,
    )
    state = (query.new_zeros(shape, dtype=torch.int64) for shape in ((2,), ()))
    return *results, *state, query.new_zeros((), dtype=torch.float32)


def flash_mla(
    q: Tensor,
    block_table: Tensor,
    blocked_k: Tensor,
    max_seqlen_pad: int,
    block_size: int,
    b: int,
    s_q: int,
    cache_seqlens: Tensor,
    h_q: int,
    h_kv: int,
    d: int,
    dv: int,
    causal: bool,
) -> Tensor:
    cache = blocked_k.view(-1, block_size, h_kv, d)
    return attention.flash_mla(q, block_table, cache, cache_seqlens, dv, causal=causal)
