"""Random graphs with their gradients, on inputs that are views, through both doors."""

import random
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F

import einsmith.torch
from tests.torch.compile.graphs import BINARY, UNARY, assert_accurate, draw_graph, inputs
from tests.torch.compile.support import compiled


def _scaled_in_part(x):
    y = x * 2
    y[..., ::2].mul_(0.25)
    return y


def _added_through_a_view(x, y):
    total = x.clone()
    total.transpose(0, -1)[1:].add_(y.transpose(0, -1)[1:])
    return total


def _places(x):
    return torch.arange(x.shape[-1]).flip(0) // 2


_UNARY = [
    *UNARY,
    _scaled_in_part,
    F.gelu,
    lambda x: F.dropout(x[1:], training=False),
    lambda x: x.roll(1, -1),
    lambda x: x.repeat(*[1] * (x.ndim - 1), 2),
    lambda x: x.tril(),
    lambda x: x.logsumexp(0),
    lambda x: x.log_softmax(1),
    lambda x: x.var(-1, correction=0),
    lambda x: x.index_select(-1, _places(x)),
    lambda x: x.gather(-1, _places(x).expand_as(x)),
    lambda x: F.pad(x, (1, 2), "reflect"),
    lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
]
_BINARY = [
    *BINARY,
    _added_through_a_view,
    lambda x, y: x / (y.square() + 1),
    lambda x, y: torch.stack([x, y], 1),
    lambda x, y: x.index_add(-1, _places(x), y),
    lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=True),
]
_LAYOUTS = [
    lambda x: x,
    lambda x: torch.cat([x, x])[len(x) :],
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
]


def _with_gradients(function):
    def step(*values):
        leaves = [each.detach().requires_grad_() for each in values]
        results = function(*leaves)
        grads = torch.autograd.grad(
            results, leaves, [each.detach().cos() for each in results], materialize_grads=True
        )
        # As one tensor, since a gradient that is truly zero holds only the others' roundings.
        return [*(each.detach() for each in results), torch.cat([g.flatten() for g in grads])]

    return step


def check_random_training(seed, door, length=10):
    """Odd seeds run at a second batch size, which `torch.compile` takes as symbolic."""
    torch.manual_seed(seed)
    graph = draw_graph(seed, length, _UNARY, _BINARY)
    layouts = random.Random(seed).choices(_LAYOUTS, k=len(inputs(1)))

    def function(*values):
        # PyTorch traces a wrong gradient for a returned `unfold`, so no view is returned.
        return [each * 2 for each in graph(*values)]

    if door == "compile":
        ours, counts = compiled(function, dynamic=bool(seed % 2))
        entered = partial(nullcontext, counts)
    else:
        ours, entered = function, einsmith.torch.use
    for batch in (3, 7)[: 1 + seed % 2]:
        values = [lay(each) for lay, each in zip(layouts, inputs(batch), strict=True)]
        with entered() as counts:
            results = _with_gradients(ours)(*values)
        assert counts.served.total() > 0
        assert_accurate(results, _with_gradients(function), values)
