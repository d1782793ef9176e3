"""Weight-only quantisation, written in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GROUP = 128


def quantise(module: nn.Module, layer: Callable[[nn.Linear], nn.Module]) -> None:
    """Replaces each linear layer in the module, of which none may have a bias."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, layer(child))


class Int8Linear(nn.Module):
    """With a scale for each output."""

    scale: Tensor
    codes: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scale = weight.abs().amax(1) / 127
        codes = (weight / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        self.register_buffer("scale", scale)
        self.register_buffer("codes", codes)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """With two weights in each byte, and a scale for each group of up to 128."""

    scale: Tensor
    codes: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        size = math.gcd(linear.in_features, _GROUP)
        groups = linear.weight.detach().view(linear.out_features, -1, size)
        scale = groups.abs().amax(2, keepdim=True) / 7
        codes = ((groups / scale).round().clamp(-8, 7) + 8).to(torch.uint8)
        self.register_buffer("scale", scale)
        self.register_buffer("codes", codes[..., ::2] | codes[..., 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1))
