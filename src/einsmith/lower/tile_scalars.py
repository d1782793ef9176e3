"""Tile coordinates and loop bounds from data: what a whole tile shares is read once, and named.

    x[start[G] + K] if start[G] + K < stop[G]
    ->   s = start[G];  e = stop[G];  for K_step < ceil((e - s) / 64): x[s + K] if s + K < e

A named value is an axis, so what is built on it is index arithmetic again, with known bounds.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from einsmith.ir.build import all_of, cast, conjuncts, maximum, minimum, select
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Const, Expr, Fold, Read, Size, as_expr, as_size, ceil_div
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find, substitute, walk
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Load, dims_of
from einsmith.plan.algebra import guarded
from einsmith.plan.group import Group, points

_LARGEST = 2**30


@dataclass(frozen=True)
class DataBounds:
    """The guards from data that shorten a product's loop over its depth."""

    gates: tuple[Expr, ...]
    """Each is the same for all the terms of a tile. Where one fails, the loop has no steps."""
    stop: Size | None
    """Where the depth ends."""

    @staticmethod
    def of(group: Group, depth: tuple[Axis, ...], tiled: Collection[Axis]) -> DataBounds:
        first, *rest = (guarded(fold.body, 0)[0] for fold in group.folds)
        guards = [g for g in first if not g.is_index and all(g in other for other in rest)]
        grid = set(group.axes) - set(tiled)
        gates = tuple(guard for guard in guards if guard.free <= grid)
        return DataBounds(gates, _stop(depth, guards, grid))

    def __bool__(self) -> bool:
        return bool(self.gates) or self.stop is not None

    def share_taken(self) -> float:
        """Of the loop's steps, on average. Ranges with a start of their own divide the depth."""
        if not isinstance(self.stop, Expr):
            return 1.0
        has_start = len(find(Read, self.stop)) > 1
        return 1 / points(self.stop.free) if has_start else 1.0

    def steps(self, builder: KernelBuilder, depth: Span, env: IndexEnv) -> Size:
        """How many tiles of `depth` the block takes."""
        count = depth.count
        if self.stop is not None:
            count = minimum(ceil_div(maximum(self.stop, 0), depth.size), count)
        value = builder.value(select(all_of(self.gates), count, 0), env)
        return builder.bind("steps", value, bounds(value)[1] + 1)

    def depth_left(self, builder: KernelBuilder, depth: Span, at: IndexEnv, filled: Size) -> Size:
        """How far along its dim a step has terms."""
        if self.stop is None or depth.dim is None:
            return filled
        left = builder.value(as_expr(self.stop - depth.axes[0]), at)
        return minimum(substitute(left, {depth.dim: 0}), filled) if left.is_index else filled


def _stop(axes: tuple[Axis, ...], guards: list[Expr], grid: set[Axis]) -> Size | None:
    """Where the first of the guards that bounds a lone axis ends it."""
    for guard in guards if len(axes) == 1 else ():
        if (stop := limit_of(guard, axes[0])) is not None and stop.free <= grid:
            return as_size(stop)
    return None


def limit_of(condition: Expr, index: Expr) -> Expr | None:
    """The value for which the condition says `index < value`. It may depend on `index` still."""
    match condition:
        case Apply(("lt" | "le") as order, (left, right)) if left.dtype is INT64:
            limit = Linear.of(right) - Linear.of(left) + Linear.of(index) + int(order == "le")
            return limit.expr() if limit.never_wraps() else None
    return None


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


def filled(builder: KernelBuilder, span: Span, tile: Size, grid: IndexEnv) -> Size:
    """How far along its dim a tile has points that are stored."""
    first, *rest = (conjuncts(write.guard) for write in builder.group.writes)
    guards = [g for g in first if not g.is_index and all(g in other for other in rest)]
    axes = {axis for axis in grid.values if isinstance(axis, Axis)}
    whole, stop = span.env(tile).filled, _stop(span.axes, guards, axes)
    if not isinstance(stop, Expr) or not (named := builder.value(stop, grid)).is_index:
        return whole
    return minimum(maximum(named - tile * span.size, 0), whole)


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
