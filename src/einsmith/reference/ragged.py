"""The reference's ragged loops: it lists the ranges' members, so its time follows their lengths.

Results with about as many terms are folded together, as one dense statement over the list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from einsmith.ir.build import TRUE, apply, identity, minimum
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.ragged import AxisRange, GuardedTerm, as_comparisons, is_ragged, nested
from einsmith.ir.walk import hint, substitute
from einsmith.reference.accuracy import Bounded
from einsmith.reference.frames import Evaluator, Frame, Held
from einsmith.reference.pointwise import Array, held_as

_FAR = 2**60
_FIRST, _COUNT = Axis("first member", _FAR), Axis("members", _FAR)


class RunningEvaluation(Protocol):
    tracks: bool
    tensors: dict[str, Held]

    def size(self, size: Size) -> int: ...

    def evaluator(self, frame: Frame) -> Evaluator: ...


def ragged_loops(statement: Statement) -> list[AxisRange]:
    """The ranges whose members are listed. One that only masks the result is not among them."""
    if not is_ragged(statement):
        return []
    kept = set() if statement.is_scatter else set(statement.axes)
    ranges = GuardedTerm.of(statement).ranges
    return nested([r for r in ranges if r.is_worth_a_loop and not {r.axis, *r.owners} <= kept])


def usual_extents(statement: Statement) -> dict[Axis, int]:
    """Each axis's extent, such that their product is about the number of terms."""
    extents = {axis: hint(axis.extent) for axis in (*statement.axes, *statement.reduced)}
    for each in ragged_loops(statement):
        length = each.usual_length(statement.value)
        if statement.is_scatter or each.axis in statement.reduced:
            extents[each.axis] = min(length, extents[each.axis])
        else:
            extents |= {axis: 1 for axis in each.owners if axis in statement.reduced}
    return extents


@dataclass(frozen=True)
class Members:
    """Points, in the order of the loops."""

    values: dict[Axis, Array]
    count: int
    is_known: bool
    """False if rounding could move an end."""

    @staticmethod
    def of(
        run: RunningEvaluation, loops: Sequence[AxisRange], wanted: Mapping[Axis, Array]
    ) -> Members:
        """Along the `wanted` axes, only those values are taken."""
        values: dict[Axis, Array] = {}
        count, is_known = 1, True

        def expand(axis: Axis, start: Array, stop: Array) -> None:
            nonlocal values, count
            chosen = np.unique(wanted[axis]) if axis in wanted else None
            if chosen is not None:
                start, stop = np.searchsorted(chosen, start), np.searchsorted(chosen, stop)
            lengths = np.maximum(stop - start, 0)
            count = int(lengths.sum())
            own = np.arange(count) + np.repeat(start - (lengths.cumsum() - lengths), lengths)
            values = {each: np.repeat(array, lengths) for each, array in values.items()}
            values[axis] = own if chosen is None else chosen[own]

        for loop in loops:
            for axis in sorted(loop.owners - set(values), key=lambda each: each.name):
                expand(axis, np.zeros(count, np.int64), np.full(count, run.size(axis.extent)))
            evaluator = run.evaluator(Frame(values, (), (range(count),)))
            # The reads in the ends count only where the statement's own check says so.
            ends = [evaluator(end, np.zeros((), bool)) for end in (loop.start, loop.stop)]
            is_known &= not any(end.slack.any() for end in ends)
            extent = run.size(loop.axis.extent)
            expand(loop.axis, *(np.broadcast_to(e.value.clip(0, extent), count) for e in ends))
        return Members(values, count, is_known)


def scatter_points(
    run: RunningEvaluation, statement: Statement, loops: Sequence[AxisRange]
) -> tuple[Frame, bool]:
    """The points that a scatter visits, and whether those are sure."""
    members = Members.of(run, loops, {})
    dense = tuple(axis for axis in statement.axes if axis not in members.values)
    ranges = (range(members.count), *(range(run.size(axis.extent)) for axis in dense))
    return Frame(members.values, dense, ranges), members.is_known


