"""Leaves a sort or a top-k to ATen where that is expected to be faster."""

from __future__ import annotations

import math

import torch

from einsmith.ir.expr import Size, product
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, require
from einsmith.ops.builder import Builder
from einsmith.ops.ranking import Costs
from einsmith.ops.selection import selection_for
from einsmith.ops.views import dimension, replaced

_CPU_ALLOWANCE, _GPU_ALLOWANCE = 100e-6, 10e-6
"""For the cut that a call of ATen makes in a graph, and the error in the smallest estimates."""
_FITTED_THREADS = 2
_ONE_BLOCK = 32, 128, 1024, 2048, 4096
"""The lengths that ATen pads a row to, where it sorts that within one block."""


def require_no_slower(b: Builder, x: Array, dim: int, count: Size | None = None) -> None:
    """Without `count`, for a whole sort."""
    dim = dimension(dim, x.ndim)
    if not x.ndim or not hint(x.numel) or b.device not in ("cpu", "cuda"):
        return
    rows, length = hint(product(replaced(x.shape, dim))), hint(x.shape[dim])
    costs = Costs.of(b.device, rows, x.dtype.bits, b.size_dynamic)
    wanted = x.shape[dim] if count is None else count
    ours = costs.seconds(selection_for(b, x, dim, wanted, costs).work)
    kept = None if count is None else max(hint(count), 1)
    if b.device == "cpu":
        theirs = _on_cpu(rows, length, kept) + _CPU_ALLOWANCE
    else:
        theirs = _on_gpu(rows, length, kept) * (0.4 + 0.15 * x.dtype.itemsize) + _GPU_ALLOWANCE
    require(ours <= theirs, "ATen is faster at these sizes")


def _on_cpu(rows: int, length: int, count: int | None) -> float:
    """A comparison sort or a heap for each row, which only one thread works on."""
    each = 4.5e-9 * length * math.log2(length + 1) + 25e-9 * min(length, 8)
    if count is not None:
        each = min(each, 2.5e-9 * length + 45e-9 * count * math.log2(count + 1))
    return each * max(rows, torch.get_num_threads()) / _FITTED_THREADS


def _on_gpu(rows: int, length: int, count: int | None) -> float:
    """For 32 bits, on an H200. A top-k is a radix selection, and then a sort of what it keeps."""
    if count is not None:
        selecting = min(10e-6 + 5e-9 * length, 50e-6) + rows * (6e-9 + 13e-12 * length)
        return selecting + 0.7 * _on_gpu(rows, count, None)
    if length > _ONE_BLOCK[-1]:
        return 48e-6 + 68e-12 * rows * length
    padded = next(each for each in _ONE_BLOCK if length <= each)
    return (6e-6 if padded <= 128 else 23e-6) + 25e-12 * rows * padded
