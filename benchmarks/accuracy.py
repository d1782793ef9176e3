"""Whether a result is right, against the peer run in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks.suite.workload import Workload
from einsmith.ir.expr import Combine
from einsmith.ir.program import Program
from einsmith.ir.walk import hint

_OUTLIER = 4
"""One element may be this many times further off than the whole may."""


@dataclass(frozen=True)
class Accuracy:
    error: float
    """The norm of the difference over the norm of the exact result."""
    worst: float
    """The largest difference, over its element's size plus the root mean square."""
    limit: float

    @property
    def is_right(self) -> bool:
        return self.error <= self.limit and self.worst <= _OUTLIER * self.limit


def exact_result(row: Workload, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    with torch.backends.cudnn.flags(enabled=False):
        return (row.wide_peer or row.peer)(*wide).double()


def accuracy(result: torch.Tensor, exact: torch.Tensor, program: Program) -> Accuracy:
    """A result that its type can hold exactly, as a copy, a maximum or an integer, must be exact.

    Otherwise each statement, and the store, may round once to the result's type, and a sum of n
    terms may drift by the square root of n roundings in the type that it accumulates in.
    """
    if result.shape != exact.shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, not {tuple(exact.shape)}")
    limit = 0.0
    if result.dtype == torch.float64 or not torch.equal(exact.to(result.dtype).double(), exact):
        sums = [each for each in program.statements if each.combine is Combine.SUM]
        drift = sum(math.prod(hint(axis.extent) for axis in each.reduced) ** 0.5 for each in sums)
        accumulator = torch.promote_types(result.dtype, torch.float32)
        limit = (len(program.statements) + 1) * _rounding(result.dtype)
        limit += drift * _rounding(accumulator)
    difference = (result.double() - exact).abs_()
    size = exact.norm().item() or 1.0
    error = difference.norm().item() / size
    worst = difference.div_(exact.abs().add_(size / math.sqrt(exact.numel()))).max().item()
    return Accuracy(error, worst, limit)


def _rounding(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2