def fold_members(
    run: RunningEvaluation,
    statement: Statement,
    frame: Frame,
    loops: Sequence[AxisRange],
    define: Callable[[Statement, Frame], Bounded],
) -> Bounded:
    """The fold at the kept points of `frame`. `define` works out a dense statement."""
    combine, dtype = statement.combine, statement.tensor.dtype
    assert combine is not None
    members = Members.of(run, loops, frame.listed)
    kept = frame.axes[: len(frame.axes) - len(statement.reduced)]
    ragged, dense = ([a for a in kept if (a in members.values) == side] for side in (True, False))
    sides = [frame.shape[0], *(frame.shape[frame.dim(axis)] for axis in (*ragged, *dense))]
    rows, *places = np.indices(sides[: 1 + len(ragged)]).reshape(1 + len(ragged), -1)
    listed = {axis: array[rows] for axis, array in frame.listed.items()}
    listed |= dict(zip(ragged, places, strict=True))
    order, firsts, counts = _grouped(run, members, listed, len(rows))

    shape = (len(rows), *sides[1 + len(ragged) :])
    value = np.full(shape, identity(combine, dtype).value, held_as(dtype))
    error = np.full(shape, 0.0 if members.is_known else np.inf) if run.tracks else None
    tables = {a: members.values[a][order] for a in statement.reduced if a in members.values}
    run.tensors |= {_table(axis).name: Held.of(array) for axis, array in tables.items()}
    others = [axis for axis in statement.reduced if axis not in tables]
    for at in _alike(counts):
        own = {axis: array[at] for axis, array in listed.items()}
        own |= {_FIRST: firsts[at], _COUNT: counts[at]}
        step, is_even = Axis("member", int(counts[at].max())), not np.ptp(counts[at])
        bucket = _over_list(statement, loops, list(tables), step, is_even)
        axes = (*dense, step, *others)
        spans = (range(len(at)), *(range(run.size(axis.extent)) for axis in axes))
        part = define(replace(bucket, reduced=axes[len(dense) :]), Frame(own, axes, spans))
        value[at] = part.value
        if error is not None:
            error[at] += part.slack
    for axis in tables:
        del run.tensors[_table(axis).name]

    def arranged(array: Array) -> Array:
        source = [*ragged, *dense]
        moved = array.reshape(sides).transpose(0, *(1 + source.index(axis) for axis in kept))
        return np.ascontiguousarray(moved)

    return Bounded(arranged(value), None if error is None else arranged(error))


def _table(axis: Axis) -> Tensor:
    return Tensor.dense(f"members of {axis.name}", INT64, (_FAR,))


def _grouped(
    run: RunningEvaluation, members: Members, listed: Mapping[Axis, Array], results: int
) -> tuple[Array, Array, Array]:
    """An order of the members by their results, and each result's first and count in it."""
    theirs, ours = np.zeros(members.count, np.int64), np.zeros(results, np.int64)
    for axis in (axis for axis in listed if axis in members.values):
        extent = run.size(axis.extent)
        theirs, ours = theirs * extent + members.values[axis], ours * extent + listed[axis]
    order = np.argsort(theirs, kind="stable")
    firsts, stops = (np.searchsorted(theirs[order], ours, side) for side in ("left", "right"))
    return order, firsts, stops - firsts


def _alike(counts: Array) -> Iterator[Array]:
    """The results that have terms, in sets whose counts are within a factor of two."""
    classes = np.where(counts > 0, np.frexp(counts - 1)[1], -1)
    return (np.flatnonzero(classes == each) for each in np.unique(classes) if each >= 0)


def _over_list(
    statement: Statement, loops: Sequence[AxisRange], axes: list[Axis], step: Axis, is_even: bool
) -> Statement:
    """The statement, with `step` going through a result's members in place of `axes`.

    A step past the last member repeats it, masked.
    """
    place = as_expr(_FIRST + minimum(step, _COUNT - 1))
    values: dict[Expr, Size] = {axis: Read(_table(axis), (place,)) for axis in axes}
    inner = GuardedTerm.of(statement).within(loops)
    counts = TRUE if is_even else apply("lt", step, _COUNT)
    dense = GuardedTerm((counts, *inner.conditions), inner.term).into(statement)
    return replace(dense, value=substitute(as_comparisons(dense.value), values))
