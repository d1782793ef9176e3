"""Rows outside the suite: convolutions, which show whether its results carry over, a product
that no matrix unit may do, and float8 products with and without scales for blocks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.suite.workload import Peer, Scale, Workload


def _float8_products(side: int) -> list[Workload]:
    """DeepSeek's scales: one for 128 terms of an activation, and one for 128 by 128 weights."""
    matrices = dict.fromkeys("xw", ("float8_e4m3fn", (side, side)))
    blocks, x, w = side // 128, "x[M, K].cast(float32)", "w[N, K].cast(float32)"

    def peer(x: Tensor, w: Tensor, sx: Tensor, sw: Tensor) -> Tensor:
        return torch._scaled_mm(x, w.t(), sx.t(), sw.t(), out_dtype=torch.bfloat16)

    def in_blocks(x: Tensor, w: Tensor, sx: Tensor, sw: Tensor) -> Tensor:
        sx, sw = sx.t(), sw.repeat_interleave(128, 0)
        return (x * sx.repeat_interleave(128, 1)) @ (w * sw.repeat_interleave(128, 1)).t()

    return [
        Workload(
            "float8",
            "mm_f8",
            f"p[M, N] +=! {x} * {w}; y[M, N] = (p[M, N] * sx[0, 0] * sw[0, 0]).cast(bfloat16)",
            matrices | dict.fromkeys(("sx", "sw"), ("float32", (1, 1))),
            peer,
            wide_peer=lambda x, w, sx, sw: x @ w.t() * sx * sw,
        ),
        Workload(
            "float8",
            "mm_f8_block_scaled",
            f"p[M, N] +=! {x} * sx[K // 128, M] * {w} * sw[N // 128, K // 128];"
            " y[M, N] = p[M, N].cast(bfloat16)",
            matrices | {"sx": ("float32", (blocks, side)), "sw": ("float32", (blocks, blocks))},
            peer,
            wide_peer=in_blocks,
        ),
    ]


def workloads(scale: Scale) -> list[Workload]:
    dtype, n = ("float16", 16) if scale.name == "gpu" else ("float32", 2)

    def row(name: str, text: str, x: tuple[int, ...], w: tuple[int, ...], peer: Peer) -> Workload:
        return Workload("further", name, text, {"x": (dtype, x), "w": (dtype, w)}, peer)

    square = scale.fp32, (scale.pick(2048, 512, 33),) * 2
    return [
        *(_float8_products(4096) if scale.name == "gpu" else ()),
        Workload(
            "vector_unit",
            "mm_2048_f32",
            "c[M, N] +=! a[M, K] * b[K, N]",
            {"a": square, "b": square},
            torch.mm,
        ),
        row(
            "conv_5x5_stride_2",
            "y[N, K, P, Q] +=! x[N, C, P * 2 + R - 2, Q * 2 + S - 2].pad(0) * w[K, C, R, S]"
            " where P in 30, Q in 30",
            (n, 48, 60, 60),
            (96, 48, 5, 5),
            lambda x, w: F.conv2d(x, w, stride=2, padding=2),
        ),
        row(
            "conv_weight_gradient",
            "dw[K, C, R, S] +=! w[N, K, P, Q] * x[N, C, P + R - 1, Q + S - 1].pad(0)"
            " where R in 3, S in 3",
            (n, 64, 28, 28),
            (n, 128, 28, 28),
            lambda x, dy: torch.nn.grad.conv2d_weight(x, (128, 64, 3, 3), dy, padding=1),  # type: ignore[attr-defined]
        ),
        row(
            "conv_1x7_renamed",
            "out[b, f, row, col] +=! w[f, ch, 0, tap] * x[b, ch, row, col + tap - 3].pad(0)"
            " where col in 17",
            (n * 2, 128, 17, 17),
            (192, 128, 1, 7),
            lambda x, w: F.conv2d(x, w, padding=(0, 3)),
        ),
        row(
            "conv_hwio_stride_2",
            "y[N, P, Q, K] +=! x[N, P * 2 + R, Q * 2 + S, C] * w[R, S, C, K]",
            (n, 57, 57, 64),
            (3, 3, 64, 128),
            lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), stride=2).permute(
                0, 2, 3, 1
            ),
        ),
        row(
            "conv1d_causal_dilated",
            "y[N, K, T] +=! x[N, C, T + R * 8 - 32].pad(0) * w[K, C, R] where T in 2000",
            (n, 64, 2000),
            (64, 64, 5),
            lambda x, w: F.conv1d(F.pad(x, (32, 0)), w, dilation=8),
        ),
    ]
