"""Expands each `top=!` and `argtop=!` into the maps and reductions of a selection.

Those of one score share it. Where nothing else needs the scores and they are many, they are never
stored: see `ops.fused_selection`. A read such as `d[I, places[I, R]]` does not need them.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import const
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor
from einsmith.ir.program import Statement
from einsmith.ir.scores import ScoreMakers, most_ranks, read_at_places, row_axes
from einsmith.ir.walk import rewrite_each, substitute
from einsmith.ops.array import Array, coordinates
from einsmith.ops.builder import Builder
from einsmith.ops.distance_bounds import over
from einsmith.ops.fused_selection import FusedSelection, block_width
from einsmith.ops.selection import first_places
from einsmith.ops.views import unsqueeze


class OwnedBuilder(Builder):
    """Names its tensors after the one that they serve: see `prepare.original_name`."""

    def __init__(self, device: Device, owner: Tensor) -> None:
        super().__init__(device.target if device.is_gpu else "cpu")
        self._owner = owner.name

    def name(self, wanted: str) -> str:
        return super().name(f"{self._owner} {wanted}")


def expand_ranks(
    statements: list[Statement], visible: Collection[str], device: Device, tf32: bool
) -> list[Statement]:
    """`visible` names the program's inputs and outputs. Dead statements are left in."""
    while tops := _first_sharers(statements):
        statements = _expanded(statements, tops, visible, device, tf32)
    return statements


def _is_open(statement: Statement) -> bool:
    """Whether it is a top-k that has no method yet. One that must be stored is a sort."""
    return statement.rank is not None and not statement.is_stored


def _first_sharers(statements: list[Statement]) -> list[Statement]:
    """The first top-k, and the later ones of the same scores."""
    tops = [at for at, each in enumerate(statements) if _is_open(each)]
    if not tops:
        return []
    first, found = statements[tops[0]], []
    for each in statements[tops[0] :]:
        if each.is_scatter and any(read.tensor == each.tensor for read in first.reads):
            break
        if _is_open(each) and _scores_of(each) == _scores_of(first):
            found.append(each)
    return found


def _scores_of(top: Statement) -> Hashable:
    axes = (*row_axes(top), *top.reduced)
    renamed = {axis: Axis(f"I{dim}", axis.extent) for dim, axis in enumerate(axes)}
    return tuple(renamed.values()), substitute(top.value, renamed)


def _count(top: Statement) -> int:
    assert top.rank is not None
    most, length = most_ranks(top.axes[top.rank].extent), top.reduced[0].extent
    return min(most, length) if isinstance(length, int) else most


def _expanded(
    statements: list[Statement],
    tops: list[Statement],
    visible: Collection[str],
    device: Device,
    tf32: bool,
) -> list[Statement]:
    first, count = tops[0], max(map(_count, tops))
    units = {axis: 0 for axis in row_axes(first) if axis.extent == 1}
    first = replace(first, value=substitute(first.value, units))
    if not count or any(axis.extent == 0 for axis in row_axes(first)):
        return [_empty(each) if each in tops else each for each in statements]
    b, makers = OwnedBuilder(device, first.tensor), _private(first, statements, tops, visible)
    if width := block_width(makers, count, b.device):
        fused = FusedSelection(b, makers, count, width, tf32)
        values, places = fused.values, fused.places
        later = (each for each in statements if each.tensor not in makers.defined)
        statements = [_from_candidates(each, tops, makers, fused) for each in later]
    else:
        values, places = _from_stored(b, first, count)
    done: list[Statement] = []
    by_tensor = {top.tensor: top for top in tops}
    for statement in statements:
        top = None if statement.rank is None else by_tensor.get(statement.tensor)
        done += b.statements if top is tops[0] else ()
        if top is not None:
            result = places if top.combine is Combine.ARGTOP else values
            statement = Statement(top.tensor, top.axes, _element(result, top, top.axes))
        done.append(statement)
    return done


def _empty(top: Statement) -> Statement:
    return Statement(top.tensor, top.axes, const(0, top.tensor.dtype))


def _element(result: Array, top: Statement, indices: tuple[Expr, ...]) -> Expr:
    """Of a result whose last dimension is the rank, at indices in the order of `top`'s."""
    assert top.rank is not None
    rows = (index for dim, index in enumerate(indices) if dim != top.rank)
    return result.at((*rows, indices[top.rank])).expr


def _from_stored(b: Builder, top: Statement, count: int) -> tuple[Array, Array]:
    scores = over((*row_axes(top), *top.reduced), top.value)
    if count == 1:
        places = b.reduce(Combine.ARGMAX, scores, -1)
        return unsqueeze(b.max(scores, -1), -1), unsqueeze(places, -1)
    places = first_places(b, scores, scores.ndim - 1, count, True, any_length=True)
    return scores[*coordinates(places.shape)[:-1], places], places


def _private(
    first: Statement, statements: list[Statement], tops: list[Statement], visible: Collection[str]
) -> ScoreMakers:
    """The makers that only these need. Any other reader must see the values that they rank."""
    kept = {each.tensor for each in statements if each.tensor.name in visible}
    while True:
        makers = ScoreMakers.of(first, statements, kept)
        others = (s for s in statements if s.tensor not in makers.defined and s not in tops)
        shared = {
            read.tensor
            for each in others
            for read in each.reads
            if read.tensor in makers.defined and not any(_chosen(read, tops, statements))
        }
        if not shared:
            return makers
        kept |= shared


def _chosen(
    read: Read, tops: list[Statement], statements: Collection[Statement] = ()
) -> Iterator[tuple[Statement, Read, Read]]:
    """For a read at the places that one of `tops` gives: that one, and `read_at_places`."""
    changed = {each.tensor for each in statements if each.is_scatter}
    for top in tops:
        is_fixed = top.combine is Combine.ARGTOP and top.tensor not in changed
        if is_fixed and (found := read_at_places(read, top)):
            yield top, *found


def _from_candidates(
    statement: Statement, tops: list[Statement], makers: ScoreMakers, fused: FusedSelection
) -> Statement:
    def redirected(read: Read) -> Expr | None:
        for top, general, places in _chosen(read, tops) if read.tensor in makers.defined else ():
            own, common = ((*row_axes(each), *each.reduced) for each in (top, makers.top))
            renamed = substitute(general, dict(zip(own, common, strict=True)))
            return _element(fused.at_places(renamed), top, places.indices)
        return None

    value, guard, *indices = (rewrite_each(Read, e, redirected) for e in statement.expressions)
    places = tuple(indices) if statement.is_scatter else None
    return replace(statement, value=value, guard=guard, indices=places)
