"""Random losses and attention, whose rewritten joint graphs run in ATen, in float64.

`python -m tests.torch.compile.joint_graphs 0 300` checks a range of seeds. Sizes are often equal,
so that a rewrite which tells dimensions apart by their sizes goes wrong.
"""

import math
import random
import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from einsmith.torch.compile import chunked_loss
from einsmith.torch.compile.entry import decompositions
from einsmith.torch.compile.softmax_spellings import restate_softmaxes
from einsmith.torch.compile.training import partition

_STEPS = [
    lambda z, t: z * t[0],
    lambda z, t: z + t[: z.shape[-1]],
    lambda z, t: z * t[: z.shape[-2], None],
    lambda z, t: z + t[: z.shape[0], None, None],
    lambda z, t: z + t[: z.shape[-1]].detach(),
    lambda z, t: z * t[: z.shape[-2], None].detach(),
    lambda z, t: 3 * torch.tanh(z / 3),
    lambda z, t: z.masked_fill(torch.arange(z.shape[-1]) % 3 == 1, -50.0),
    lambda z, t: z - z.mean(-1, keepdim=True),
    lambda z, t: z / (1 + z.square().sum(-1, keepdim=True)).sqrt(),
    lambda z, t: z - z.amax(-1, keepdim=True),
    lambda z, t: z.log_softmax(-1),
    lambda z, t: z.softmax(-1) * 9,
    lambda z, t: z.flatten(0, 1).clone().view(z.shape),
    lambda z, t: F.silu(z),
]
_MIXING = [
    lambda z, t: z.flip(1),
    lambda z, t: z.log_softmax(-2),
    lambda z, t: z - z.sum(-2, keepdim=True),
    lambda z, t: z.mT.reshape(z.shape),
    lambda z, t: z - z.mean(),
    lambda z, t: z * z.mean(-1).unsqueeze(-2).mean(-1, keepdim=True),
    lambda z, t: z.reshape(z.shape[0], z.shape[2], -1).softmax(-1).reshape(z.shape),
    lambda z, t: z + z.mT if z.shape[-1] == z.shape[-2] else z,
    lambda z, t: z + z.sum(-1).unsqueeze(-2) if z.shape[-1] == z.shape[-2] else z,
]


def _entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


_LOSSES = [
    lambda z, y, t: _entropy(z, y, ignore_index=1),
    lambda z, y, t: _entropy(z, y, label_smoothing=0.1, reduction="sum") * t[1],
    lambda z, y, t: _entropy(z[:, 1:], y[:, :-1]),
    lambda z, y, t: _entropy(z[1:], y[1:]) + _entropy(z[:, :-1], y[:, 1:]),
    lambda z, y, t: _entropy(z[:, :-1], y[:, 1:]) + z.logsumexp(-1).square().mean(),
    lambda z, y, t: (_entropy(z, y, reduction="none").view_as(y) * t[: y.shape[1]]).sum(),
    lambda z, y, t: torch.stack([_entropy(z, y), z.square().mean()]),
    lambda z, y, t: _entropy(z, y).log() * z.sigmoid().mean(),
    lambda z, y, t: z.log_softmax(-1).gather(-1, y[..., None]).mean().square(),
    lambda z, y, t: _entropy(z, y) + (z.argmax(-1) == y).double().mean(),
    lambda z, y, t: z.sum((0, 1)).sin().sum(),
]
_WEIGHTS = [
    lambda s: s.softmax(-1),
    lambda s: s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), -math.inf).softmax(-1),
    lambda s: torch.cat([s, s[..., :1].cos()], -1).softmax(-1)[..., :-1],
    lambda s: (s - s.max(-1, keepdim=True)[0]).softmax(-1),
    lambda s: s.sigmoid(),
]


def draw(seed):
    """A function and its arguments."""
    rng = random.Random(seed)
    batch, length, depth = rng.choice([2, 4]), rng.choice([4, 8, 16]), rng.choice([1, 2])
    width = rng.choice([length, batch * length, 19]) if seed % 2 else rng.choice([length, 19])
    steps = [
        rng.choice(_MIXING if rng.random() < 0.12 else _STEPS) for _ in range(rng.randrange(3))
    ]
    later = [rng.choice(_STEPS + _MIXING) for _ in range(rng.randrange(2))]
    loss, weights, is_tied = rng.choice(_LOSSES), rng.choice(_WEIGHTS), rng.random() < 0.2

    def applied(steps, z, t):
        for step in steps:
            z = step(z, t)
        return z

    def head(x, w, t, y):
        x = x + F.embedding(y, w) if is_tied else x
        return loss(applied(steps, F.linear(x, w), t), y, t)

    def attention(q, k, t, v):
        return applied(later, weights(applied(steps, q @ k.mT, t)), t) @ v

    shapes = [(batch, length, depth), (width, depth) if seed % 2 else (batch, width, depth), (64,)]
    floats = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    last = torch.randint(width, (batch, length)) if seed % 2 else torch.randn_like(floats[1])
    trained = [rng.random() < 0.8 for _ in range(3)]
    floats = [
        x.requires_grad_(is_on or not any(trained[:2]))
        for x, is_on in zip(floats, trained, strict=True)
    ]
    function = head if seed % 2 else attention
    if rng.random() < 0.1:
        return lambda *given: checkpoint(function, *given, use_reentrant=False), [*floats, last]
    return function, [*floats, last]


def check_joint_graph(seed):
    """Gives whether a loss was run by chunks."""
    torch.manual_seed(seed)
    torch.compiler.reset()
    (function, arguments), targets = draw(seed), set()

    def in_aten(module, _):
        targets.update(node.target for node in module.graph.nodes)
        module.recompile()
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        restate_softmaxes(module.graph)
        module.recompile()
        options = {"partition_fn": partition, "decompositions": decompositions()}
        return aot_autograd(fw_compiler=in_aten, **options)(module, inputs)

    def step(function):
        result, trained = function(*arguments), [x for x in arguments if x.requires_grad]
        grads = torch.autograd.grad(result, trained, result.detach().cos(), materialize_grads=True)
        return [result, *grads]

    budget = (1, 1, 1, 1, 0.5, 0, 1)[seed % 7]
    with (
        patch.multiple(chunked_loss, _LEAST_BYTES=0, _LEAST_ROWS=2),
        torch._functorch.config.patch(activation_memory_budget=budget),
    ):
        results = step(torch.compile(function, backend=backend, dynamic=seed % 10 == 3))
    torch.testing.assert_close(results, step(function), rtol=1e-9, atol=1e-9, equal_nan=True)
    return chunked_loss.barrier in targets


if __name__ == "__main__":
    chunked = 0
    for each in range(*map(int, sys.argv[1:])):
        try:
            chunked += check_joint_graph(each)
        except Exception as error:
            print(each, " ".join(repr(error).split())[:300], flush=True)
    print(chunked, "losses ran by chunks")
