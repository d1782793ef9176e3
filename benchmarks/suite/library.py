"""What cuBLAS, cuDNN, MKL and oneDNN are built for."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F

from benchmarks.suite.workload import Scale, Workload


def workloads(scale: Scale) -> list[Workload]:
    return [
        *_products(scale),
        *_convolutions(scale),
        *scale.pick(_eight_bit(4096, 4096, 4096), [], _eight_bit(37, 80, 48)),
    ]


def conv_nhwc(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None, padding: int = 0
) -> torch.Tensor:
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, padding=padding)
    return y.permute(0, 2, 3, 1)


def _products(scale: Scale) -> list[Workload]:
    bf, fp, pick = scale.bf16, scale.fp16, scale.pick

    def mm(name: str, t: str, m: int, k: int, n: int) -> Workload:
        return Workload(
            "library",
            name,
            "c[M, N] +=! a[M, K] * b[K, N]",
            {"a": (t, (m, k)), "b": (t, (k, n))},
            torch.mm,
            numpy_peer=operator.matmul,
        )

    def linear(name: str, m: int) -> Workload:
        k, n = pick((8192, 8192), (4096, 4096), (150, 67))
        return Workload(
            "library",
            name,
            "y[M, N] +=! x[M, K] * w[N, K]",
            {"x": (bf, (m, k)), "w": (bf, (n, k))},
            F.linear,
            numpy_peer=lambda x, w: x @ w.T,
        )

    big, batch = pick((4096, 16), (1024, 2), (72, 3))
    short = pick((2240, 256, 2048), (2240, 256, 2048), (70, 16, 40))
    m, k, n = pick((4096, 224, 2048), (1024, 224, 512), (45, 24, 56))
    return [
        mm("mm_square", bf, big, big, big),
        mm("mm_512_f32", scale.fp32, *pick((512, 512, 512), (512, 512, 512), (33, 33, 33))),
        mm("mm_short_k", bf, *short),
        mm("mm_ragged", fp, *pick((2345, 1001, 3077), (345, 1001, 777), (35, 101, 77))),
        linear("linear_skinny", pick(16, 16, 5)),
        linear("gemv", 1),
        Workload(
            "library",
            "addmm",
            "p[M, N] +=! a[M, K] * b[K, N]; y[M, N] = p[M, N] + x[N]",
            {"x": (fp, (n,)), "a": (fp, (m, k)), "b": (fp, (k, n))},
            torch.addmm,
        ),
        Workload(
            "library",
            "bmm",
            "c[B, M, N] +=! a[B, M, K] * b[B, N, K]",
            {"a": (bf, (batch, short[0], short[1])), "b": (bf, (batch, short[2], short[1]))},
            lambda a, b: torch.bmm(a, b.transpose(1, 2)),
        ),
    ]


def _convolutions(scale: Scale) -> list[Workload]:
    fp, f32, pick = scale.fp16, scale.fp32, scale.pick
    images, side, channels = pick((32, 28, 128), (2, 28, 128), (2, 7, 24))
    wide, filters = pick((224, 64), (224, 64), (13, 10))
    h, w, depth = pick((1080, 1920, 48), (270, 480, 48), (9, 15, 12))
    return [
        Workload(
            "library",
            "conv_3x3_nhwc",
            "y[N, P, Q, K] +=! x[N, P + R - 1, Q + S - 1, C].pad(0) * w[K, R, S, C]"
            f" where P in {side}, Q in {side}",
            {"x": (fp, (images, side, side, channels)), "w": (fp, (channels, 3, 3, channels))},
            lambda x, w: conv_nhwc(x, w, padding=1),
        ),
        Workload(
            "library",
            "conv_7x7_f32",
            "y[N, P, Q, K] +=! x[N, P + R, Q + S, C] * w[K, R, S, C]"
            f" where P in {wide - 6}, Q in {wide - 6}",
            {"x": (f32, (1, wide, wide, 8)), "w": (f32, (filters, 7, 7, 8))},
            conv_nhwc,
        ),
        Workload(
            "library",
            "conv_1x1_hd_f32",
            f"y[N, K, P, Q] +=! x[N, C, P + R, Q + S] * w[K, C, R, S] where P in {h}, Q in {w}",
            {"x": (f32, (1, depth, h, w)), "w": (f32, (16, depth, 1, 1))},
            F.conv2d,
        ),
    ]


def _eight_bit(m: int, k: int, n: int) -> list[Workload]:
    e4m3 = "float8_e4m3fn"
    return [
        Workload(
            "library",
            "scaled_mm_f8",
            "p[M, N] +=! x[M, K].cast(`float32`) * w[N, K].cast(`float32`);"
            " y[M, N] = (p[M, N] * sx[M, 0] * sw[0, N]).cast(`bfloat16`)",
            {
                "x": (e4m3, (m, k)),
                "w": (e4m3, (n, k)),
                "sx": ("float32", (m, 1)),
                "sw": ("float32", (1, n)),
            },
            lambda x, w, sx, sw: torch._scaled_mm(x, w.t(), sx, sw, out_dtype=torch.bfloat16),
            wide_peer=lambda x, w, sx, sw: x @ w.t() * sx * sw,
        ),
        Workload(
            "library",
            "mm_int8",
            "c[M, N] +=! a[M, K].cast(`int32`) * b[N, K].cast(`int32`)",
            {"a": ("int8", (m, k)), "b": ("int8", (n, k))},
            lambda a, b: torch._int_mm(a, b.t()),
            wide_peer=lambda a, b: a.double() @ b.double().t(),
        ),
    ]
