"""Loop bounds from guards: a guard that is the same for a whole tile shortens a product's loop.

    for R < 2: if R * 2 + phase < 3: ...   ->   for R < 2 - phase: ...

The phases of a transposed convolution have different numbers of taps, and the rows of a ragged
sum different lengths.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from einsmith.ir.build import maximum, minimum
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Fold, Size, as_expr
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find, hint, substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv, ReductionNest
from einsmith.plan.algebra import guarded
from einsmith.plan.group import Group, points

_MOST_SAMPLES = 64


@dataclass(frozen=True)
class LoopBound:
    axis: Axis
    stop: Size
    guard: Expr
    """It holds at every step before `stop`, and at none after."""


def loop_bounds(
    group: Group, looped: Iterable[Axis], tiled: Iterable[Axis], from_data: bool = False
) -> list[LoopBound]:
    """For the `looped` axes that every fold guards, by the axes of the grid alone.

    With `from_data`, only the guards that read a tensor count, as a length does.
    """
    first, *rest = (guarded(fold.body, 0)[0] for fold in group.folds)
    common = (each for each in first if all(each in other for other in rest))
    guards = [each for each in common if each.is_index != from_data and not find(Fold, each)]
    grid = set(group.axes) - set(tiled)
    found: list[LoopBound] = []
    for axis in looped:
        own = (_bound(axis, guard) for guard in guards if guard.free - {axis} <= grid)
        found += itertools.islice(filter(None, own), 1)
    return found


def ended_by_lengths(
    builder: KernelBuilder, nest: ReductionNest, tiled: Iterable[Axis], others: IndexEnv
) -> ReductionNest:
    """The loop of plain sums, ending at a length from data that holds for the whole tile."""
    group = builder.group
    are_sums = {fold.combine for fold in group.folds} == {Combine.SUM}
    if not (are_sums and group.is_single_pass and len(nest.looped) == 1) or group.partials:
        return nest
    stops = {}
    for each in loop_bounds(group, nest.looped, tiled, from_data=True):
        stop = builder.value(as_expr(each.stop), others)
        stops[each.axis] = builder.bind("stop", stop, each.axis.extent + 1)
    return replace(nest, stops=stops)


def _bound(axis: Axis, guard: Expr) -> LoopBound | None:
    match guard:
        case Apply(("lt" | "le") as order, (left, right)) if left.dtype is INT64:
            slack = Linear.of(right) - Linear.of(left) + -(order == "lt")
            step = slack.terms.get(axis, 0)
            room = (slack - Linear({axis: step})).expr()
            if step < 0 and axis not in room.free:
                return LoopBound(axis, maximum(minimum(room // -step + 1, axis.extent), 0), guard)
    return None


def share_taken(bounds: Iterable[LoopBound]) -> float:
    """Of the loops' steps, on average over the grid. It is 1 where that is long to work out."""
    share = 1.0
    for bound in bounds:
        stop = as_expr(bound.stop)
        axes = [*stop.free]
        if points(axes) <= _MOST_SAMPLES:
            places = itertools.product(*(range(points([axis])) for axis in axes))
            stops = (hint(substitute(stop, dict(zip(axes, at, strict=True)))) for at in places)
            share *= math.fsum(stops) / points([*axes, bound.axis])
    return share
