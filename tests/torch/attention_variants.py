"""Attention as users vary it: each as an op's text, and in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

PRODUCT = "d[H, I, J] +=! q[H, I, D] * k[H, J, D]"
SOFTMAX = """
top[H, I] >=! s[H, I, J]
e[H, I, J] = exp(s[H, I, J] - top[H, I])
z[H, I] +=! e[H, I, J]
o[H, I, E] +=! e[H, I, J] / z[H, I] * v[H, J, E]
"""


@dataclass
class Variant:
    text: str
    weights: Callable
    """From the products, the queries' and keys' positions, and the further arguments."""
    extra: dict[str, Callable] = field(default_factory=dict)
    """Makes each further argument, from the number of heads and the length."""

    def arguments(self, heads, length, depth, dtype, device="cpu"):
        torch.manual_seed(0)
        found = {name: torch.randn(heads, length, depth) for name in "qkv"}
        found |= {name: make(heads, length) for name, make in self.extra.items()}
        return {
            name: each.to(device, dtype).requires_grad_()
            if each.is_floating_point()
            else each.to(device)
            for name, each in found.items()
        }

    def exact(self, arguments, seed, rows=1024):
        """The result and the gradients in float64, a few queries at a time."""
        wide = {
            name: each.detach().double().requires_grad_() if each.requires_grad else each
            for name, each in arguments.items()
        }
        q, k, v = (wide[name] for name in "qkv")
        extra, parts = {name: wide[name] for name in self.extra}, []
        places = torch.arange(q.shape[1], device=q.device)
        for i in places.split(rows):
            part = self.weights(q[:, i] @ k.mT, i[:, None], places, **extra) @ v
            part.backward(seed[:, i].double())
            parts.append(part.detach())
        return torch.cat(parts, 1), {n: each.grad for n, each in wide.items() if each.requires_grad}


def softmax(scores, kept):
    return scores.masked_fill(~kept, -math.inf).softmax(-1)


def looked_up(table, places):
    """Plain indexing has a gradient that sorts, and takes minutes on a GPU."""
    return table.index_select(1, places.flatten()).unflatten(1, places.shape)


def with_sinks(d, i, j, sink):
    scores = (d / 8).masked_fill(j > i, -math.inf)
    sinks = sink[:, None, None].expand(-1, len(i), 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


VARIANTS = {
    "capped window": Variant(
        f"""{PRODUCT}
        s[H, I, J] = 3 * tanh(d[H, I, J] / 24) if J <= I and I - J < k.shape[1] // 4 else -inf
        {SOFTMAX}""",
        lambda d, i, j: softmax(3 * torch.tanh(d / 24), (j <= i) & (i - j < len(j) // 4)),
    ),
    "sigmoid": Variant(
        f"""{PRODUCT}
        w[H, I, J] = sigmoid(d[H, I, J] / 8 + shift[H]) if J <= I else 0
        o[H, I, E] +=! w[H, I, J] * v[H, J, E]""",
        lambda d, i, j, shift: torch.sigmoid(d / 8 + shift[:, None, None]) * (j <= i),
        {"shift": lambda heads, n: torch.randn(heads) - math.log(n)},
    ),
    "sinks": Variant(
        f"""{PRODUCT}
        s[H, I, J] = d[H, I, J] / 8 if J <= I else -inf
        top[H, I] >=! s[H, I, J]
        e[H, I, J] = exp(s[H, I, J] - top[H, I])
        z[H, I] +=! e[H, I, J]
        total[H, I] = z[H, I] + exp(sink[H] - top[H, I])
        o[H, I, E] +=! e[H, I, J] / total[H, I] * v[H, J, E]""",
        with_sinks,
        {"sink": lambda heads, n: torch.randn(heads) + 2},
    ),
    "documents": Variant(
        f"""{PRODUCT}
        s[H, I, J] = d[H, I, J] / 8 if J <= I and document[I] == document[J] else -inf
        {SOFTMAX}""",
        lambda d, i, j, document: softmax(d / 8, (j <= i) & (document[i] == document[j])),
        {"document": lambda heads, n: (torch.rand(n) < 8 / n).cumsum(0)},
    ),
    "relative bias": Variant(
        f"""{PRODUCT}
        s[H, I, J] = d[H, I, J] / 8 + table[H, I - J] if J <= I else -inf
        {SOFTMAX}""",
        lambda d, i, j, table: softmax(d / 8 + looked_up(table, (i - j).clamp(min=0)), j <= i),
        {"table": torch.randn},
    ),
    "learnt slopes": Variant(
        f"""{PRODUCT}
        s[H, I, J] = d[H, I, J] / 8 - slope[H] * abs(I - J)
        top[H, I] >=! s[H, I, J]
        e[H, I, J] = exp(s[H, I, J] - top[H, I])
        z[H, I] +=! e[H, I, J]
        sums[H, I, E] +=! e[H, I, J] * v[H, J, E]
        o[H, I, E] = sums[H, I, E] / z[H, I]""",
        lambda d, i, j, slope: (d / 8 - slope[:, None, None] * (i - j).abs()).softmax(-1),
        {"slope": lambda heads, n: torch.rand(heads) / 8},
    ),
}
