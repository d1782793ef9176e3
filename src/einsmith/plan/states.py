"""Reductions with a tuple as their state, which lets any parts of them run apart and be merged.

| reduction | state | merge |
| --- | --- | --- |
| A sum, product, maximum or minimum | Its value | The same fold, over the parts |
| Online softmax, logsumexp | `top`, and sums of exponentials | Each is scaled to the common `top` |
| Argmax, argmin | The extreme, and its index | The first index whose part has the extreme |
| A variance | A count, a mean and the squares about it | A sum of the terms in `moments.py` |

The last step is whatever the group's writes make of the merged folds, such as a division. Split
reductions, partial sums and the warps of one block all merge through `merge_parts`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

from einsmith.ir.build import apply, const, identity, promote, select
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Fold
from einsmith.ir.walk import substitute
from einsmith.plan.algebra import factors, guarded, unpinned
from einsmith.plan.group import Group, folds_in
from einsmith.plan.rescale import passes, weight_of

Across = Callable[[Fold, Combine, Expr], Expr]
"""For one of the state's folds: folds a term, which has a value for each part, over the parts."""

_EXTREMES = {Combine.ARGMAX: Combine.MAX, Combine.ARGMIN: Combine.MIN}


@lru_cache(maxsize=256)
def state_of(group: Group) -> tuple[Fold, ...]:
    """The folds that a part carries, each after those that it needs. None, if parts cannot."""
    if group.is_splittable:
        return tuple(group.folds)
    if group.kind == "chain":
        folds = tuple(fold for fold in group.folds if fold.axes == group.reduced)
        is_open = all(passes(fold) == 1 and not fold.combine.gives_index for fold in folds)
        return folds if is_open else ()
    if group.kind != "reduce" or group.sweeps or group.partials:
        return ()
    state: list[Fold] = []
    for fold in group.folds:
        if folds_in(fold.body) and not _shifted(fold):
            return ()
        state += [_extreme(fold), fold] if fold.combine.gives_index else [fold]
    return tuple(dict.fromkeys(state))


def merge_parts(parts: Mapping[Fold, Expr], across: Across) -> dict[Fold, Expr]:
    """Each fold of a state over the whole reduction, from its value in each part.

    The values are in the types that the folds are computed in.
    """
    merged: dict[Fold, Expr] = {}
    for fold, term in parts.items():
        combine = fold.combine
        if combine.gives_index:
            own, best = parts[_extreme(fold)], merged[_extreme(fold)]
            wins = apply("or", apply("eq", own, best), apply("ne", own, own))
            combine, term = Combine.MIN, select(wins, term, identity(Combine.MIN, INT64))
        elif weight := weight_of(fold):
            term = apply("mul", term, _decay(weight, parts, merged))
        elif (found := _shifted(fold)) and found[0] in parts:
            term = _moved(term, *found, parts[found[0]], merged[found[0]])
        merged[fold] = across(fold, combine, term)
    return merged


def merged_along(axis: Axis, parts: Mapping[Fold, Expr]) -> dict[Fold, Expr]:
    """The same for parts that lie along an axis, as expressions of the folds' own types."""
    merged = merge_parts(parts, lambda _, combine, term: Fold(combine, (axis,), term))
    return {fold: promote(value, fold.dtype) for fold, value in merged.items()}


def _extreme(fold: Fold) -> Fold:
    return Fold(_EXTREMES[fold.combine], fold.axes, fold.body)


def _is_empty(top: Expr) -> Expr:
    return apply("eq", top, const(-math.inf, top.dtype))


def _decay(weight: Apply, parts: Mapping[Fold, Expr], merged: Mapping[Fold, Expr]) -> Expr:
    """What takes a sum of weights from its part's maximum to that of all. An empty part has 0."""
    _, top, gain = weight.args
    assert isinstance(top, Fold) and isinstance(gain, Const)
    own = parts[top]
    gap = promote(apply("sub", own, merged[top]), weight.dtype)
    decay = apply("exp", gap if gain.value == 1 else apply("mul", gap, gain))
    return select(_is_empty(own), const(0, own.dtype), promote(decay, own.dtype))


def _shifted(fold: Fold) -> tuple[Fold, Expr] | None:
    """`top` and `shift`, for a sum of `exp(s - shift) * f` that takes a pass after `top`'s.

    `top` is the maximum of `s`. The shift is `top`, or else a constant where that is not finite.
    """
    if fold.combine is not Combine.SUM or len(tops := folds_in(fold.body)) != 1:
        return None
    (top,), (conditions, term) = tops, guarded(fold.body, 0)
    holders = [factor for factor in factors(term) if folds_in(factor.value)]
    if (
        top.combine is not Combine.MAX
        or top.dtype is not fold.dtype
        or folds_in(top.body, *conditions)
    ):
        return None
    match unpinned(holders[0].value) if len(holders) == 1 and not holders[0].divides else None:
        case Apply("exp", (gap,)):
            match unpinned(gap):
                case Apply("sub", (score, shift)) if unpinned(score) is unpinned(top.body):
                    return (top, shift) if _is_shift(shift, top) else None
    return None


def _is_shift(shift: Expr, top: Fold) -> bool:
    match unpinned(shift):
        case Apply("select", (_, Const(), value)) | Apply("select", (_, value, Const())):
            return unpinned(value) is top and shift.free == top.free
    return unpinned(shift) is top


def _moved(term: Expr, top: Fold, shift: Expr, own: Expr, whole: Expr) -> Expr:
    """A part's sum under the shift of all. Where all parts are empty, each has that already."""
    first, second = (substitute(shift, {top: promote(each, top.dtype)}) for each in (own, whole))
    decay = promote(apply("exp", apply("sub", first, second)), term.dtype)
    idle = select(_is_empty(whole), term, const(0, term.dtype))
    return select(_is_empty(own), idle, apply("mul", term, decay))
