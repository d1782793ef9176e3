"""Contractions that reach a matrix unit only through a mapping of their loops."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.suite.workload import Peer, Scale, Workload


def workloads(scale: Scale) -> list[Workload]:
    def case(
        name: str, program: str, x: tuple[int, ...], w: tuple[int, ...], peer: Peer
    ) -> Workload:
        return Workload("mapped", name, program, {"x": (scale.fp16, x), "w": (scale.fp16, w)}, peer)

    def size(full: int, small: int) -> int:
        return scale.pick(full, full, small)

    n = scale.pick(16, 1, 2)
    few, many = scale.pick((4, 16), (1, 4), (1, 3))
    c32, c64, c96, c128, c256 = size(32, 3), size(64, 6), size(96, 5), size(128, 18), size(256, 20)
    side, length, frames, poses = size(28, 5), size(890, 37), size(8, 3), size(12, 3)
    stem, double, groups = size(112, 9), side * 2, size(16, 2)
    e = scale.pick(64, 24, 5)
    return [
        case(
            "conv1d",
            f"y[N, K, P] +=! x[N, C, P + R] * w[K, C, R] where P in {length}",
            (n, c256, length + 2),
            (c256, c256, 3),
            F.conv1d,
        ),
        case(
            "conv2d_batch1",
            "y[N, K, P, Q] +=! x[N, C, P + R - 1, Q + S - 1].pad(0) * w[K, C, R, S]"
            f" where P in {side}, Q in {side}",
            (1, c128, side, side),
            (c128, c128, 3, 3),
            lambda x, w: F.conv2d(x, w, padding=1),
        ),
        case(
            "conv2d_stem",
            "y[N, K, P, Q] +=! x[N, C, P * 2 + R - 3, Q * 2 + S - 3].pad(0) * w[K, C, R, S]"
            f" where P in {stem}, Q in {stem}",
            (n, 3, stem * 2, stem * 2),
            (c64, 3, 7, 7),
            lambda x, w: F.conv2d(x, w, stride=2, padding=3),
        ),
        case(
            "conv3d",
            "y[N, K, D, P, Q] +=! x[N, C, D + T - 1, P + R - 1, Q + S - 1].pad(0)"
            f" * w[K, C, T, R, S] where D in {frames}, P in {side}, Q in {side}",
            (few, c64, frames, side, side),
            (c64, c64, 3, 3, 3),
            lambda x, w: F.conv3d(x, w, padding=1),
        ),
        case(
            "conv_dilated",
            "y[N, K, P, Q] +=! x[N, C, P + R * 2 - 2, Q + S * 2 - 2].pad(0) * w[K, C, R, S]"
            f" where P in {double}, Q in {double}",
            (n, c64, double, double),
            (c64, c64, 3, 3),
            lambda x, w: F.conv2d(x, w, padding=2, dilation=2),
        ),
        case(
            "conv_transposed",
            "y[N, K, P, Q] +=! x[N, C, (P + 1 - R) // 2, (Q + 1 - S) // 2].pad(0)"
            ".when([(P + 1 - R) % 2 == 0, (Q + 1 - S) % 2 == 0], 0) * w[C, K, R, S]"
            f" where P in {double}, Q in {double}",
            (n, c128, side, side),
            (c128, c64, 4, 4),
            lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1),
        ),
        case(
            "conv_grouped",
            "y[N, K, P, Q] +=! x[N, K // 16 * 16 + C, P + R - 1, Q + S - 1].pad(0)"
            f" * w[K, C, R, S] where P in {side}, Q in {side}",
            (n, groups * 16, side, side),
            (groups * 16, 16, 3, 3),
            lambda x, w: F.conv2d(x, w, padding=1, groups=groups),
        ),
        case(
            "conv_depthwise",
            "y[N, C, P, Q] +=! x[N, C, P + R - 3, Q + S - 3].pad(0) * w[C, 0, R, S]"
            f" where P in {double}, Q in {double}",
            (n, c96, double, double),
            (c96, 1, 7, 7),
            lambda x, w: F.conv2d(x, w, padding=3, groups=c96),
        ),
        case(
            "conv_capsule",
            "y[N, K, P, Q, I, J] +=! x[N, C, P + R, Q + S, I, L] * w[K, C, R, S, L, J]"
            f" where P in {poses}, Q in {poses}",
            (n, c32, poses + 2, poses + 2, 4, 4),
            (c32, c32, 3, 3, 4, 4),
            _capsule,
        ),
        case(
            "conv_per_sample",
            "y[N, K, P, Q] +=! x[N, C, P + R - 1, Q + S - 1].pad(0) * w[N, K, C, R, S]"
            f" where P in {side}, Q in {side}",
            (many, c64, side, side),
            (many, c64, c64, 3, 3),
            _per_sample,
        ),
        case(
            "contraction_4d",
            "y[A, B, C, D] +=! x[A, E, B, G] * w[D, G, C, E]",
            (e,) * 4,
            (e,) * 4,
            lambda x, w: torch.einsum("aebg,dgce->abcd", x, w),
        ),
    ]


def _capsule(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.einsum("ncpqilrs,kcrslj->nkpqij", x.unfold(2, 3, 1).unfold(3, 3, 1), w)


def _per_sample(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    y = F.conv2d(x.flatten(0, 1)[None], w.flatten(0, 1), padding=1, groups=len(x))
    return y.view(len(x), -1, *x.shape[2:])
