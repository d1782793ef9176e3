"""Reductions with a tuple as their state, which lets any parts of them run apart and be merged.

| reduction | state | merge |
| --- | --- | --- |
| A sum, product, maximum or minimum | Its value | The same fold, over the parts |
| Online softmax, logsumexp | `top`, and sums of weights | A sum is scaled to the common `top` |

The last step is whatever the group's writes make of the merged folds, such as a division.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

from einsmith.ir.build import apply, const, promote, select
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Fold
from einsmith.plan.group import Group
from einsmith.plan.rescale import passes, weight_of

Across = Callable[[Fold, Combine, Expr], Expr]
"""For one of the state's folds: folds a term, which has a value for each part, over the parts."""


@lru_cache(maxsize=256)
def state_of(group: Group) -> tuple[Fold, ...]:
    """The folds that a part carries, each after those that it needs. None, if parts cannot."""
    if group.kind != "chain":
        return tuple(group.folds) if group.is_splittable else ()
    folds = tuple(fold for fold in group.folds if fold.axes == group.reduced)
    is_open = all(passes(fold) == 1 and not fold.combine.gives_index for fold in folds)
    return folds if is_open else ()


def merge_parts(parts: Mapping[Fold, Expr], across: Across) -> dict[Fold, Expr]:
    """Each fold of a state over the whole reduction, from its value in each part.

    The values are in the types that the folds are computed in.
    """
    merged: dict[Fold, Expr] = {}
    for fold, part in parts.items():
        if (weight := weight_of(fold)) is not None:
            top = weight.args[1]
            assert isinstance(top, Fold)
            part = apply("mul", part, _decay(weight, parts[top], merged[top]))
        merged[fold] = across(fold, fold.combine, part)
    return merged


def merged_along(axis: Axis, parts: Mapping[Fold, Expr]) -> dict[Fold, Expr]:
    """The same for parts that lie along an axis, as expressions of the folds' own types."""
    merged = merge_parts(parts, lambda _, combine, term: Fold(combine, (axis,), term))
    return {fold: promote(value, fold.dtype) for fold, value in merged.items()}


def _decay(weight: Apply, own: Expr, top: Expr) -> Expr:
    """What takes a sum of weights from its part's maximum to that of all. An empty part has 0."""
    gain, dtype = weight.args[2], own.dtype
    assert isinstance(gain, Const)
    gap = promote(apply("sub", own, top), weight.dtype)
    scaled = gap if gain.value == 1 else apply("mul", gap, gain)
    is_empty = apply("eq", own, const(-math.inf, dtype))
    return select(is_empty, const(0, dtype), promote(apply("exp", scaled), dtype))
