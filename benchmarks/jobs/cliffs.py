"""Ordinary layers, one step away from the shapes and spellings that benchmarks favour."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.jobs.job import Group, Step, float_type, randn

group = Group("cliffs")


@group.job
def upsample_long_epilogue(full: bool) -> Step:
    c, shape = (64, (160, 64, 120, 120)) if full else (4, (1, 4, 5, 5))
    conv = nn.ConvTranspose2d(
        c, c, 3, stride=2, padding=1, output_padding=1, dtype=float_type(full)
    )
    shift = randn(full, c, 1, 1)
    return Step(
        lambda x: ((conv(x) + shift).clamp(-1, 1) * 3).clamp(0, 2) / 3, [randn(full, *shape)]
    )


@group.job
def upsample_3d_residual(full: bool) -> Step:
    c, n, side = (32, 160, 16) if full else (2, 1, 3)
    conv = nn.ConvTranspose3d(
        c, 2 * c, 3, stride=2, padding=1, output_padding=1, dtype=float_type(full)
    )
    args = [randn(full, n, c, *[side] * 3), randn(full, n, 2 * c, *[2 * side] * 3)]
    return Step(lambda x, skip: F.hardswish(conv(x) + skip) * skip, args)


@group.job
def upsample_odd_softmax(full: bool) -> Step:
    c, shape = (64, (128, 64, 64, 64)) if full else (4, (1, 4, 5, 5))
    conv = nn.ConvTranspose2d(
        c, 2 * c, 4, stride=2, padding=1, output_padding=1, dtype=float_type(full)
    )
    return Step(lambda x: conv(x).softmax(1), [randn(full, *shape)])


@group.job
def conv_mish(full: bool) -> Step:
    c, shape = (64, (32, 64, 160, 160)) if full else (4, (1, 4, 7, 7))
    conv = nn.Conv2d(c, 2 * c, 3, dtype=float_type(full))
    return Step(lambda x: F.softplus(F.mish(conv(x))), [randn(full, *shape)])


@group.job
def conv_pool_odd(full: bool) -> Step:
    c, shape = (64, (64, 64, 112, 112)) if full else (4, (1, 4, 8, 8))
    conv = nn.Conv2d(c, 2 * c, 3, dtype=float_type(full))
    return Step(lambda x: F.avg_pool2d(conv(x).tanh(), 2), [randn(full, *shape)])


@group.job
def softplus_huge(full: bool) -> Step:
    shape = (6000, 262144) if full else (5, 9)
    return Step(F.softplus, [randn(full, *shape)])


@group.job
def middle_max_odd(full: bool) -> Step:
    shape = (200, 3000, 3001) if full else (3, 9, 7)
    return Step(lambda x: x.max(1).values, [randn(full, *shape)])


@group.job
def middle_sum_odd(full: bool) -> Step:
    shape = (200, 3000, 3001) if full else (3, 9, 7)
    return Step(lambda x: x.sum(1), [randn(full, *shape)])


@group.job
def suffix_sum(full: bool) -> Step:
    shape = (1024, 8192) if full else (3, 50)
    return Step(lambda x: x.flip(1).cumsum(1).flip(1), [randn(full, *shape).float()])


@group.job
def product_odd(full: bool) -> Step:
    m, k, n = (6001, 3003, 5005) if full else (7, 9, 5)
    return Step(torch.mm, [randn(full, m, k), randn(full, k, n)])


@group.job
def multihead_module(full: bool) -> Step:
    width, length = (128, 8192) if full else (16, 20)
    layer = nn.MultiheadAttention(width, 4, dtype=float_type(full)).eval()
    return Step(lambda x: layer(x, x, x)[0], [randn(full, length, 2, width)])


@group.job
def attention_wide_f32(full: bool) -> Step:
    shape = (4, 8, 512, 512) if full else (1, 2, 9, 40)
    return Step(F.scaled_dot_product_attention, [torch.randn(shape) for _ in range(3)])


@group.job
def attention_stored_mask(full: bool) -> Step:
    b, h, n, d = (32, 8, 512, 96) if full else (1, 2, 9, 8)
    allowed = torch.ones(n, n).tril()

    def forward(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / d**0.5).masked_fill(allowed == 0, -torch.inf)
        heads: Tensor = scores.softmax(-1) @ v
        return heads.transpose(1, 2).flatten(2)

    return Step(forward, [randn(full, b, n, 3, h, d)])
