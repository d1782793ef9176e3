"""Tile coordinates and loop bounds from data: what a whole tile shares is read once, and named.

    x[start[G] + K] if start[G] + K < stop[G]
    ->   s = start[G];  e = stop[G];  for K_step < ceil((e - s) / 64): x[s + K] if s + K < e

A named value is an axis, so what is built on it is index arithmetic again, with known bounds.
"""

from __future__ import annotations

from einsmith.ir.build import all_of, cast, maximum, minimum, select
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Const, Expr, Fold, Read, Size, as_expr, ceil_div
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find, substitute, walk
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Load, dims_of
from einsmith.plan.data_bounds import DataBounds

_LARGEST = 2**30


def with_tile_scalars(builder: KernelBuilder, grid: IndexEnv) -> IndexEnv:
    """`grid`, and a name for each small count or index that its axes alone read from data."""

    def is_scalar(node: Expr) -> bool:
        is_sum = isinstance(node, Apply) and node.name in ("add", "mul")
        if node.dtype is not INT64 or node.is_index or is_sum or find(Fold, node):
            return False
        low, high = bounds(node)
        return bool(node.free) and node.free <= grid.values.keys() and 0 <= low <= high <= _LARGEST

    values = dict(grid.values)
    for node in filter(is_scalar, walk(*builder.group.expressions, stop=is_scalar)):
        name = next((read.tensor.name for read in find(Read, node)), "scalar")
        values[node] = builder.bind(f"{name}_value", builder.value(node, grid), bounds(node)[1] + 1)
    return IndexEnv(values, grid.valid)


def steps_within(builder: KernelBuilder, ends: DataBounds, depth: Span, grid: IndexEnv) -> Size:
    """How many tiles of `depth` the block takes."""
    count = depth.count
    if ends.stop is not None:
        count = minimum(ceil_div(maximum(ends.stop, 0), depth.size), count)
    value = builder.value(select(all_of(ends.gates), count, 0), grid)
    return builder.bind("steps", value, bounds(value)[1] + 1)


def filled(builder: KernelBuilder, span: Span, stop: Expr | None, at: IndexEnv) -> Size:
    """How far along its dim the tile `at` has points before `stop`."""
    if stop is None or span.dim is None:
        return at.filled
    left = builder.value(as_expr(stop - span.axes[0]), at)
    if not left.is_index:
        return at.filled
    return minimum(maximum(substitute(left, {span.dim: 0}), 0), at.filled)


def masked_load(value: Expr) -> Expr:
    """`select(condition, load, 0)` as one load, where the condition spans no more than the load."""
    match value:
        case Apply(
            "select", (condition, Apply("cast", (Load() as load,)) | (Load() as load), zero)
        ):
            is_zero = isinstance(zero, Const) and zero.value == load.other.value == 0
            if is_zero and condition.is_index and dims_of(condition) <= dims_of(load):
                merged = Load(load.tensor, load.indices, all_of([load.mask, condition]), load.other)
                return merged if merged.dtype is value.dtype else cast(merged, value.dtype)
    return value
