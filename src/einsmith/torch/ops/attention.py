"""Attention over padded, packed and paged sequences, in FlashAttention's layouts.

A causal mask or a window ends at a sequence's last key. A query that sees no key gives zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from einsmith.errors import ProgramError, ShapeError
from einsmith.ops.array import require
from einsmith.ops.ragged_attention import RaggedAttention, cut_for
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.ops.inference import inference

_forward = EagerOp(lambda b, *call: RaggedAttention(b, *call).forward())
_plan = EagerOp(lambda b, cut, *call: RaggedAttention(b, *call).plan(cut))
_attend = EagerOp(lambda b, items, *call: RaggedAttention(b, *call).attend(*items))
_finish = EagerOp(lambda b, parts, *call: RaggedAttention(b, *call).finish(*parts))
_backward = EagerOp(lambda b, saved, *call: RaggedAttention(b, *call).backward(*saved))


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
    wide = torch.promote_types(dtype, torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype), q.new_empty(rows, dtype=wide)


@inference(fake=lambda q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad: Tensor,
    result: Tensor,
    logsumexp_grad: Tensor,
    logsumexp: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    used: Tensor | None,
    pages: Tensor | None,
    slopes: Tensor | None,
    longest: list[int],
    window: list[int],
    scale: float | None,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    sequences = (q_starts, k_starts), used, pages
    saved, operands = (grad, result, logsumexp_grad, logsumexp), (q, k, v)
    for_q, for_k, for_v = _backward(
        saved, operands, *sequences, slopes, longest, window, scale, cap
    )
    return for_q, for_k, for_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.options = inputs[8:12]


def _gradients(ctx: Any, grad: Tensor, logsumexp_grad: Tensor) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[3:]):
        raise ProgramError("attention has gradients for q, k and v alone: detach the other tensors")
    result, logsumexp, q, k, v, *sequences = ctx.saved_tensors
    saved = [grad, result, logsumexp_grad, logsumexp]
    grads = _attention_backward(q, k, v, *saved, *sequences, *ctx.options)
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


@inference(fake=_empty_results, autograd=(_save, _gradients))
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    used: Tensor | None,
    pages: Tensor | None,
    slopes: Tensor | None,
    longest: list[int],
    window: list[int],
    scale: float | None,
    cap: float,
    empty: float = 0.0,
    sinks: Tensor | None = None,
    skipped: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require(min(longest) >= 0, "a length is negative")
    sequences = (q_starts, k_starts), used, pages
    rest = empty, sinks, skipped, (q_descale, k_descale, v_descale)
    call = (q, k, v), *sequences, slopes, longest, window, scale, cap, *rest
    count, tokens = (len(q), None) if q_starts is None else (q_starts.numel() - 1, len(q))
    cut = cut_for(count, tokens, longest, k_starts is not None or used is not None)
    if cut or q_starts is not None:
        items, queries = _plan(cut, *call)
        result, logsumexp = _finish((queries, _attend((cut, items), *call)), *call)
    else:
        result, logsumexp = _forward(*call)
    return result, logsumexp


def attend(
    operands: tuple[Tensor, Tensor, Tensor],
    window: list[int],
    scale: float | None,
    *,
    longest: Sequence[int | Tensor] | None = None,
    starts: tuple[Tensor | None, Tensor | None] = (None, None),
    used: Tensor | None = None,
    pages: Tensor | None = None,
    slopes: Tensor | None = None,
    cap: float = 0.0,
    empty: float = 0.0,
    sinks: Tensor | None = None,
    skipped: Tensor | None = None,
    descales: Sequence[Tensor | None] = (None, None, None),
) -> tuple[Tensor, Tensor]:
    """The result and the logsumexp. `RaggedAttention` describes the options."""
    q, k, v = operands
    if longest is None:
        if not q.ndim == k.ndim == v.ndim == 4:
            raise ShapeError("q, k and v must be (batch, tokens, heads, width)")
        longest = q.shape[1], k.shape[1]
    has_keys = starts[1] is not None or (used is not None and pages is not None)
    if starts[0] is not None and (q.ndim != 3 or not has_keys):
        raise ShapeError(
            "q must be (tokens, heads, width), and the keys need cu_seqlens_k,"
            " or else seqused_k and block_table"
        )
    sizes = [int(n) if isinstance(n, Tensor) else n for n in longest]
    rest = float(cap), empty, sinks, skipped, *descales
    result, logsumexp = _attention(
        *operands, *starts, used, pages, slopes, sizes, window, scale, *rest
    )
    return result, logsumexp


def written(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise ShapeError(f"out must be of {result.dtype}, with the shape {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def refuse_options(**options: object) -> None:
    """For a peer's options that would change the result, and that no kernel here has."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise ProgramError(f"{name} is not supported: leave it at its default")


def window_of(sides: Sequence[int] | None, causal: bool) -> list[int]:
    if sides is not None and not (isinstance(sides, Sequence) and len(sides) == 2):
        raise ProgramError(f"window_size is a pair (left, right), not {sides!r}")
    left, right = sides or (-1, -1)
    return [left, 0 if causal else right]


def flash_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For (batch, tokens, heads, width): the result, and a (batch, heads, tokens) logsumexp."""
    window = window_of(window_size, causal)
    return attend((q, k, v), window, softmax_scale, slopes=alibi_slopes, cap=softcap)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sequences packed as (tokens, heads, width); the logsumexp is (heads, tokens).

    With `block_table`, `k` and `v` are caches of (blocks, slots, heads, width).
    """
    result, logsumexp = attend(
        (q, k, v),
        window_of(window_size, causal),
        softmax_scale,
        longest=(max_seqlen_q, max_seqlen_k),
        starts=(cu_seqlens_q, cu_seqlens_k),
        used=seqused_k,
        pages=block_table,
        slopes=alibi_slopes,
        cap=softcap,
    )
    result = written(out, result)
    return (result, logsumexp) if return_softmax_lse else result


def flash_mla(
    q: Tensor,
    block_table: Tensor,
    blocked_k: Tensor,
    cache_seqlens: Tensor,
    dv: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
) -> Tensor:
    """Latent attention: the values are the first `dv` features of the cached keys.

    `q` is (batch, tokens, heads, width), and `blocked_k` is (blocks, slots, heads, width).
    """
    if not (q.ndim == blocked_k.ndim == 4 and block_table.ndim == 2 and 0 < dv <= q.shape[-1]):
        shapes = [tuple(each.shape) for each in (q, block_table, blocked_k)]
        raise ShapeError(f"q, block_table and blocked_k of the shapes {shapes} do not fit dv={dv}")
    longest = [q.shape[1], block_table.shape[1] * blocked_k.shape[1]]
    operands, window = (q, blocked_k, blocked_k[..., :dv]), window_of(None, causal)
    result, _ = attend(
        operands, window, softmax_scale, longest=longest, used=cache_seqlens, pages=block_table
    )
    return result
