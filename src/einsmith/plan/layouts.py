"""Layout propagation: a stored intermediate is contiguous along the same axis as its sources.

    t[N, C, H, W] = max(x[N, C, H, W], 0), x channels-last   ->   t is channels-last too

Otherwise the kernel that writes it and those that read it would each transpose.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from einsmith.ir.expr import Axis, Read, Tensor
from einsmith.ir.program import Statement

_LEAST_RANK = 3
"""A matrix that is stored transposed has mostly been transposed for its reader's sake."""


def contiguous_dimensions(statements: Iterable[Statement], free: set[str]) -> dict[str, int]:
    """For each tensor in `free` whose sources agree on one, the dimension to put innermost."""
    found: dict[str, int] = {}
    for statement in statements:
        if statement.tensor.name in free and len(statement.axes) >= _LEAST_RANK:
            axes = frozenset(axis for axis in statement.axes if axis.extent != 1)
            whole = (read for read in statement.reads if axes <= read.free)
            votes = {axis for read in whole for axis in _contiguous_axes(read, found, free)}
            if len(votes) == 1 and votes <= axes:
                found[statement.tensor.name] = statement.axes.index(votes.pop())
    return found


def _contiguous_axes(read: Read, found: Mapping[str, int], free: set[str]) -> frozenset[Axis]:
    tensor = read.tensor
    if tensor.name in free:
        dimensions = [found[tensor.name]] if tensor.name in found else []
    else:
        dimensions = [at for at, stride in enumerate(tensor.strides) if stride == 1]
    return frozenset().union(*(read.indices[at].free for at in dimensions))


def with_innermost(tensor: Tensor, dimension: int) -> Tensor:
    """Dense, with the other dimensions in their order."""
    if all(size == 1 for size in tensor.shape[dimension + 1 :]):
        return tensor
    order = sorted(range(len(tensor.shape)), key=lambda at: at == dimension)
    moved = Tensor.dense(tensor.name, tensor.dtype, tuple(tensor.shape[at] for at in order))
    return replace(tensor, strides=tuple(moved.strides[order.index(at)] for at in sorted(order)))
