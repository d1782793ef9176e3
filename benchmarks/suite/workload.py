"""A row of the suite, and the scale that it is made at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

Spec = tuple[str, tuple[int, ...]]
Peer = Callable[..., torch.Tensor]
Choice = TypeVar("Choice")

SCALES = ("gpu", "cpu", "small")


@dataclass(frozen=True)
class Scale:
    name: str
    bf16: str
    fp16: str
    fp32: str
    """The types that stand for bfloat16, float16 and float32."""

    @staticmethod
    def named(name: str, dtype: str | None) -> Scale:
        if dtype is None and name == "gpu":
            return Scale(name, "bfloat16", "float16", "float32")
        narrow = dtype or "float32"
        return Scale(name, narrow, narrow, "float64" if dtype == "float64" else "float32")

    def pick(self, gpu: Choice, cpu: Choice, small: Choice) -> Choice:
        return (gpu, cpu, small)[SCALES.index(self.name)]


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    program: str
    inputs: dict[str, Spec]
    peer: Peer
    """Takes the inputs in the order that they are listed."""
    index_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    wide_peer: Peer | None = None
    """The same function for float64 operands, where `peer` takes none."""
    numpy_peer: Callable[..., object] | None = None
    """For plain matrix products, where NumPy competes on a CPU."""

    def sample(self, device: str) -> list[torch.Tensor]:
        return [self._sample(name, *spec, device) for name, spec in self.inputs.items()]

    def _sample(self, name: str, dtype: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
        kind = getattr(torch, dtype)
        if kind.is_floating_point:
            return torch.randn(shape, device=device).to(kind)
        low, high = self.index_ranges.get(name, (-8, 8))
        return torch.randint(low, high, shape, device=device).to(kind)
