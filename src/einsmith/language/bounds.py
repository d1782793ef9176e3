"""Static bounds checking: whether an index is in range wherever its guards hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einsmith.ir.build import all_of, conjuncts, in_range
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Axis, Const, Expr, Read, Size, Sym, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.ragged import as_comparisons
from einsmith.ir.walk import find, hint
from einsmith.language.prover import Claim, form_of, refute
from einsmith.reference.pointwise import Array, evaluate_pure

_MAX_POINTS = 2**18


@dataclass(frozen=True)
class Inside:
    assuming: tuple[Expr, ...] = ()
    """What the proof needs of the symbols."""


@dataclass(frozen=True)
class Outside:
    low: int
    high: int
    """The least and greatest index that were found."""


def check_index(
    index: Expr, size: Size, conditions: Sequence[Expr] = (), axes: Sequence[Axis] = ()
) -> Inside | Outside | None:
    """None where only running can tell. `axes` are all that the read is repeated over."""
    parts = (part for each in conditions for part in conjuncts(as_comparisons(each)))
    held = list(dict.fromkeys(parts))
    goals = [goal for goal in conjuncts(in_range(index, size)) if goal not in held]
    if not goals or any(axis.extent == 0 for axis in axes):
        return Inside()
    if find(Read, index) and not held and all(hint(axis.extent) for axis in axes):
        low, high = bounds(index)
        if high < 0 or low >= hint(size):  # whatever the data
            return Outside(low, high)
    symbolic = bool(_symbols(index, as_expr(size), *held, *axes))
    # That each axis has a value says something of a symbolic extent.
    facts: list[Claim] = [form_of(axis) for axis in axes if symbolic]
    facts += [(condition, True) for condition in held]
    assumed: list[Expr] = []
    for goal in goals:
        needed = refute([*facts, (goal, False)])
        if needed is None and symbolic:
            needed = refute([*facts, (goal, False)], may_assume=True)
        if needed is None:
            verdict = _try_points(index, hint(size), all_of(held))
            return None if symbolic and isinstance(verdict, Inside) else verdict
        assumed += needed
    return Inside(tuple(assumed))


def _symbols(*roots: Expr) -> list[Sym]:
    extents = (as_expr(axis.extent) for root in roots for axis in root.free)
    return find(Sym, *roots, *extents)


def _try_points(index: Expr, size: int, condition: Expr) -> Inside | Outside | None:
    """Tries every point at the hints, or where they are too many, those near an edge."""
    axes = sorted(index.free | condition.free, key=lambda axis: (hint(axis.extent), axis.name))
    edges = [int(node.value) for node in find(Const, index, condition) if node.dtype is INT64]
    leaves: dict[Expr, Array] = {sym: np.array(sym.hint) for sym in find(Sym, index, condition)}
    room, complete = _MAX_POINTS, True
    for dim, axis in enumerate(axes):
        extent, share = hint(axis.extent), max(2, math.floor(room ** (1 / (len(axes) - dim))))
        points = np.arange(extent) if extent <= share else _near(extent, [size, *edges], share)
        if len(points) > room:
            return None
        room, complete = room // max(len(points), 1), complete and extent <= share
        leaves[axis] = points.reshape([-1] + [1] * dim)
    values, counts = evaluate_pure(index, leaves), evaluate_pure(condition, leaves)
    if values is None or counts is None:
        return None
    values, counts = np.broadcast_arrays(values, counts)
    reached = values[counts]
    if reached.size and (reached.min() < 0 or reached.max() >= size):
        return Outside(int(reached.min()), int(reached.max()))
    return Inside() if complete else None


def _near(extent: int, edges: list[int], count: int) -> Array:
    """Up to `count` of an axis's values: those nearest its ends, and `edges` away from either."""
    centres = [0, extent - 1, *(abs(edge) for edge in edges), *(extent - abs(e) for e in edges)]
    reach = min(count // len(centres) + 1, 512)
    points = (c + side * step for step in range(reach) for c in centres for side in (1, -1))
    return np.array(list(dict.fromkeys(p for p in points if 0 <= p < extent))[:count], np.int64)
