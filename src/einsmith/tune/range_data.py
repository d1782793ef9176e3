"""Ends for ranges from data, where a tuning has only shapes: valid, disjoint and fairly even."""

from __future__ import annotations

import numpy as np

from einsmith.ir.expr import Apply, Expr, Read, Tensor, as_expr
from einsmith.ir.program import Program
from einsmith.ir.ragged import LONGEST_RANGE, AxisRange, ranges_in
from einsmith.ir.walk import find, hint
from einsmith.tune.buffers import Array

_EVENNESS = 4.0


def range_ends(tensor: Tensor, program: Program, random: np.random.Generator) -> Array | None:
    """Values for a tensor that the ends of a range read; None for any other."""
    for statement in program.statements:
        for each in ranges_in(find(Apply, *statement.expressions)):
            if _reads(tensor, each.start) or _reads(tensor, each.stop):
                shape = tuple(map(hint, tensor.shape))
                values = _ends(tensor, each, each.usual_length(statement.value), random)
                return np.broadcast_to(np.minimum(values, tensor.dtype.limits[1]), shape)
    return None


def _reads(tensor: Tensor, end: Expr) -> bool:
    return any(read.tensor.name == tensor.name for read in find(Read, end))


def _ends(tensor: Tensor, along: AxisRange, usual: int, random: np.random.Generator) -> Array:
    count, extent = hint(tensor.shape[-1]) if tensor.shape else 1, hint(along.axis.extent)
    shape = (count,) * bool(tensor.shape)
    if _reads(tensor, along.start) and _reads(tensor, along.stop) and along.cuts_in_order:
        room = usual * count if extent == LONGEST_RANGE else extent
        sizes = random.dirichlet(np.full(count, _EVENNESS)) * room if count else np.zeros(0)
        return np.asarray(np.minimum(np.ceil(sizes.cumsum()), room), np.int64)
    # Separate tensors must agree, so each range gets the same share.
    each = min(usual, extent // max(count, 1))
    starts = (np.arange(count) * each).reshape(shape)
    if _reads(tensor, along.start):
        return starts
    if along.start.is_index:
        return np.full(shape, usual)
    gap = as_expr(along.stop - along.start)
    is_count = not any(_reads(read.tensor, gap) for read in find(Read, along.start))
    return np.asarray(np.full(shape, each) + (0 if is_count else starts))
