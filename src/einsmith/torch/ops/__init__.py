"""Fused operators for language models, which ATen has no names for."""

from einsmith.torch.ops.attention import flash_attention_forward, flash_attn_varlen_func, flash_mla
from einsmith.torch.ops.caches import (
    concat_and_cache_mla,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from einsmith.torch.ops.layers import (
    apply_rotary_pos_emb,
    fused_add_rms_norm,
    gelu_and_mul,
    silu_and_mul,
    skip_layer_norm,
)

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
    "skip_layer_norm",
]
