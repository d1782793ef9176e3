"""Single operators and short blocks, forward only."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.jobs.job import Group, Step, float_type, randn

group = Group("blocks")


@group.job
def attention_one_query(full: bool) -> Step:
    b, h, n, d = (8, 32, 8192, 128) if full else (2, 4, 50, 16)
    args = [randn(full, b, h, 1, d), randn(full, b, h // 4, n, d), randn(full, b, h // 4, n, d)]
    return Step(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True), args)


@group.job
def softmax_vocabulary(full: bool) -> Step:
    shape = (2048, 128256) if full else (4, 500)
    return Step(lambda x: x.softmax(-1), [randn(full, *shape)])


@group.job
def top_k(full: bool) -> Step:
    shape = (256, 128256) if full else (4, 500)
    return Step(lambda x: x.topk(50).values, [randn(full, *shape).float()])


@group.job
def sort_rows(full: bool) -> Step:
    shape = (64, 128256) if full else (4, 500)
    return Step(lambda x: x.sort().values, [randn(full, *shape).float()])


@group.job
def linear_f32(full: bool) -> Step:
    n = 4096 if full else 40
    return Step(F.linear, [torch.randn(n, n), torch.randn(n, n)])


@group.job
def product_f64(full: bool) -> Step:
    n = 4096 if full else 40
    return Step(torch.mm, [torch.randn(n, n, dtype=torch.float64) for _ in range(2)])


@group.job
def group_norm_silu_conv(full: bool) -> Step:
    c, shape = (320, (8, 320, 64, 64)) if full else (32, (1, 32, 6, 6))
    block = nn.Sequential(
        nn.GroupNorm(32, c),
        nn.SiLU(),
        nn.Conv2d(c, c, 3, padding=1),
        nn.GroupNorm(32, c),
        nn.SiLU(),
        nn.Conv2d(c, c, 3, padding=1),
    ).to(float_type(full))
    return Step(lambda x: x + block(x), [randn(full, *shape)])
