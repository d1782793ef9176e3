"""One layer's forward and backward passes, and an optimizer's step."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.jobs.job import Group, Step, float_type, randn

group = Group("gradients")


@group.job
def grad_attention(full: bool) -> Step:
    shape = (4, 16, 4096, 128) if full else (1, 2, 40, 16)
    qkv = [randn(full, *shape, grad=True) for _ in range(3)]
    return Step(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), qkv, qkv)


@group.job
def grad_attention_grouped(full: bool) -> Step:
    b, h, n, d = (4, 32, 2048, 64) if full else (1, 4, 40, 16)
    qkv = [randn(full, b, heads, n, d, grad=True) for heads in (h, h // 4, h // 4)]

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return Step(forward, qkv, qkv)


@group.job
def grad_flex_window(full: bool) -> Step:
    """On a CPU, PyTorch refuses FlexAttention's gradient, so the small form takes none."""
    b, h, n, d = (2, 16, 4096, 128) if full else (1, 2, 256, 16)
    qkv = [randn(full, b, h, n, d, grad=full) for _ in range(3)]

    def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < n // 4)

    def capped(score: Tensor, *place: Tensor) -> Tensor:
        return 30 * torch.tanh(score / 30)

    mask = create_block_mask(in_window, None, None, n, n, qkv[0].device)
    return Step(lambda q, k, v: flex_attention(q, k, v, capped, mask), qkv, qkv if full else ())


@group.job
def grad_linear_cross_entropy(full: bool) -> Step:
    tokens, width, words = (8192, 2048, 128256) if full else (30, 16, 500)
    x = randn(full, tokens, width, grad=True)
    w = (randn(full, words, width) / width**0.5).requires_grad_()
    labels = torch.randint(words, (tokens,))
    return Step(lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y), [x, w, labels], [x, w])


@group.job
def grad_layer_norm(full: bool) -> Step:
    rows, width = (32768, 2048) if full else (30, 16)
    args = [randn(full, *shape, grad=True) for shape in ((rows, width), (width,), (width,))]
    return Step(lambda x, w, b: F.layer_norm(x, (width,), w, b), args, args)


@group.job
def grad_swiglu(full: bool) -> Step:
    rows, width, inner = (8192, 2048, 8192) if full else (30, 16, 32)
    shapes = (width, inner), (width, inner), (inner, width)
    gate, up, down = (nn.Linear(*shape, bias=False, dtype=float_type(full)) for shape in shapes)
    x = randn(full, rows, width, grad=True)
    return Step(
        lambda x: down(F.silu(gate(x)) * up(x)), [x], [x, gate.weight, up.weight, down.weight]
    )


@group.job
def grad_conv_batch_norm(full: bool) -> Step:
    c, shape = (128, (64, 128, 28, 28)) if full else (8, (2, 8, 9, 9))
    block = nn.Sequential(nn.Conv2d(c, c, 3, padding=1, bias=False), nn.BatchNorm2d(c), nn.ReLU())
    block.to(float_type(full), memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = randn(full, *shape).to(memory_format=torch.channels_last).requires_grad_()
    return Step(block, [x], [x, *block.parameters()])


@group.job
def adamw_step(full: bool) -> Step:
    layer = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (768, 3072)]
    shapes = layer * 12 if full else [(5, 3), (5,)]
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, foreach=True, capturable=full)

    def step() -> Tensor:
        optimizer.step()
        return weights[1].detach()

    return Step(step, [], varies=True)
