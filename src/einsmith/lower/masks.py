"""Loop peeling by masks: skips the tiles that a mask removes, and drops it where it is all true.

for J_step < 16, masked by J <= I   ->   for J_step < I_tile, unmasked;  one masked tile
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from einsmith.ir.build import maximum, minimum
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Expr, Fold, Size, as_size, ceil_div
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import dims_of
from einsmith.plan.algebra import support
from einsmith.plan.group import points

_FAR = 1 << 40
"""A bound greater than any loop's, with room left before overflow."""


@dataclass(frozen=True)
class Segment:
    start: Size
    stop: Size
    holding: tuple[Expr, ...] | None = None
    """If given, no tile here is ragged, and these conditions hold throughout."""


def edges(folds: list[Fold], axis: Axis) -> dict[Expr, Linear]:
    """The conditions that every fold needs, and that bound `axis`: each as a form that is >= 0."""
    first, *rest = (support(fold) for fold in folds)
    found: dict[Expr, Linear] = {}
    for condition in (each for each in first if all(each in other for other in rest)):
        match condition:
            case Apply(("lt" | "le") as order, (left, right)) if left.dtype is INT64:
                slack = Linear.of(right) - Linear.of(left) + -(order == "lt")
                is_affine = all(term is axis or axis not in term.free for term in slack.terms)
                if axis in slack.terms and is_affine and not find(Fold, condition):
                    found[condition] = slack
    return found


def tile_edges(folds: list[Fold], tiled: tuple[Axis, ...]) -> dict[Expr, Linear]:
    """The edges by which tiles over these axes are skipped. Flattened axes have none."""
    return edges(folds, tiled[0]) if len(tiled) == 1 else {}


def tilings(folds: list[Fold], reduced: tuple[Axis, ...]) -> list[tuple[Axis, ...]]:
    """The reduced axes that may share a tile, the likeliest first. The others become loops."""
    longest = max(reduced, key=lambda axis: points([axis]))
    if edges(folds, longest):
        return list(dict.fromkeys([(longest,), reduced]))
    return list(dict.fromkeys([reduced, (longest,)]))


def segments(builder: KernelBuilder, folds: list[Fold], span: Span, env: IndexEnv) -> list[Segment]:
    """The runs of `span`'s tiles that the block's rows need, in order."""
    conditions = tile_edges(folds, span.axes)
    size, count = span.size, span.count
    starts: list[Size] = [0]
    stops: list[Size] = [count]
    whole_starts: list[Size] = []
    whole_stops: list[Size] = [span.total // size]
    for slack in conditions.values():
        step = slack.terms[span.axes[0]]
        least, most = _over_dims(builder, slack - Linear({span.axes[0]: step}), env)
        if step > 0:
            starts.append(ceil_div(-most, step) // size)
            whole_starts.append(ceil_div(-least, step * size))
        else:
            stops.append(ceil_div(most // -step + 1, size))
            whole_stops.append((least // -step + 1) // size)

    def clamped(name: str, value: Size, low: Size, high: Size) -> Size:
        inside = maximum(minimum(value, high), low)
        is_plain = isinstance(inside, int) or inside.is_index
        return inside if is_plain else builder.bind(name, inside, count + 1)

    start = clamped("first", reduce(maximum, starts), 0, count)
    stop = clamped("last", reduce(minimum, stops), 0, count)
    if not builder.schedule.peel or (not conditions and whole_stops == stops):
        return [Segment(start, stop)]
    low = (
        clamped("first_whole", reduce(maximum, whole_starts), start, stop)
        if whole_starts
        else start
    )
    high = clamped("last_whole", reduce(minimum, whole_stops), low, stop)
    runs = [Segment(start, low), Segment(low, high, tuple(conditions)), Segment(high, stop)]
    return [run for run in runs if run.start != run.stop]


def _over_dims(builder: KernelBuilder, form: Linear, env: IndexEnv) -> tuple[Size, Size]:
    """The least and greatest value of `form` among the tile's rows."""
    least: Size = form.constant
    most: Size = form.constant
    for term, factor in form.terms.items():
        placed = Linear.of(builder.value(term, env)) * factor
        least, most = least + placed.constant, most + placed.constant
        for part, own in placed.terms.items():
            low: Size
            high: Size
            if dims_of(part):
                low, high = (max(-_FAR, min(end, _FAR)) for end in bounds(part))
            else:
                low = high = as_size(minimum(maximum(part, -_FAR), _FAR))
            low, high = (low, high) if own > 0 else (high, low)
            least, most = least + low * own, most + high * own
    return least, most
