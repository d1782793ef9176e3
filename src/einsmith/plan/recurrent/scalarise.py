"""Scalar replacement: each element of a tiny state becomes a member of its own.

h[I] = sum(a[I, J] * h'[J])   ->   h0 = a[0, 0] * h0' + a[0, 1] * h1';  h1 = ...
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from einsmith.ir.build import const
from einsmith.ir.expr import Axis, Expr, Sym
from einsmith.ir.walk import hint, rewrite_each, substitute
from einsmith.plan.algebra import combined
from einsmith.plan.group import Write, points
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup, StepMember

_Point = dict[Axis, int]


def scalarised(group: RecurrenceGroup, most: int) -> RecurrenceGroup | None:
    """Without whole axes. None unless each member has at most `most` elements along them."""
    whole, members = set(group.whole), group.named.values()
    if not whole or not all(isinstance(axis.extent, int) for axis in whole):
        return None
    if any(points(whole & {*own}) > most for each in members for own in (each.axes, each.reduced)):
        return None
    indices = (index for read in group.member_reads for index in _along(group, read).values())
    if any(each.combine and each.combine.gives_index for each in members):
        return None
    if not all(_is_known(index, whole) for index in indices):
        return None

    def settled(value: Expr, point: _Point) -> Expr:
        return rewrite_each(MemberRead, substitute(value, point), lambda r: _element(group, r))

    def elements(member: StepMember) -> Iterator[StepMember]:
        axes, reduced = (
            tuple(a for a in own if a not in whole) for own in (member.axes, member.reduced)
        )
        for point in _points(axis for axis in member.axes if axis in whole):
            inner = _points(axis for axis in member.reduced if axis in whole)
            terms = [settled(member.value, point | each) for each in inner]
            value = combined(member.combine, terms) if member.combine else terms[0]
            starts = tuple(substitute(each, point) for each in member.starts)
            name, combine = _name(member.name, point.values()), member.combine if reduced else None
            yield StepMember(name, member.dtype, axes, value, combine, reduced, starts)

    def writes(write: Write) -> Iterator[Write]:
        for point in _points(a for a in group.whole if any(a in e.free for e in write.expressions)):
            yield write.mapped(partial(settled, point=point))

    return replace(
        group,
        axes=tuple(axis for axis in group.axes if axis not in whole),
        whole=(),
        members=tuple(each for member in group.members for each in elements(member)),
        replayed=tuple(each for member in group.replayed for each in elements(member)),
        writes=tuple(each for write in group.writes for each in writes(write)),
    )


def _is_known(index: Expr, whole: set[Axis]) -> bool:
    return index.is_index and index.free <= whole and not index.kinds & Sym.bit


def _points(axes: Iterable[Axis]) -> list[_Point]:
    own = list(axes)
    every = product(*(range(hint(axis.extent)) for axis in own))
    return [dict(zip(own, each, strict=True)) for each in every]


def _name(name: str, places: Iterable[object]) -> str:
    return "".join([name, *(f" at {place}" for place in places)])


def _along(group: RecurrenceGroup, read: MemberRead) -> dict[Axis, Expr]:
    """Its indices along whole axes."""
    pairs = zip(group.named[read.name].axes, read.indices, strict=True)
    return {axis: index for axis, index in pairs if axis in group.whole}


def _element(group: RecurrenceGroup, read: MemberRead) -> Expr:
    """A guard hides one that lies outside the member."""
    places = {axis: hint(index) for axis, index in _along(group, read).items()}
    if not all(0 <= place < hint(axis.extent) for axis, place in places.items()):
        return const(0, read.dtype)
    others = tuple(axis for axis in group.named[read.name].axes if axis not in group.whole)
    return MemberRead(_name(read.name, places.values()), read.dtype, read.lag, others)
