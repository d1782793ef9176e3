"""The map and reduce skeletons. A map is a reduction with no folds; they can run any group."""

from __future__ import annotations

from collections import Counter

from einsmith.ir.build import promote
from einsmith.ir.expr import Expr, Fold, Op
from einsmith.ir.operations import COSTLY
from einsmith.ir.walk import walk
from einsmith.lower.accumulate import Accumulator
from einsmith.lower.builder import Builder
from einsmith.lower.span import Place
from einsmith.lower.tile import Lane
from einsmith.plan.group import Group
from einsmith.plan.rescale import in_passes


def lower_reduce(builder: Builder) -> None:
    group = builder.group
    (rows, cols), nest = builder.spans(), builder.nest()
    outer, whole = rows.lanes + cols.lanes, rows.lanes + nest.span.lanes + cols.lanes
    with builder.grid(rows, cols) as (others, row, col):
        copies = [others & rows.place(row, copy) & cols.place(col) for copy in range(rows.copies)]
        is_looped = nest.steps != 1 or builder.part is not None
        for folds in in_passes(group.folds):
            states = [
                (place, Accumulator(builder, fold, whole, nest.span.lane, early=False))
                for place in copies
                for fold in folds
            ]
            for _, state in states if is_looped else ():
                state.declare()
            with builder.steps(nest, others) as terms:
                if not is_looped and len(terms) == len(copies) == 1:
                    _keep_costly(builder, folds, copies[0], terms[0], whole)
                for place, state in states:
                    state.add([Place(place.values | term.values, term.valid) for term in terms])
            for place, state in states:
                place.values[state.fold] = state.result()
        is_serial = group.kind == "map"
        for place in copies:
            for write in (w for w in group.writes if not w.sweeps and not is_serial):
                builder.write(write, place, outer)
        if group.sweeps or is_serial:
            with builder.steps(nest, others) as terms:
                for term, place in ((term, place) for term in terms for place in copies):
                    for write in (w for w in group.writes if w.sweeps or is_serial):
                        builder.write(write, place & term, whole)


def _keep_costly(
    builder: Builder, folds: list[Fold], place: Place, term: Place, lanes: tuple[Lane, ...]
) -> None:
    """With the whole row in one tile, keeps what a later pass would compute again."""
    wanted = set(_costly(*(fold.body for fold in folds)))
    for node in _shared(builder.group):
        if node in wanted and node not in place.values:
            kept = builder.let("kept", builder.value(node, place & term), lanes)
            place.values[node] = promote(kept, node.dtype)


def _costly(*roots: Expr) -> list[Expr]:
    own = walk(*roots, stop=lambda node: isinstance(node, Fold))
    return [node for node in own if isinstance(node, Op) and node.name in COSTLY]


def _shared(group: Group) -> list[Expr]:
    users = [fold.body for fold in group.folds] + [write.value for write in group.writes]
    counts = Counter(node for user in users for node in _costly(user))
    return [node for node, count in counts.items() if count > 1 and node.free & set(group.reduced)]
