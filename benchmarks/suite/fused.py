"""Several statements, or a semiring, that no single library call covers."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.suite.library import conv_nhwc
from benchmarks.suite.workload import Peer, Scale, Workload


def workloads(scale: Scale) -> list[Workload]:
    t, f32, pick = scale.bf16, scale.fp32, scale.pick
    m, k, n = pick((4096, 1024, 4096), (256, 768, 3072), (37, 40, 56))
    tall, narrow, hidden = pick((131072, 64, 256), (8192, 64, 256), (75, 24, 40))
    tokens, wide, outputs = pick((16, 8192, 8192), (1, 4096, 4096), (3, 256, 21))
    images, side, channels = pick((32, 56, 64), (2, 56, 64), (2, 7, 12))
    queries, centres, dim = pick((65536, 4096, 128), (4096, 512, 128), (70, 45, 24))
    points, depth = pick((2048, 256), (256, 256), (35, 19))
    return [
        Workload(
            "fused",
            "linear_gelu",
            "p[M, N] +=! x[M, K] * w[N, K]; h[M, N] = p[M, N] + b[N];"
            " y[M, N] = 0.5 * h[M, N] * (1 + erf(h[M, N] * 0.7071067811865476))",
            {"x": (t, (m, k)), "w": (t, (n, k)), "b": (t, (n,))},
            lambda x, w, b: F.gelu(F.linear(x, w, b)),
        ),
        Workload(
            "fused",
            "swiglu",
            "g[M, N] +=! x[M, K] * wg[N, K]; u[M, N] +=! x[M, K] * wu[N, K];"
            " y[M, N] = g[M, N] * sigmoid(g[M, N]) * u[M, N]",
            {"x": (t, (m, k)), "wg": (t, (n, k)), "wu": (t, (n, k))},
            lambda x, wg, wu: F.silu(F.linear(x, wg)) * F.linear(x, wu),
        ),
        Workload(
            "fused",
            "mlp_narrow",
            "h[M, J] +=! x[M, K] * w1[J, K]; y[M, N] +=! max(h[M, J], 0) * w2[N, J]",
            {"x": (t, (tall, narrow)), "w1": (t, (hidden, narrow)), "w2": (t, (narrow, hidden))},
            lambda x, w1, w2: F.linear(F.linear(x, w1).relu(), w2),
        ),
        *_attention(scale),
        Workload(
            "fused",
            "linear_int4",
            f"w[N, K] = (((packed[N, K // 8] >> (K % 8 * 4)) & 15) - 8).cast(`{t}`)"
            f" * s[N, K // 128] where K in {wide}; y[M, N] +=! x[M, K] * w[N, K]",
            {
                "x": (t, (tokens, wide)),
                "packed": ("int32", (outputs, wide // 8)),
                "s": (t, (outputs, wide // 128)),
            },
            _int4,
            {"packed": (-(2**31), 2**31)},
        ),
        Workload(
            "fused",
            "conv_bias_add_relu",
            "c[N, P, Q, K] +=! x[N, P + R - 1, Q + S - 1, C].pad(0) * w[K, R, S, C]"
            f" where P in {side}, Q in {side};"
            " y[N, P, Q, K] = max(c[N, P, Q, K] + b[K] + x[N, P, Q, K], 0)",
            {
                "x": (t, (images, side, side, channels)),
                "w": (t, (channels, 3, 3, channels)),
                "b": (t, (channels,)),
            },
            lambda x, w, b: (conv_nhwc(x, w, b, padding=1) + x).relu(),
        ),
        Workload(
            "fused",
            "max_similarity",
            "d[I, J] +=! x[I, K] * c[J, K]; y[I] >=! d[I, J]",
            {"x": (t, (queries, dim)), "c": (t, (centres, dim))},
            lambda x, c: (x @ c.T).amax(1),
        ),
        Workload(
            "fused",
            "distance_l1",
            "d[I, J] +=! abs(a[I, K] - b[J, K])",
            {"a": (f32, (points, depth)), "b": (f32, (points, depth))},
            lambda a, b: (a[:, None] - b[None]).abs().sum(-1),
        ),
        Workload(
            "fused",
            "min_plus",
            "d[I, J] <=! a[I, K] + b[K, J]",
            {"a": (f32, (points, depth)), "b": (f32, (depth, points))},
            lambda a, b: (a[:, :, None] + b[None]).amin(1),
        ),
    ]


def _attention(scale: Scale) -> list[Workload]:
    batch, heads, seq, dim = scale.pick((4, 16, 2048, 128), (1, 8, 1024, 64), (1, 2, 75, 24))
    window, factor = scale.pick(256, 256, 20), dim**-0.5

    def attention(name: str, score: str, peer: Peer) -> Workload:
        program = f"""
            d[B, H, I, J] +=! q[B, H, I, D] * k[B, H, J, D];
            s[B, H, I, J] = {score};
            top[B, H, I] >=! s[B, H, I, J];
            e[B, H, I, J] = exp(s[B, H, I, J] - top[B, H, I]);
            z[B, H, I] +=! e[B, H, I, J];
            o[B, H, I, D] +=! e[B, H, I, J] / z[B, H, I] * v[B, H, J, D]"""
        return Workload(
            "fused",
            name,
            program,
            dict.fromkeys("qkv", (scale.bf16, (batch, heads, seq, dim))),
            peer,
        )

    def windowed(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        at = torch.arange(seq, device=q.device)
        behind = at[:, None] - at[None, :]
        s = 30 * torch.tanh(q @ k.mT * (factor / 30))
        return s.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1) @ v

    return [
        attention("attention", f"d[B, H, I, J] * {factor}", F.scaled_dot_product_attention),
        attention(
            "attention_causal",
            f"(d[B, H, I, J] * {factor}).when(J <= I, -inf)",
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        ),
        attention(
            "attention_window_softcap",
            f"(30 * tanh(d[B, H, I, J] * {factor / 30})).when([J <= I, I - J < {window}], -inf)",
            windowed,
        ),
    ]


def _int4(x: torch.Tensor, packed: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
    shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
    w = ((packed[:, :, None] >> shifts) & 15).flatten(1) - 8
    return F.linear(x, w.to(x.dtype) * s.repeat_interleave(128, dim=1))
