"""The fused functions under the signatures that vLLM 0.33 gives them.

They stand for those of `vllm._custom_ops`, `torch.ops._C` and `vllm.vllm_flash_attn`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from einsmith.errors import ShapeError
from einsmith.torch.ops import caches, layers
from einsmith.torch.ops.attention import attend, refuse_options, window_of, written
from einsmith.torch.ops.caches import Scale, reshape_and_cache_flash

__all__ = [
    "concat_and_cache_mla",
    "flash_attn_varlen_func",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
]


def silu_and_mul(result: Tensor, input: Tensor) -> None:
    layers.gate_into(result, "silu", *layers.halves(input))


def mul_and_silu(out: Tensor, input: Tensor) -> None:
    """The second half is the gate."""
    layers.gate_into(out, "silu", *layers.halves(input)[::-1])


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    layers.gate_into(out, "none", *layers.halves(input))


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    layers.gate_into(out, "tanh", *layers.halves(input))


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    layers.rms_norm_into(out, input, _weight(input, weight), epsilon)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    layers.fused_add_rms_norm(input, residual, input.shape[-1:], _weight(input, weight), epsilon)


def _weight(x: Tensor, weight: Tensor | None) -> Tensor:
    return x.new_ones(x.shape[-1:]) if weight is None else weight


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """In place. A row of the cache holds a position's cosines, and then its sines."""
    cos, sin = layers.halves(cos_sin_cache)
    turned = slice(rope_dim_offset, rope_dim_offset + cos_sin_cache.shape[-1])
    for x in (query,) if key is None else (query, key):
        rest = x.shape[positions.ndim :]
        fits = len(rest) in (1, 2) and 0 <= turned.start < turned.stop <= head_size
        if not fits or (rest[-1] % head_size if len(rest) == 1 else rest[-1] != head_size):
            raise ShapeError(
                f"a tensor of {tuple(x.shape)} has no heads of {head_size} at positions of"
                f" {tuple(positions.shape)}, to turn from {turned.start} to {turned.stop}"
            )
        heads = x if len(rest) == 2 else torch.unflatten(x, -1, (rest[0] // head_size, head_size))
        part = heads[..., turned]
        part.copy_(layers.rotated(part, cos, sin, positions, not is_neox, inverse))


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Scale,
    v_scale: Scale,
    interleaved_v: bool = False,
) -> None:
    refuse_options(interleaved_v=interleaved_v)
    caches.reshape_and_cache(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
    )


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Scale,
    skip_scale: bool = False,
) -> None:
    refuse_options(skip_scale=skip_scale)
    caches.concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: object = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    *,
    num_splits: int = 0,
    output_scale: None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: None = None,
    aux_tensor_leading_dims: None = None,
    dynamic_causal: None = None,
    gather_kv_indices: None = None,
    gather_kv_valid_length: None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """After `v_descale`, vLLM and FlagGems order the arguments differently: name them."""
    refuse_options(
        q_v=q_v,
        dropout_p=dropout_p,
        output_scale=output_scale,
        cp_world_size=cp_world_size != 1,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    result, logsumexp = attend(
        (q, k, v),
        window_of(window_size, causal),
        softmax_scale,
        longest=(max_seqlen_q, max_seqlen_k),
        starts=(cu_seqlens_q, cu_seqlens_k),
        used=seqused_k,
        pages=block_table,
        slopes=alibi_slopes,
        cap=max(softcap, 0.0),
        empty=math.inf if fa_version == 2 else -math.inf,
        sinks=s_aux,
        descales=(q_descale, k_descale, v_descale),
    )
    result = written(out, result)
    return (result, logsumexp) if return_softmax_lse else result
