"""A row of the gallery. Every other module of this folder lists some in `ROWS`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Calls:
    """Two calls on the same data. Each gives an array, or a tuple of them."""

    ours: Callable[[], Any]
    peer: Callable[[], Any]
    peer_name: str
    sizes: str
    tolerance: float = 1e-4
    """Of the difference between their results, as a share of the norm."""
    is_captured: bool = True
    """Whether a CUDA graph can hold the peer. If not, both are timed on the stream."""

    def difference(self) -> float:
        pairs = zip(_tensors(self.ours()), _tensors(self.peer()), strict=True)
        return max(float((a - b.to(a.device)).norm() / b.norm()) for a, b in pairs)


@dataclass(frozen=True)
class GalleryRow:
    name: str
    calls: Callable[[str, bool], Calls]
    """From PyTorch's device type, and whether to use the small sizes of a test."""
    devices: tuple[str, ...] = ("cuda", "cpu")


def rows() -> list[GalleryRow]:
    names = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (import_module(f"{__package__}.{name}") for name in names if name[0] != "_")
    return [row for module in modules for row in getattr(module, "ROWS", ())]


def _tensors(result: Any) -> list[torch.Tensor]:
    parts = result if isinstance(result, tuple | list) else [result]
    own = (torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in parts)
    return [each.detach().double() for each in own]
