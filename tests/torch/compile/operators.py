"""Calls on an image and a filter, to be traced with symbolic sizes."""

import torch
import torch.nn.functional as F


def with_gradient(call):
    def function(x, w):
        x, w = (each.detach().requires_grad_() for each in (x, w))
        y = call(x, w)
        if not y.requires_grad:
            return [y]
        grads = torch.autograd.grad(y, (x, w), y.detach().cos(), allow_unused=True)
        return [y.detach(), *(each for each in grads if each is not None)]

    return function


def _places(x, dim):
    return torch.arange(x.shape[dim]).flip(0) // 2


def _scattered(x, w):
    return x.scatter_add(3, _places(x, 3).expand_as(x), x * 2)


def _put(x, w):
    return x.index_put((_places(x, 0),), x.sin(), accumulate=True)


OPERATORS = {
    "conv": lambda x, w: F.conv2d(x, w, w[0, :, 0, 0], 2, 1),
    "conv_grouped": lambda x, w: F.conv2d(x, w[:, :2], None, 1, 2, 2, 2),
    "conv_transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
    "max_pool": lambda x, w: F.max_pool2d(x, 3, 2, 1),
    "max_pool_ceil": lambda x, w: F.max_pool2d(x, 2, 2, ceil_mode=True),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_pool": lambda x, w: F.adaptive_avg_pool2d(x, (3, 2)),
    "nearest": lambda x, w: F.interpolate(x, scale_factor=2.0),
    "bilinear": lambda x, w: F.interpolate(x, (5, 11), mode="bilinear"),
    "reflect": lambda x, w: F.pad(x, (2, 1, 1, 2), "reflect"),
    "replicate": lambda x, w: F.pad(x, (2, 1, 1, 2), "replicate"),
    "pad": lambda x, w: F.pad(x, (2, -1, 0, x.shape[0]), value=2.0),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w[0, :, 0, 0], training=True),
    "group_norm": lambda x, w: F.group_norm(x, 2, w[0, :, 0, 0], w[1, :, 0, 0]),
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[2:]),
    "rms_norm": lambda x, w: F.rms_norm(x, x.shape[3:]),
    "normalize": lambda x, w: F.normalize(x, dim=2),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True),
    "attention_masked": lambda x, w: F.scaled_dot_product_attention(
        x, x, x, x[..., :1].detach().mT > -9
    ),
    "einsum": lambda x, w: torch.einsum("nchw,nchv->nwv", x, x.cos()),
    "cross_entropy": lambda x, w: F.cross_entropy(x.flatten(0, 2), x.flatten(0, 2).argmin(1)),
    "mse": lambda x, w: F.mse_loss(x, x.flip(3)),
    "variance": lambda x, w: x.var((0, 3)) + x.std(),
    "logsumexp": lambda x, w: x.logsumexp(2),
    "maximum": lambda x, w: x.max(3).values,
    "cumsum": lambda x, w: x.cumsum(2),
    "embedding": lambda x, w: F.embedding(_places(x, 3), x[0, 0].T),
    "gather": lambda x, w: x.gather(3, _places(x, 3).expand_as(x)),
    "index": lambda x, w: x[:, :, -1 - _places(x, 2)],
    "index_select": lambda x, w: x.index_select(2, _places(x, 2)),
    "scatter": _scattered,
    "index_put": _put,
    "roll": lambda x, w: x.roll((2, -3), (2, 3)),
    "repeat": lambda x, w: x.repeat(1, 2, 1, 3),
    "interleave": lambda x, w: x.repeat_interleave(2, 2),
    "stack": lambda x, w: torch.stack([x, x * 2], 2),
    "cat": lambda x, w: torch.cat([x[:, :, 1:], x, x[:, :, -2:]], 2),
    "slices": lambda x, w: x[:, 1:, ::2, 1:-1:2] * 2,
    "select": lambda x, w: x[-1, :, -2] * 2,
    "triu": lambda x, w: x.triu(1) + x.tril(x.shape[0] - 4),
    "diagonal": lambda x, w: torch.diag_embed(x.diagonal(0, 2, 3)),
    "unfold": lambda x, w: F.unfold(x, 3, stride=2),
    "shuffle": lambda x, w: F.pixel_shuffle(x, 2),
    "glu": lambda x, w: F.glu(x, 1),
    "constructors": lambda x, w: torch.eye(*x.shape[2:]) + torch.ones_like(x),
    "full": lambda x, w: torch.full(x.shape[2:], x.shape[0]) + torch.arange(3, x.shape[3] + 3),
    "sizes": lambda x, w: (x * x.shape[2]).clamp(max=x.shape[3]) / x.shape[2] ** 0.5,
    "bucketize": lambda x, w: torch.bucketize(x, torch.arange(x.shape[3] * 3) / 9 - 2),
}
