"""Loop bounds from data: the guards that are the same for a whole tile, or that end an axis.

sum(x[start[G] + K] if start[G] + K < stop[G] for K)   ->   K < stop[G] - start[G]
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from einsmith.ir.build import conjuncts
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Expr, Read
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find
from einsmith.plan.algebra import guarded
from einsmith.plan.group import Group, points


@dataclass(frozen=True)
class DataBounds:
    """Those of a product's loop over its depth."""

    gates: tuple[Expr, ...]
    """Each is the same for all the terms of a tile. Where one fails, the loop has no steps."""
    stop: Expr | None
    """Where the depth ends."""

    @staticmethod
    def of(group: Group, depth: tuple[Axis, ...], tiled: Collection[Axis]) -> DataBounds:
        guards = _shared(guarded(fold.body, 0)[0] for fold in group.folds)
        grid = set(group.axes) - set(tiled)
        gates = tuple(guard for guard in guards if guard.free <= grid)
        return DataBounds(gates, _stop(depth, guards, grid))

    def __bool__(self) -> bool:
        return bool(self.gates) or self.stop is not None

    def share_taken(self) -> float:
        """Of the loop's steps, on average. Ranges with a start of their own divide the depth."""
        if self.stop is None or len(find(Read, self.stop)) < 2:
            return 1.0
        return 1 / points(self.stop.free)


def stored_until(group: Group, axes: tuple[Axis, ...], grid: set[Axis]) -> Expr | None:
    """Where the guards of all the group's writes end a lone axis, if they do."""
    return _stop(axes, _shared(conjuncts(write.guard) for write in group.writes), grid)


def _shared(guards: Iterable[list[Expr]]) -> list[Expr]:
    """Those from data that all the lists have."""
    first, *rest = guards
    return [each for each in first if not each.is_index and all(each in own for own in rest)]


def _stop(axes: tuple[Axis, ...], guards: list[Expr], grid: set[Axis]) -> Expr | None:
    stops = (limit_of(guard, axes[0]) for guard in guards if len(axes) == 1)
    return next((stop for stop in stops if stop is not None and stop.free <= grid), None)


def limit_of(condition: Expr, index: Expr) -> Expr | None:
    """The value for which the condition says `index < value`. It may depend on `index` still."""
    match condition:
        case Apply(("lt" | "le") as order, (left, right)) if left.dtype is INT64:
            limit = Linear.of(right) - Linear.of(left) + Linear.of(index) + int(order == "le")
            return limit.expr() if limit.never_wraps() else None
    return None
