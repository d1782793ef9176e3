"""Attention over padded, packed and paged sequences, in FlashAttention's layouts.

Packed and paged sequences are viewed as a padded batch, and the results are packed again. A causal
mask or a window ends at a sequence's last key. A query that sees no key gives zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from einsmith.ir.dtypes import INT64, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, call, coordinates, define, full, require, where
from einsmith.ops.attention import Attention, is_near
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import as_index
from einsmith.ops.ordering import count_before
from einsmith.ops.types import widened
from einsmith.ops.views import along, narrow, select, transpose, unsqueeze


class RaggedAttention:
    """`starts` and `longest` are the queries' and the keys'.

    `used` counts each sequence's keys, of which paged ones leave out the first `skipped`.
    `descales` are of float8 operands, for each sequence and head of keys. `empty` is the logsumexp
    of a query that sees no key, and `sinks` are each head's extra score, which has no value.
    """

    def __init__(
        self,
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
        empty: float = 0,
        sinks: Array | None = None,
        skipped: Array | None = None,
        descales: Sequence[Array | None] = (None, None, None),
    ) -> None:
        (q, k, v), (q_starts, k_starts) = operands, starts
        rows = full(q.shape[:1], q.shape[1], INT64) if q_starts is None else _lengths(q_starts)
        keys = full(rows.shape, longest[1], INT64) if k_starts is None else _lengths(k_starts)
        keys = keys if used is None else as_index(used)
        require(keys.shape == rows.shape, "queries and keys differ in their count of sequences")
        if k_starts is not None or used is not None:
            b.check(keys <= longest[1], "a count of keys is out of range: it exceeds their maximum")
            keys = keys if skipped is None else keys - as_index(skipped)
            keys = b.stored(call("min", keys, longest[1]), "lengths")
        self._b, self._operands, self._sinks, self._pages = b, operands, sinks, pages
        self._queries, self._keys = (rows, longest[0], q_starts), (keys, longest[1], k_starts)
        padded = [_padded(b, q, *self._queries)]
        padded += [_padded(b, x, *self._keys, pages, skipped) for x in (k, v)]
        dtype = DType.BFLOAT16 if _is_float8(q) else q.dtype
        pairs = zip(padded, descales, strict=True)
        q, k, v = (_dequantized(x, by, padded[1].shape[1], dtype) for x, by in pairs)
        n, head, i, j = coordinates((*q.shape[:3], longest[1]))
        aligned, bias = i + keys[n] - rows[n], None
        if slopes is not None:
            bias = -slopes.expand(q.shape[:2])[n, head] * abs(aligned - j)
        visible = (j < keys[n]) & is_near(aligned, j, *window)
        empty = empty if sinks is None else -math.inf
        self._attention = Attention(b, q, k, v, scale, visible, bias, cap, True, empty)

    def forward(self) -> tuple[Array, Array]:
        result, logsumexp = self._attention.forward()
        if self._sinks is not None:
            require(self._sinks.shape == result.shape[1:2], "the sinks are not one for each head")
            result, logsumexp = _with_sinks(result, logsumexp, along(widened(self._sinks), 1, 3))
        starts = self._queries[2]
        if starts is None:
            return transpose(result, 1, 2), logsumexp
        owners = _owners(self._b, starts, self._operands[0].shape[0])
        result, logsumexp = (_packed(self._b, x, starts, owners) for x in (result, logsumexp))
        return result, transpose(logsumexp, 0, 1)

    def backward(
        self, grad: Array, result: Array, logsumexp_grad: Array, logsumexp: Array
    ) -> list[Array]:
        """The gradients of queries, keys and values, from those of both results."""
        b = self._b
        is_plain = self._pages is None and not any(map(_is_float8, self._operands))
        require(is_plain, "paged and float8 operands have no gradient")
        grad, result = (_padded(b, x, *self._queries) for x in (grad, result))
        logsumexp_grad, logsumexp = (
            select(_padded(b, unsqueeze(transpose(x, -1, -2), -1), *self._queries), -1, 0)
            for x in (logsumexp_grad, logsumexp)
        )
        grads = self._attention.backward(grad, result, logsumexp, logsumexp_grad)[:3]
        sides, found = (self._queries, self._keys, self._keys), []
        for x, like, (lengths, _, starts) in zip(grads, self._operands, sides, strict=True):
            if starts is None:
                found.append(transpose(x, 1, 2).to(like.dtype))
            else:
                owners = _owners(b, starts, like.shape[0])
                found.append(_packed(b, x, starts, owners, lengths).to(like.dtype))
        return found


def _lengths(starts: Array) -> Array:
    require(starts.ndim == 1 and starts.numel != 0, "the starts are not a vector")
    starts = as_index(starts)
    return define([starts.numel - 1], lambda n: starts[n + 1] - starts[n])


def _padded(
    b: Builder,
    x: Array,
    lengths: Array,
    longest: Size,
    starts: Array | None,
    pages: Array | None = None,
    skipped: Array | None = None,
) -> Array:
    """As (sequence, head, position, feature). What lies past an end is not read."""
    is_packed = pages is None and starts is not None
    require(x.ndim == 4 - is_packed, "a tensor has another rank")
    n, head, at, feature = coordinates((lengths.numel, x.shape[-2], longest, x.shape[-1]))
    if pages is not None:
        require(pages.ndim == 2 and pages.shape[0] == lengths.numel, "the block table does not fit")
        slot = at if skipped is None else at + as_index(skipped)[n]
        place = [b.gather(pages, (n, slot // x.shape[1])), slot % x.shape[1]]
    elif starts is not None:
        place = [as_index(starts)[n] + at]
    else:
        require(x.shape[0] == lengths.numel, "the batches differ")
        return transpose(x, 1, 2)
    return where(at < lengths[n], b.gather(x, (*place, head, feature)), 0)


def _owners(b: Builder, starts: Array, tokens: Size) -> Array:
    """Each token's sequence; or the count of sequences, past the last one's end."""
    count = starts.numel - 1
    ends, (token,) = narrow(as_index(starts), 0, 1, count), coordinates([tokens])
    return count_before(b, token.to(INT64), count, ends.__getitem__, ties=True)


def _packed(
    b: Builder, x: Array, starts: Array, owners: Array, lengths: Array | None = None
) -> Array:
    """The inverse of `_padded`. Tokens of no sequence, or past `lengths`, are zeros."""
    token, head, *rest = coordinates((owners.numel, x.shape[1], *x.shape[3:]))
    n = owners[token]
    found = b.gather(x, (n, head, token - starts[n], *rest))
    found = found if lengths is None else where(token - starts[n] < lengths[n], found, 0)
    return where(n < x.shape[0], found, 0)


def _is_float8(x: Array) -> bool:
    return x.dtype.is_float and x.dtype.bits == 8


def _dequantized(x: Array, descale: Array | None, heads: Size, dtype: DType) -> Array:
    if not _is_float8(x):
        return x
    if descale is None:
        return x.cast(dtype)
    n, head, *_ = coordinates(x.shape)
    factors = descale.expand((x.shape[0], heads))[n, head // (x.shape[1] // heads)]
    return (widened(x) * factors).cast(dtype)


def _with_sinks(result: Array, logsumexp: Array, sinks: Array) -> tuple[Array, Array]:
    gap = where(sinks == -math.inf, math.inf, logsumexp - sinks)
    total = call("max", logsumexp, sinks) + call("log1p", call("exp", -abs(gap)))
    return (result * unsqueeze(call("sigmoid", gap), -1)).to(result.dtype), total
