"""The greatest few of scores that are never stored, and of rows that are."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_NEAREST = """
d[I, J] +=! (q[I, D] - x[J, D]) ** 2
at[I, R] argtop=! -d[I, J] where R in 10
far[I, R] = sqrt(d[I, at[I, R]])
"""
_RETRIEVAL = """
s[I, J] +=! q[I, D] * x[J, D]
best[I, R] top=! s[I, J] where R in 10
at[I, R] argtop=! s[I, J] where R in 10
"""
_PLAIN = """
best[I, R] top=! s[I, J] where R in k
at[I, R] argtop=! s[I, J] where R in k
"""
_QUERIES_AT_ONCE = 256


def _by_numpy(q: NDArray[np.float32], x: NDArray[np.float32]) -> NDArray[np.float32]:
    """By a product and `argpartition`, a few queries at a time."""
    norms, found = np.square(x).sum(1), []
    for part in np.array_split(q, -(-len(q) // _QUERIES_AT_ONCE)):
        scores = (-2 * part) @ x.T
        scores += norms
        nearest = np.take_along_axis(scores, np.argpartition(scores, 9)[:, :10], 1)
        found.append(np.sort(nearest) + np.square(part).sum(1, keepdims=True))
    return np.asarray(np.sqrt(np.concatenate(found)))


def _nearest(depth: int, device: str, is_small: bool) -> Calls:
    queries, points = (3, 40) if is_small else (4096, 100_000)
    q, x = (torch.randn(count, depth, device=device) for count in (queries, points))
    op = es.op(_NEAREST, outputs=["far", "at"])
    sizes = f"10 of {points:,} points for {queries:,} queries, {depth} dimensions, float32"

    def ours() -> torch.Tensor:
        return torch.as_tensor(op(q, x)[0])

    # The peers' product cancels where points are near.
    if device == "cpu":
        return Calls(ours, partial(_by_numpy, q.numpy(), x.numpy()), "NumPy", sizes, 1e-3)
    peer_name = "`cdist` and `topk`"
    return Calls(ours, lambda: torch.cdist(q, x).topk(10, largest=False)[0], peer_name, sizes, 1e-3)


def _retrieval(device: str, is_small: bool) -> Calls:
    queries, points, depth = (3, 40, 8) if is_small else (1024, 250_000, 128)
    dtype = torch.float16 if device == "cuda" else torch.float32
    q, x = (torch.randn(count, depth, device=device, dtype=dtype) for count in (queries, points))
    op, kind = es.op(_RETRIEVAL, outputs=["best", "at"]), str(dtype).removeprefix("torch.")
    sizes = f"10 of {points:,} items for {queries:,} queries, width {depth}, {kind}"
    return Calls(lambda: op(q, x)[0], lambda: (q @ x.T).topk(10)[0], "`mm` and `topk`", sizes, 2e-3)


def _plain(device: str, is_small: bool) -> Calls:
    rows, length, count = (2, 40, 5) if is_small else (256, 128_256, 50)
    s, op = torch.randn(rows, length, device=device), es.op(_PLAIN, outputs=["best", "at"])
    sizes = f"{count} of {length:,} in {rows} rows, float32"
    return Calls(lambda: op(s, count)[0], lambda: s.topk(count)[0], "`topk`", sizes)


ROWS = [
    GalleryRow("neighbours_3", partial(_nearest, 3)),
    GalleryRow("neighbours_128", partial(_nearest, 128)),
    GalleryRow("retrieval", _retrieval),
    GalleryRow("top_k", _plain),
]
