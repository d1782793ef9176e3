"""Attention over padded, packed and paged sequences, in FlashAttention's layouts.

The sequences are viewed as a batch of items, each a run of one sequence's queries against a run of
its keys. An item is a whole sequence, or one of a `WorkList`, which pads nothing to the longest. A
causal mask or a window ends at a sequence's last key. A query that sees no key gives zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from einsmith.ir.dtypes import INT32, INT64, DType
from einsmith.ir.expr import Combine, Size
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, call, coordinates, define, full, require, where
from einsmith.ops.attention import Attention, is_near
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import as_index
from einsmith.ops.types import widened
from einsmith.ops.views import narrow, select, transpose, unsqueeze
from einsmith.ops.work_lists import WorkList, owners_of

_QUERY_RUN = 128
_FEW_QUERIES, _MANY_KEYS = 8, 2048
"""Sequences with no more queries, and perhaps with more keys, are split along their keys."""
_SHORTEST_KEY_RUN, _KEY_STEP = 256, 32
_KEY_RUNS = {"cuda": 512, "cpu": 64}
"""For all heads of keys together: a few for each block or thread that runs at once."""
_MOST_KEY_RUNS = 32
"""Of one sequence. Each of its results is a sum over this many."""


Cut = Literal["", "queries", "keys"]
"""Along what the sequences are cut into items, if at all."""


def cut_for(count: int, tokens: int | None, longest: Sequence[int], has_lengths: bool) -> Cut:
    """For `count` sequences, whose queries are packed as so many `tokens`, if they are packed."""
    if has_lengths and count > 1 and longest[0] <= _FEW_QUERIES and longest[1] > _MANY_KEYS:
        return "keys"
    is_uneven = tokens is not None and tokens + count * _QUERY_RUN < count * longest[0]
    return "queries" if is_uneven else ""


@dataclass(frozen=True)
class _Runs:
    """For each item, `counts` of a sequence's queries or keys, from its `firsts` on."""

    counts: Array
    longest: Size
    firsts: Array | None = None

    def position(self, item: Array, at: Array) -> Array:
        return at if self.firsts is None else at + self.firsts[item]


