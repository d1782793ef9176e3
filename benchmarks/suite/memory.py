"""Bound by memory bandwidth."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.suite.workload import Scale, Workload


def workloads(scale: Scale) -> list[Workload]:
    t, f32, pick = scale.bf16, scale.fp32, scale.pick
    rows, cols = pick((16384, 4096), (2048, 2048), (19, 75))
    matrix = (t, (rows, cols))
    grid, images = pick((8192, 64), (2048, 4), (23, 1))
    photo, planes, pooled = pick((229, 64, 56), (229, 64, 56), (9, 3, 7))
    lines, length = pick((4096, 2304), (2048, 2304), (7, 45))
    bag, width = pick((32, 128), (32, 128), (5, 20))
    return [
        Workload(
            "memory",
            "bias_silu",
            "h[M, N] = x[M, N] + b[N]; y[M, N] = h[M, N] * sigmoid(h[M, N])",
            {"x": matrix, "b": (t, (cols,))},
            lambda x, b: F.silu(x + b),
        ),
        Workload(
            "memory", "transpose", "y[N, M] = x[M, N]", {"x": matrix}, lambda x: x.t().contiguous()
        ),
        Workload(
            "memory",
            "nhwc_to_nchw",
            "y[N, C, H, W] = x[N, H, W, C]",
            {"x": (f32, (images * 2, photo, photo, 3))},
            lambda x: x.permute(0, 3, 1, 2).contiguous(),
        ),
        Workload(
            "memory",
            "softmax",
            "top[M] >=! x[M, N]; z[M] +=! exp(x[M, N] - top[M]);"
            " y[M, N] = exp(x[M, N] - top[M]) / z[M]",
            {"x": matrix},
            lambda x: x.softmax(1),
        ),
        Workload(
            "memory",
            "layer_norm",
            "mean[M] +=! x[M, N] / N.val(); d[M, N] = x[M, N] - mean[M];"
            " var[M] +=! d[M, N] * d[M, N] / N.val();"
            " y[M, N] = d[M, N] * rsqrt(var[M] + 1e-5) * g[N] + b[N]",
            {"x": matrix, "g": (t, (cols,)), "b": (t, (cols,))},
            lambda x, g, b: F.layer_norm(x, (cols,), g, b),
        ),
        Workload("memory", "column_sum", "y[N] +=! x[M, N]", {"x": matrix}, lambda x: x.sum(0)),
        Workload(
            "memory",
            "cumsum",
            f"y[M, I] +=! x[M, K].when(K <= I, 0) where I in {length}",
            {"x": (f32, (lines, length))},
            lambda x: x.cumsum(1),
        ),
        Workload(
            "memory",
            "stencil_biharmonic",
            f"{_laplacian('lap', 'u', grid - 2)}; {_laplacian('y', 'lap', grid - 4)}",
            {"u": (f32, (grid, grid))},
            _laplacian_twice,
        ),
        Workload(
            "memory",
            "max_pool",
            "y[N, C, P, Q] >=! x[N, C, P * 2 + R - 1, Q * 2 + S - 1].pad(-inf)"
            f" where P in {pooled}, Q in {pooled}, R in 3, S in 3",
            {"x": (t, (images, planes, pooled * 2, pooled * 2))},
            lambda x: F.max_pool2d(x, 3, 2, 1),
        ),
        Workload(
            "memory",
            "embedding_bag",
            "y[B, D] +=! table[ids[B, L], D]",
            {"table": (t, (rows * bag, width)), "ids": ("int64", (rows, bag))},
            lambda table, ids: F.embedding_bag(ids, table, mode="sum"),
            {"ids": (0, rows * bag)},
        ),
    ]


def _laplacian(out: str, u: str, size: int) -> str:
    return (
        f"{out}[I, J] = {u}[I, J + 1] + {u}[I + 2, J + 1] + {u}[I + 1, J]"
        f" + {u}[I + 1, J + 2] - 4 * {u}[I + 1, J + 1] where I in {size}, J in {size}"
    )


def _laplacian_twice(u: torch.Tensor) -> torch.Tensor:
    for _ in range(2):
        u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    return u
