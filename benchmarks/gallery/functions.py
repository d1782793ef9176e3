"""Functions, random numbers and constant powers."""

from __future__ import annotations

import torch
from torch.nn import functional

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_DROPOUT = """
def dropout(v, u) = v / (1 - p) if u >= p else 0
y[I, J] = dropout(gelu(x[I, J] + b[J]), uniform(seed, I, J)) + r[I, J]
"""
_FORCES = """
r2[I, J] +=! (x[J, D] - x[I, D]) ** 2
a[I, D] +=! m[J] * (x[J, D] - x[I, D]) * (r2[I, J] + eps) ** -1.5
"""


def _dropout(device: str, is_small: bool) -> Calls:
    rows, width = (4, 8) if is_small else (8192, 4096) if device == "cuda" else (1024, 1024)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, r = torch.randn(2, rows, width, device=device, dtype=dtype)
    b, op = torch.randn(width, device=device, dtype=dtype), es.op(_DROPOUT)
    # The two draw different masks, so they agree only where almost nothing is dropped.
    p = 1e-6
    return Calls(
        lambda: op(x=x, b=b, r=r, p=p, seed=1),
        lambda: functional.dropout(functional.gelu(x + b), p) + r,
        "eager `gelu` and `dropout`",
        f"[{rows}, {width}], {str(dtype).removeprefix('torch.')}",
        tolerance=1e-2,
    )


def _forces(device: str, is_small: bool) -> Calls:
    count = 9 if is_small else 8192 if device == "cuda" else 1024
    x, m, op = (
        torch.randn(count, 3, device=device),
        torch.rand(count, device=device),
        es.op(_FORCES),
    )

    def broadcast() -> torch.Tensor:
        apart = x - x[:, None]
        weights = m * (apart.square().sum(2) + 0.01) ** -1.5
        return (weights[:, :, None] * apart).sum(1)

    return Calls(lambda: op(x, m, 0.01), broadcast, "eager broadcasting", f"{count:,} bodies")


ROWS = [GalleryRow("dropout", _dropout), GalleryRow("n_body", _forces)]