@dataclass(frozen=True)
class _Items:
    sequences: Array
    queries: _Runs
    keys: _Runs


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
        q, (q_starts, k_starts) = operands[0], starts
        rows = full(q.shape[:1], q.shape[1], INT64) if q_starts is None else _lengths(q_starts)
        keys = full(rows.shape, longest[1], INT64) if k_starts is None else _lengths(k_starts)
        keys = keys if used is None else as_index(used)
        require(keys.shape == rows.shape, "queries and keys differ in their count of sequences")
        self._given_keys = keys if k_starts is not None or used is not None else None
        if self._given_keys is not None:
            keys = keys if skipped is None else keys - as_index(skipped)
            keys = b.stored(call("min", keys, b.number(longest[1])), "lengths")
        self._b, self._operands, self._sinks = b, operands, sinks
        self._dtype = DType.BFLOAT16 if _is_float8(q) else q.dtype
        self._layouts = [_Layout(q_starts), *[_Layout(k_starts, pages, skipped)] * 2]
        self._whole = _Items(
            coordinates(rows.shape)[0], _Runs(rows, longest[0]), _Runs(keys, longest[1])
        )
        self._slopes, self._window, self._descales = slopes, window, descales
        self._scale, self._cap, self._empty = scale, cap, empty if sinks is None else -math.inf

    def _check(self) -> None:
        b, queries, keys = self._b, self._whole.queries, self._whole.keys
        for x, layout, runs in zip(
            self._operands, self._layouts, (queries, keys, keys), strict=True
        ):
            layout.check(b, x, runs.counts)
        if self._given_keys is not None:
            is_short = self._given_keys <= b.number(keys.longest)
            b.check(is_short, "a count of keys is out of range: it exceeds their maximum")
        if self._layouts[0].starts is not None:
            is_short = (queries.counts >= 0) & (queries.counts <= b.number(queries.longest))
            b.check(is_short, "a count of queries is out of range: it exceeds their maximum")

    def _attention(self, items: _Items) -> Attention:
        operands, count = self._operands, self._whole.sequences.numel
        sides = zip(operands, self._layouts, (items.queries, items.keys, items.keys), strict=True)
        q, k, v = (
            _dequantized(
                layout.viewed(x, items.sequences, runs),
                None if by is None else by.expand((count, operands[1].shape[-2])),
                items.sequences,
                self._dtype,
            )
            for (x, layout, runs), by in zip(sides, self._descales, strict=True)
        )
        item, head, i, j = coordinates((*q.shape[:3], items.keys.longest))
        n, key, bias = items.sequences[item], items.keys.position(item, j), None
        shift = self._whole.keys.counts[n] - self._whole.queries.counts[n]
        aligned = items.queries.position(item, i) + shift
        if self._slopes is not None:
            bias = -self._slopes.expand((count, q.shape[1]))[n, head] * abs(aligned - key)
        visible = (j < items.keys.counts[item]) & is_near(aligned, key, *self._window)
        return Attention(self._b, q, k, v, self._scale, visible, bias, self._cap, True, self._empty)

    def forward(self) -> tuple[Array, Array]:
        """In one program, for queries that are not packed."""
        self._check()
        result, logsumexp = (transpose(x, 1, 2) for x in self._attention(self._whole).forward())
        return _finished(result, logsumexp, self._sinks)

    def plan(self, cut: Cut) -> tuple[Array, Array]:
        """The first of three programs. It gives two tables, each of three rows.

        For each item: its sequence, and the first and the count of the queries or keys that it
        takes. For each query: its first item, its count of items, and its row in those.
        """
        self._check()
        b, whole, starts = self._b, self._whole, self._layouts[0].starts
        rows, count = whole.queries.counts, whole.sequences.numel
        if starts is None:
            n, i = coordinates((count, whole.queries.longest))
        else:
            n, i = _places(b, starts, self._operands[0].shape[0])
        if cut == "keys":
            items, firsts, counts = self._plan_keys()
            queries = [firsts[n], counts[n], i]
        elif cut == "queries" and starts is not None:
            ends = narrow(as_index(starts), 0, 1, count)
            work = WorkList(rows, ends, _QUERY_RUN, hint(n.numel) // _QUERY_RUN)
            owners, numbers = work.items(b)
            items = [owners, numbers * _QUERY_RUN, rows[owners] - numbers * _QUERY_RUN]
            queries = [work.firsts[n] + i // _QUERY_RUN, full(n.shape, 1, INT64), i % _QUERY_RUN]
        else:
            items = [whole.sequences, full([count], 0, INT64), rows]
            queries = [n, full(n.shape, 1, INT64), i]
        is_used = n < b.number(count)
        return _table(items), _table([where(is_used, x, 0) for x in queries])

    def _plan_keys(self) -> tuple[list[Array], Array, Array]:
        """The items, and each sequence's first and count: in proportion to the keys it sees."""
        b, whole, left = self._b, self._whole, self._window[0]
        keys, rows = call("max", whole.keys.counts, 0), whole.queries.counts
        seen = keys if left < 0 else call("min", keys, call("max", rows, 0) + left)
        ends = b.scan(Combine.SUM, seen, 0)
        run = call("max", ends[b.number(ends.numel - 1)] // self._key_runs + 1, _SHORTEST_KEY_RUN)
        work = WorkList(seen, ends, run, self._key_runs)
        counts = call(
            "min", work.counts, call("min", seen // _SHORTEST_KEY_RUN + 1, _MOST_KEY_RUNS)
        )
        each = (seen // (counts * _KEY_STEP) + 1) * _KEY_STEP
        owners, numbers = work.items(b)
        firsts = call("min", (keys - seen)[owners] + numbers * each[owners], keys[owners])
        return (
            [owners, firsts, call("min", keys[owners] - firsts, each[owners])],
            work.firsts,
            counts,
        )

    @property
    def _key_runs(self) -> int:
        runs = _KEY_RUNS["cpu" if self._b.device == "cpu" else "cuda"]
        return max(runs // hint(self._operands[1].shape[-2]), _MOST_KEY_RUNS)

    def attend(self, cut: Cut, table: Array) -> tuple[Array, ...]:
        """The second: each item's result and logsumexp, or its state if it has some of the keys."""
        whole = self._whole
        owners, firsts, counts = (select(table, 0, row).to(INT64) for row in range(3))
        if cut == "keys":
            count, longest = hint(whole.sequences.numel), hint(whole.keys.longest)
            runs = count * longest // self._key_runs, longest // _MOST_KEY_RUNS, _SHORTEST_KEY_RUN
            keys = _Runs(counts, min(max(runs) + 2 * _KEY_STEP, longest), firsts)
            queries = replace(whole.queries, counts=whole.queries.counts[owners])
            return self._attention(_Items(owners, queries, keys)).state()
        if cut == "queries":
            keys = replace(whole.keys, counts=where(counts > 0, whole.keys.counts[owners], 0))
            whole = _Items(owners, _Runs(counts, _QUERY_RUN, firsts), keys)
        return self._attention(whole).forward()

    def finish(self, table: Array, parts: Sequence[Array]) -> tuple[Array, Array]:
        """The third: each query's results from its items'. Tokens of no sequence are zeros."""
        firsts, counts, i = (select(table, 0, row).to(INT64) for row in range(3))
        if len(parts) == 2:
            result, logsumexp = (_by_query(x, firsts, i) for x in parts)
        else:
            result, logsumexp = _merged(self._b, parts, firsts, counts, i)
            logsumexp = where(logsumexp == -math.inf, self._empty, logsumexp)
        result, logsumexp = _finished(result.to(self._dtype), logsumexp, self._sinks)
        return where(unsqueeze(counts > 0, -2, -1), result, 0), where(
            unsqueeze(counts > 0, -2), logsumexp, 0
        )

    def backward(
        self, grad: Array, result: Array, logsumexp_grad: Array, logsumexp: Array
    ) -> list[Array]:
        """The gradients of queries, keys and values, from those of both results."""
        self._check()
        b, whole = self._b, self._whole
        is_plain = self._layouts[1].pages is None and not any(map(_is_float8, self._operands))
        require(is_plain, "paged and float8 operands have no gradient")

        def viewed(x: Array) -> Array:
            return self._layouts[0].viewed(x, whole.sequences, whole.queries)

        logsumexp_grad, logsumexp = (
            select(viewed(unsqueeze(transpose(x, -1, -2), -1)), -1, 0)
            for x in (logsumexp_grad, logsumexp)
        )
        attention, found = self._attention(whole), []
        grads = attention.backward(viewed(grad), viewed(result), logsumexp, logsumexp_grad)[:3]
        sides = zip(
            self._operands, self._layouts, (whole.queries, whole.keys, whole.keys), strict=True
        )
        for x, (like, layout, runs) in zip(grads, sides, strict=True):
            if layout.starts is None:
                found.append(transpose(x, 1, 2).to(like.dtype))
            else:  # tokens of no sequence, or past its length, have zeros
                n, i = _places(b, layout.starts, like.shape[0])
                is_used = where(n < b.number(x.shape[0]), i < runs.counts[n], False)
                packed = where(unsqueeze(is_used, 1, 2), _by_query(b.stored(x), n, i), 0)
                found.append(packed.to(like.dtype))
        return found


@dataclass(frozen=True)
class _Layout:
    """Where a tensor's sequences lie: in `pages`, packed from their `starts`, or side by side."""

    starts: Array | None
    pages: Array | None = None
    skipped: Array | None = None

    def check(self, b: Builder, x: Array, lengths: Array) -> None:
        """Once for each page or sequence, so that no check costs as much as the longest."""
        pages, count = self.pages, lengths.numel
        require(
            x.ndim == 4 - (pages is None and self.starts is not None), "a tensor has another rank"
        )
        size = b.number(x.shape[0])
        if pages is not None:
            require(pages.ndim == 2 and pages.shape[0] == count, "the block table does not fit")
            first = full([count], 0, INT64) if self.skipped is None else as_index(self.skipped)
            slots, last = b.number(x.shape[1]), first + lengths
            fits = (lengths <= 0) | ((first >= 0) & (last <= slots * b.number(pages.shape[1])))
            b.check(fits, "a count of keys is out of range: it exceeds their block table")
            n, at = coordinates(pages.shape)
            is_idle = (lengths[n] <= 0) | (at * slots >= last[n]) | ((at + 1) * slots <= first[n])
            is_inside = (as_index(pages) >= 0) & (as_index(pages) < size)
            b.check(is_idle | is_inside, "an entry of the block table is out of range")
        elif self.starts is not None:
            first = narrow(as_index(self.starts), 0, 0, count)
            fits = (lengths <= 0) | ((first >= 0) & (first + lengths <= size))
            b.check(fits, "a packed sequence is out of range: it runs past its tensor")
        else:
            require(x.shape[0] == count, "the batches differ")

    def viewed(self, x: Array, sequences: Array, runs: _Runs) -> Array:
        """As (item, head, position, feature). What lies past an end does not count."""
        shape = (sequences.numel, x.shape[-2], runs.longest, x.shape[-1])
        item, head, at, feature = coordinates(shape)
        n, slot = sequences[item], runs.position(item, at)
        if self.pages is not None:
            slot = slot if self.skipped is None else slot + as_index(self.skipped)[n]
            page, slot = _paged(slot, hint(x.shape[1]), self.pages.shape[1])
            place = [self.pages[n, page], slot]
        elif self.starts is not None:
            place = [as_index(self.starts)[n] + slot]
        else:
            return x[n, slot, head, feature]
        return where(at < runs.counts[item], x[(*place, head, feature)], 0)


def _paged(slot: Array, size: int, pages: Size) -> tuple[Array | int, Array]:
    """A slot's page and its place there, if possible without dividing by a run-time size."""
    if pages == 1:
        return 0, slot
    if size & (size - 1):
        return slot // size, slot % size
    return slot >> max(size.bit_length() - 1, 0), slot & (size - 1)


def _lengths(starts: Array) -> Array:
    require(starts.ndim == 1 and starts.numel != 0, "the starts are not a vector")
    starts = as_index(starts)
    return define([starts.numel - 1], lambda n: starts[n + 1] - starts[n])


def _table(rows: Sequence[Array]) -> Array:
    row, *at = coordinates((3, *rows[0].shape))
    return where(row == 0, rows[0][at], where(row == 1, rows[1][at], rows[2][at])).cast(INT32)


def _places(b: Builder, starts: Array, tokens: Size) -> list[Array]:
    """Each token's sequence and its place there. Past the last sequence's end, their count."""
    count, starts = starts.numel - 1, as_index(starts)
    n = owners_of(b, narrow(starts, 0, 1, count), tokens, count)
    return [n, coordinates([tokens])[0] - starts[n]]


def _by_query(x: Array, item: Array, i: Array) -> Array:
    """From (item, head, position, ...), the elements (*the indices' shape, head, ...)."""
    at = coordinates((*item.shape, x.shape[1], *x.shape[3:]))
    query, (head, *rest) = at[: item.ndim], at[item.ndim :]
    return x[(item[query], head, i[query], *rest)]


def _merged(
    b: Builder, state: Sequence[Array], firsts: Array, counts: Array, i: Array
) -> tuple[Array, Array]:
    """Each query's result and logsumexp, from the states of `counts` items from `firsts` on."""
    *query, part = coordinates((*firsts.shape, _MOST_KEY_RUNS))
    # An index out of range loads nothing.
    item, i = where(part < counts[query], firsts[query] + part, -1), i[query]
    is_used = unsqueeze(part < counts[query], -1)
    tops, totals, sums = (_by_query(x, item, i) for x in state)
    tops = b.stored(where(is_used, tops, -math.inf), "tops")
    top = b.max(tops, -2, keepdim=True)
    decays = where(tops == -math.inf, 0, call("exp", tops - top))
    total = b.sum(where(is_used, decays * totals, 0), -2, keepdim=True)
    shares = b.stored(where(tops == -math.inf, 0, decays / total), "shares")
    result = b.sum(where(unsqueeze(is_used, -1), unsqueeze(shares, -1) * sums, 0), -3)
    return result, select(top + call("log", total), -2, 0)


def _is_float8(x: Array) -> bool:
    return x.dtype.is_float and x.dtype.bits == 8


def _dequantized(x: Array, descale: Array | None, sequences: Array, dtype: DType) -> Array:
    if not _is_float8(x):
        return x
    if descale is None:
        return x.cast(dtype)
    item, head, *_ = coordinates(x.shape)
    factors = descale[sequences[item], head // (x.shape[1] // descale.shape[1])]
    return (widened(x) * factors).cast(dtype)


def _finished(result: Array, logsumexp: Array, sinks: Array | None) -> tuple[Array, Array]:
    """From (..., query, head), with the logsumexp as (..., head, query)."""
    if sinks is not None:
        require(sinks.shape == logsumexp.shape[-1:], "the sinks are not one for each head")
        sinks = widened(sinks)
        gap = where(sinks == -math.inf, math.inf, logsumexp - sinks)
        logsumexp = call("max", logsumexp, sinks) + call("log1p", call("exp", -abs(gap)))
        result = (result * unsqueeze(call("sigmoid", gap), -1)).to(result.dtype)
    return result, transpose(logsumexp, -1, -2)
