"""Ranges from data: sparse products, segments, packed sequences and groups."""

from __future__ import annotations

import warnings
from functools import partial
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_ROW = "J in range(ptr[I], ptr[I + 1])"
_VECTOR = f"y[I] +=! v[J] * x[col[J]] where {_ROW}"
_MATRIX = f"y[I, N] +=! v[J] * x[col[J], N] where {_ROW}"
_SOFTMAX = f"""
top[I] >=! x[J] where {_ROW}
z[I] +=! exp(x[J] - top[I]) where {_ROW}
y[J] = exp(x[J] - top[I]) / z[I] where {_ROW}
"""
_PACKED = "I in range(cu[B], cu[B + 1]), J in range(cu[B], cu[B + 1])"
_ATTENTION = f"""
s[H, I, J] +=! q[I, H, D] * k[J, H, D] / 8
top[H, I] >=! s[H, I, J] where {_PACKED}
z[H, I] +=! exp(s[H, I, J] - top[H, I]) where {_PACKED}
o[I, H, D] +=! exp(s[H, I, J] - top[H, I]) / z[H, I] * v[J, H, D] where {_PACKED}
"""
_GROUPED = "y[M, N] +=! x[M, K] * w[E, N, K] where M in range(ends[E], ends[E + 1])"
_MEAN_LENGTH, _LONG_ROWS = 16, 4


def _lengths(device: str, rows: int, has_long_rows: bool) -> torch.Tensor:
    lengths = torch.poisson(torch.full((rows,), float(_MEAN_LENGTH), device=device)).long()
    if has_long_rows:
        lengths[torch.randperm(rows)[:_LONG_ROWS]] = rows
    return lengths


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()


def _cuts(device: str, total: int, count: int) -> torch.Tensor:
    inner = torch.randint(total, (count - 1,)).sort().values
    return torch.tensor([0, *inner.tolist(), total], dtype=torch.int32, device=device)


def _csr(columns: int, has_long_rows: bool, device: str, is_small: bool) -> Calls:
    rows = 20 if is_small else (1 << 20 if device == "cuda" else 1 << 17) // (4 if columns else 1)
    lengths = _lengths(device, rows, has_long_rows)
    ptr, row = _offsets(lengths), torch.repeat_interleave(lengths)
    col = ((row * rows + torch.randint_like(row, rows)).sort().values % rows).int()
    v = torch.randn(len(col), device=device)
    x = torch.randn((rows, columns) if columns else (rows,), device=device)
    op = es.op(_MATRIX if columns else _VECTOR, inputs="v x col ptr")
    sizes = f"{rows:,} rows of {_MEAN_LENGTH}" + f", {_LONG_ROWS} of {rows:,}" * has_long_rows
    if device == "cpu":
        from scipy.sparse import csr_matrix

        arrays = [each.numpy() for each in (v, x, col, ptr)]
        peer = csr_matrix((arrays[0], *arrays[2:]), shape=(rows, rows))
        return Calls(lambda: op(*arrays), lambda: peer @ arrays[1], "SciPy", sizes)
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        matrix = torch.sparse_csr_tensor(ptr, col, v, (rows, rows))
    return Calls(lambda: op(v, x, col, ptr), lambda: matrix @ x, "`torch.sparse`", sizes)


def _segment_softmax(device: str, is_small: bool) -> Calls:
    rows = 5 if is_small else 1 << 20 if device == "cuda" else 1 << 17
    lengths = _lengths(device, rows, False)
    ptr, op, total = _offsets(lengths), es.op(_SOFTMAX), int(lengths.sum())
    x = torch.randn(total, device=device)

    def scatters() -> torch.Tensor:
        row = torch.repeat_interleave(lengths, output_size=total)
        top = x.new_zeros(rows).scatter_reduce_(0, row, x, "amax", include_self=False)
        weights = (x - top[row]).exp()
        return weights / x.new_zeros(rows).index_add_(0, row, weights)[row]

    sizes = f"{rows:,} segments of {_MEAN_LENGTH}"
    return Calls(lambda: op(x, ptr), scatters, "`scatter_reduce` and `index_add`", sizes)


def _packed_attention(device: str, is_small: bool) -> Calls:
    tokens, count, heads = (16384, 32, 16) if device == "cuda" else (4096, 16, 4)
    tokens, count, heads = (12, 3, 1) if is_small else (tokens, count, heads)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = torch.randn(3, tokens, heads, 64, device=device, dtype=dtype)
    cu, op = _cuts(device, tokens, count), es.op(_ATTENTION, inputs="q k v cu")
    spans, longest = list(pairwise(cu.tolist())), int(cu.diff().max())

    def flash() -> torch.Tensor:
        forward = torch.ops.aten._flash_attention_forward
        result: torch.Tensor = forward(q, k, v, cu, cu, longest, longest, 0.0, False, False)[0]
        return result

    def loop() -> torch.Tensor:
        parts = ([x[None, a:b].transpose(1, 2) for x in (q, k, v)] for a, b in spans if a < b)
        return torch.cat([scaled_dot_product_attention(*each)[0].transpose(0, 1) for each in parts])

    peer, name = (flash, "FlashAttention-2") if device == "cuda" else (loop, "a loop of SDPA")
    sizes = f"{tokens:,} tokens in {count} sequences, {heads} heads of 64"
    return Calls(lambda: op(q, k, v, cu), peer, name, sizes, tolerance=1e-2)


def _grouped(device: str, is_small: bool) -> Calls:
    rows, groups, width, depth = (
        (32768, 16, 4096, 2048) if device == "cuda" else (2048, 8, 512, 512)
    )
    rows, groups, width, depth = (6, 2, 3, 4) if is_small else (rows, groups, width, depth)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x = torch.randn(rows, depth, device=device, dtype=dtype)
    w = torch.randn(groups, width, depth, device=device, dtype=dtype)
    ends, op = _cuts(device, rows, groups), es.op(_GROUPED)
    stops, spans = ends[1:].clone(), list(pairwise(ends.tolist()))

    def peer() -> torch.Tensor:
        if device == "cuda":
            return torch._grouped_mm(x, w.transpose(1, 2), stops)
        return torch.cat([x[a:b] @ own.T for own, (a, b) in zip(w, spans, strict=True)])

    name = "`_grouped_mm`" if device == "cuda" else "a loop of `mm`"
    sizes = f"{rows:,} rows in {groups} groups, {depth} to {width}"
    return Calls(lambda: op(x, w, ends), peer, name, sizes, tolerance=1e-2)


ROWS = [
    GalleryRow("csr_vector", partial(_csr, 0, False)),
    GalleryRow("csr_vector_long_rows", partial(_csr, 0, True)),
    GalleryRow("csr_matrix", partial(_csr, 64, False)),
    GalleryRow("csr_matrix_long_rows", partial(_csr, 64, True)),
    GalleryRow("segment_softmax", _segment_softmax),
    GalleryRow("packed_attention", _packed_attention),
    GalleryRow("grouped_product", _grouped),
]
