"""The CPU emitter's schedule options."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from einsmith.lower.schedule import Schedule, size_problem


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    has_local_memory: ClassVar[bool] = True

    stages: int = 1
    """How many iterations ahead gathered rows are prefetched, or lines ahead interleaved ones."""
    micro: tuple[int, ...] = ()
    """A product's register tile: rows, and vectors in each."""
    direct: bool = False
    """Whether a product reads its right operand where it lies, if its layout allows that."""
    threaded: bool = True
    """Whether the blocks are shared among threads."""
    panel: tuple[int, ...] = ()
    """Of an operand that is packed ahead: a panel's columns, and the terms in each of its words."""
    winograd: int = 0
    """The side of a convolution's patches of results, if it runs by Winograd's transforms."""
    band: int = 0
    """With `bundled`, the rows that a block makes of the window that slides over its product."""

    @property
    def band_rows(self) -> int:
        return self.band

    @property
    def panel_shape(self) -> tuple[int, ...]:
        return self.panel

    @property
    def winograd_side(self) -> int:
        return self.winograd

    @property
    def structure(self) -> Hashable:
        return super().structure, self.winograd

    @property
    def has_dense_copies(self) -> bool:
        return self.direct

    def option_problem(self) -> str:
        if self.winograd and self.m % (self.micro or (6,))[0]:
            return "`winograd` takes whole register tiles"
        return size_problem(self.stages, *self.micro, *self.panel)
