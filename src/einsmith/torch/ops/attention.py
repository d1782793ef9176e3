"""Attention over padded, packed and paged sequences, in FlashAttention's layouts.

A causal mask or a window ends at a sequence's last key. A query that sees no key gives zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, call, coordinates, define, full, require, where
from einsmith.ops.attention import Attention, is_near
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import as_index
from einsmith.ops.ordering import count_before
from einsmith.ops.views import narrow, transpose
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.ops.inference import inference


def _lengths(starts: Array) -> Array:
    require(starts.ndim == 1 and starts.numel != 0, "the starts are not a vector")
    starts = as_index(starts)
    return define([starts.numel - 1], lambda n: starts[n + 1] - starts[n])


def _sequences(
    b: Builder, x: Array, lengths: Array, longest: Size, starts: Array | None, pages: Array | None
) -> Array:
    """As (sequence, head, position, feature). What lies past an end is not read."""
    is_packed = pages is None and starts is not None
    require(x.ndim == 4 - is_packed, "a tensor has another rank")
    n, head, at, feature = coordinates((lengths.numel, x.shape[-2], longest, x.shape[-1]))
    if pages is not None:
        require(pages.ndim == 2 and pages.shape[0] == lengths.numel, "the block table does not fit")
        place = [b.gather(pages, (n, at // x.shape[1])), at % x.shape[1]]
    elif starts is not None:
        place = [as_index(starts)[n] + at]
    else:
        require(x.shape[0] == lengths.numel, "the batches differ")
        return transpose(x, 1, 2)
    return where(at < lengths[n], b.gather(x, (*place, head, feature)), 0)


@EagerOp
def _attend(
    b: Builder,
    operands: Sequence[Array],
    starts: Sequence[Array | None],
    used: Array | None,
    pages: Array | None,
    slopes: Array | None,
    longest: Sequence[int],
    window: Sequence[int],
    scale: float | None,
    cap: float,
) -> tuple[Array, Array]:
    """`starts` and `longest` are the queries' and the keys'. `used` counts each sequence's keys.

    Packed and paged sequences are viewed as a padded batch, and the results are packed again.
    """
    (q, k, v), (q_starts, k_starts) = operands, starts
    rows = full(q.shape[:1], q.shape[1], INT64) if q_starts is None else _lengths(q_starts)
    keys = full(rows.shape, longest[1], INT64) if k_starts is None else _lengths(k_starts)
    keys = keys if used is None else as_index(used)
    require(keys.shape == rows.shape, "queries and keys differ in their count of sequences")
    if k_starts is not None or used is not None:
        b.check(keys <= longest[1], "a count of keys is out of range: it exceeds their maximum")
        keys = b.stored(call("min", keys, longest[1]), "lengths")
    queries = _sequences(b, q, rows, longest[0], q_starts, None)
    k, v = (_sequences(b, x, keys, longest[1], k_starts, pages) for x in (k, v))
    n, head, i, j = coordinates((*queries.shape[:3], longest[1]))
    aligned, bias = i + keys[n] - rows[n], None
    if slopes is not None:
        bias = -slopes.expand(queries.shape[:2])[n, head] * abs(aligned - j)
    visible = (j < keys[n]) & is_near(aligned, j, *window)
    attention = Attention(b, queries, k, v, scale, visible, bias, cap, has_empty_rows=True)
    result, logsumexp = attention.forward()
    if q_starts is None:
        return transpose(result, 1, 2), logsumexp
    ends = narrow(as_index(q_starts), 0, 1, rows.numel)
    (token,) = coordinates(q.shape[:1])
    owner = count_before(b, token.to(INT64), rows.numel, ends.__getitem__, ties=True)

    def packed(x: Array) -> Array:
        token, head, *rest = coordinates((*q.shape[:2], *x.shape[3:]))
        n = owner[token]
        found = b.gather(x, (n, head, token - q_starts[n], *rest))
        return where(n < rows.numel, found, 0)

    return packed(result), transpose(packed(logsumexp), 0, 1)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(rows, dtype=wide)


@inference(fake=_empty_results)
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
) -> tuple[Tensor, Tensor]:
    require(min(longest) >= 0, "a length is negative")
    sequences = (q_starts, k_starts), used, pages
    result, logsumexp = _attend((q, k, v), *sequences, slopes, longest, window, scale, cap)
    return result, logsumexp


def _dispatch(
    operands: tuple[Tensor, Tensor, Tensor],
    longest: list[int],
    window: list[int],
    scale: float | None,
    *,
    starts: tuple[Tensor | None, Tensor | None] = (None, None),
    used: Tensor | None = None,
    pages: Tensor | None = None,
    slopes: Tensor | None = None,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The operator, which takes everything by position."""
    result, logsumexp = _attention(
        *operands, *starts, used, pages, slopes, longest, window, scale, float(cap)
    )
    return result, logsumexp


def _window(sides: Sequence[int] | None, causal: bool) -> list[int]:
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
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ShapeError("q, k and v must be (batch, tokens, heads, width)")
    longest, window = [q.shape[1], k.shape[1]], _window(window_size, causal)
    return _dispatch((q, k, v), longest, window, softmax_scale, slopes=alibi_slopes, cap=softcap)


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Sequences packed as (tokens, heads, width); the logsumexp is (heads, tokens).

    With `block_table`, `k` and `v` are caches of (blocks, slots, heads, width).
    """
    if q.ndim != 3 or (cu_seqlens_k is None and (seqused_k is None or block_table is None)):
        raise ShapeError(
            "q must be (tokens, heads, width), and the keys need cu_seqlens_k,"
            " or else seqused_k and block_table"
        )
    result, logsumexp = _dispatch(
        (q, k, v),
        [max_seqlen_q, max_seqlen_k],
        _window(window_size, causal),
        softmax_scale,
        starts=(cu_seqlens_q, cu_seqlens_k),
        used=seqused_k,
        pages=block_table,
        slopes=alibi_slopes,
        cap=softcap,
    )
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
    operands, window = (q, blocked_k, blocked_k[..., :dv]), _window(None, causal)
    result, _ = _dispatch(
        operands, longest, window, softmax_scale, used=cache_seqlens, pages=block_table
    )
    return result
