"""`Attention`, as the library's, which runs as FlashAttention does."""

from __future__ import annotations

import math
from typing import Any

from einsmith.ir.dtypes import BOOL, FLOAT64
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.elements import OWN_ELEMENTS
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, define, require, same
from einsmith.ops.attention import Attention, band, is_near
from einsmith.ops.builder import Builder
from einsmith.ops.views import pad


@operator
def attention(
    b: Builder,
    operands: tuple[Array, Array, Array],
    mask: Array | None,
    lengths: Array | None,
    past: Size,
    window: tuple[int, int],
    scale: float | None,
    cap: float,
) -> Array:
    """Queries stand after the past keys, or at the end of each row's `lengths`."""
    q, k, v = operands
    (batch, heads, rows, _), keys = q.shape, k.shape[2]
    visible, bias = band(rows, keys, past, *window), None
    if lengths is not None:
        require(lengths.ndim == 1 and same(lengths.shape[0], batch), "its lengths do not fit")
        visible = define(
            (batch, 1, rows, keys),
            lambda n, _, i, j: (j < lengths[n]) & is_near(i + lengths[n] - rows, j, *window),
        )
    if mask is not None:
        require(mask.ndim and b.holds("le", mask.shape[-1], keys), "its mask does not fit")
        hidden = False if mask.dtype is BOOL else -math.inf
        mask = mask if mask.dtype is BOOL or mask.dtype.is_float else mask.cast(q.dtype)
        mask = pad(mask, [(0, keys - mask.shape[-1])], hidden).expand((batch, heads, rows, keys))
        if mask.dtype is BOOL:
            visible = mask if visible is None else visible & mask
        else:
            bias = mask
    may_be_empty = mask is not None or lengths is not None or window[0] >= 0
    return Attention(b, q, k, v, scale, visible, bias, cap, may_be_empty).forward()[0]


@converts("Attention")
def attend(
    c: NodeContext,
    q: OnnxTensor,
    k: OnnxTensor,
    v: OnnxTensor,
    mask: OnnxTensor | None = None,
    past_k: OnnxTensor | None = None,
    past_v: OnnxTensor | None = None,
    lengths: OnnxTensor | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    is_doubled = softmax_precision == OWN_ELEMENTS[FLOAT64].number and q.dtype is not FLOAT64
    if c.wants(3) or is_doubled or v.dtype is not q.dtype:
        return NotImplemented
    require(q.ndim == k.ndim == v.ndim in (3, 4), "its operands are not all of rank 3 or of rank 4")
    require(bool(past_k) == bool(past_v), "it has only one of past_key and past_value")
    require(not (past_k and lengths), "it has both a past and nonpad_kv_seqlen")

    def by_head(x: OnnxTensor, count: int | None) -> OnnxTensor:
        require(count and count > 0, "operands of rank 3 need q_num_heads and kv_num_heads")
        return c.move(c.reshape(x, (*x.shape[:2], count, divided(x.shape[2], count))), 2, 1)

    if is_flat := q.ndim == 3:
        q, k, v = map(by_head, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    if past_k and past_v:
        k, v = c.concatenate([past_k, k], 2), c.concatenate([past_v, v], 2)
    window, past = (
        (left_window_size, 0 if is_causal else right_window_size),
        past_k.shape[2] if past_k else 0,
    )
    y = c.call(attention, (q, k, v), mask, lengths, past, window, scale, max(softcap, 0))
    if is_flat:
        y = c.reshape(c.move(y, 1, 2), (y.shape[0], y.shape[2], y.shape[1] * y.shape[3]))
    return y, k, v
