"""Puts the statements of a recurrence on one set of axes, if its state fits on the chip.

    h[B, T, D, N] = ... h[B, T - 1, D, N];  y[B, T, D] +=! h[B, T, D, N] * c[B, T, N]
        ->   parallel over B and D, with all of N in a block:  h = ... h';  y = sum(h * c)

A read that keeps every element in its place is from registers. Any other goes through a ring.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, apply, const
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.factors import is_product
from einsmith.ir.linear import Linear
from einsmith.ir.program import Program, Statement
from einsmith.ir.ragged import has_memberships
from einsmith.ir.recurrences import Recurrence, recurrences
from einsmith.ir.walk import find, rewrite_each, substitute
from einsmith.plan.cost import launch_seconds, scalar_rate
from einsmith.plan.group import Write, elements, label, points
from einsmith.plan.limits import takes_all
from einsmith.plan.recurrent.group import (
    Member,
    MemberRead,
    RecurrenceGroup,
    capacity,
    padded_points,
)

_MOST_TERMS, _MOST_HELD = 1 << 14, 1 << 13
"""Over the whole axes: the terms of one member's step, and its elements."""
_MOST_WHOLE_AXES, _MOST_MEMBERS = 4, 48
_LONGEST_BOUNDED = 256
_MOST_JOINED = 256
"""A follower's sum makes a parallel axis whole, if a block then holds no more points than this."""
_MOST_EXTRA = 8
"""A follower may do so many times the work of what it reads."""
_LEAST_SHRINKING = 2
_GPU_RINGS, _CPU_RINGS = 24 * 1024, 1 << 20
_PRODUCT_LAUNCHES = 4
"""A product with shared weights that takes as long as so many launches is left to a matrix unit."""

_Places: TypeAlias = tuple[Expr, ...]
"""For each dimension of a tensor: the frame's axis, or 0 where its size is 1."""


@dataclass(frozen=True)
class Frame:
    """A recurrence with its followers so far. Its group has no writes yet."""

    group: RecurrenceGroup
    device: Device
    places: Mapping[Tensor, _Places]
    values: Mapping[Tensor, Expr]
    """Each tensor's element at its `places`."""
    pointwise: Mapping[Tensor, Statement]
    """The followers that are no members: each is computed where it is read or stored."""

    @staticmethod
    def of(cycle: Recurrence, device: Device, assumptions: Iterable[Expr]) -> Frame | None:
        every = [axis for each in cycle.statements for axis in (*each.axes, *each.reduced)]
        if cycle.length == 1 or any(axis.extent == 0 for axis in every):
            return None
        if len(cycle.statements) > _MOST_MEMBERS or not all(map(_is_plain, cycle.statements)):
            return None
        time, parallel, maps = _aligned(cycle)
        used = dict.fromkeys(axis for own in maps for axis in own.values())
        state = tuple(axis for axis in used if isinstance(axis, Axis) and axis is not time)
        whole = tuple(axis for axis in state if axis not in parallel)
        if len(whole) > _MOST_WHOLE_AXES or not {TRUE, *assumptions} >= {*map(_is_bounded, whole)}:
            return None
        empty = RecurrenceGroup(
            "recurrence",
            (*state, time),
            (),
            members=(),
            whole=whole,
            is_reversed=cycle.is_reversed,
            position=time,
            length=time.extent,
        )
        pairs = list(zip(cycle.statements, maps, strict=True))
        places = {s.tensor: tuple(own[axis] for axis in s.axes) for s, own in pairs}
        frame = Frame(empty, device, places, {}, {})
        for statement, own in pairs:
            frame = frame._with_member(statement, own)
        is_heavy = any(_wants_matrix_unit(s, cycle.axis(s), device) for s in cycle.statements)
        return frame if frame._fits([]) and not is_heavy else None

    def with_follower(self, statement: Statement, is_stored: bool) -> Frame | None:
        """With a statement that reads it, if that can run in step and gains by doing so.

        `is_stored` tells whether the state that it reads reaches memory in any case.
        """
        if not _is_plain(statement) or len(self.group.members) >= _MOST_MEMBERS:
            return None
        statement = replace(statement, value=rewrite_each(Read, statement.value, self._inlined))
        if (own := self._followed(statement)) is None:
            return None
        group, places = self.group, tuple(own[axis] for axis in statement.axes)
        fresh = tuple(a for a in own.values() if isinstance(a, Axis) and a not in group.axes)
        whole = (*group.whole, *fresh)
        folded = [own[each] for each in statement.reduced]
        for axis in folded if group.time not in folded else ():
            is_fixed = isinstance(axis, Axis) and isinstance(axis.extent, int)
            if isinstance(axis, Axis) and is_fixed and axis in group.parallel:
                whole += (axis,) * (padded_points((*whole, axis)) <= _MOST_JOINED)
        axes = (*group.state_axes, *fresh, group.time)
        grown = replace(self, group=replace(group, axes=axes, whole=whole))
        grown = replace(grown, places={**self.places, statement.tensor: places})
        if statement.reduced:
            grown = grown._with_member(statement, own)
        else:
            values = {**self.values, statement.tensor: grown._converted(statement.value, own)}
            pointwise = {**self.pointwise, statement.tensor: statement}
            grown = replace(grown, values=values, pointwise=pointwise)
        is_good = grown._gains(statement, own, is_stored) and len(whole) <= _MOST_WHOLE_AXES
        return grown if is_good and grown._fits([statement.tensor]) else None

    def finished(self, kept: Iterable[Tensor], finals: Mapping[Tensor, Tensor]) -> RecurrenceGroup:
        """`finals` gives where the last step of some tensors goes."""
        group, time = self.group, self.group.time
        writes = [Write(each, self.places[each], self.values[each]) for each in kept]
        is_last = apply("eq", time, 0 if group.is_reversed else group.length - 1)
        for tensor, final in finals.items():
            others = tuple(place for place in self.places[tensor] if place is not time)
            writes.append(Write(final, others, self.values[tensor], is_last))
        return replace(group, writes=tuple(writes)).pruned()

    def step_dim(self, tensor: Tensor) -> int | None:
        """The dimension of its steps, unless only the whole of it can be stored."""
        value, places = self.values[tensor], self.places[tensor]
        if isinstance(value, MemberRead) and self._is_unfinished(value.name):
            return None
        return places.index(self.group.time)

    def _is_unfinished(self, name: str) -> bool:
        return not set(self.group.named[name].reduced) <= set(self.group.whole)

    def _inlined(self, read: Read) -> Expr | None:
        if (source := self.pointwise.get(read.tensor)) is None:
            return None
        return substitute(source.value, dict(zip(source.axes, read.indices, strict=True)))

    def _converted(self, value: Expr, own: Mapping[Axis, Expr]) -> Expr:
        """In terms of the frame's axes and members."""
        time = self.group.time

        def located(read: Read) -> Expr | None:
            if (places := self.places.get(read.tensor)) is None:
                return None
            lag = abs(Linear.of(read.indices[places.index(time)]).constant)
            pairs = zip(read.indices, places, strict=True)
            indices = tuple(i for i, place in pairs if place.free and place is not time)
            return MemberRead(read.tensor.name, read.dtype, lag, indices)

        return rewrite_each(Read, substitute(value, own), located)

    def _with_member(self, statement: Statement, own: Mapping[Axis, Expr]) -> Frame:
        tensor, time = statement.tensor, self.group.time
        axes = tuple(a for a in self.places[tensor] if isinstance(a, Axis) and a is not time)
        reduced = tuple(a for each in statement.reduced if isinstance(a := own[each], Axis))
        value, combine = self._converted(statement.value, own), statement.combine
        if combine and combine.gives_index and not reduced:
            value = const(0, INT64)
        member = Member(tensor.name, tensor.dtype, axes, value, combine if reduced else None)
        member = replace(member, reduced=reduced)
        group = replace(self.group, members=(*self.group.members, member))
        return replace(self, group=group, values={**self.values, tensor: member.read()})

    def _followed(self, statement: Statement) -> dict[Axis, Expr] | None:
        """The frame's axis for each of a follower's, if it reads only elements in their places."""
        group, every = self.group, (*statement.axes, *statement.reduced)
        own: dict[Axis, Expr] = {axis: as_expr(0) for axis in every if axis.extent == 1}
        reads = [read for read in statement.reads if read.tensor in self.places]
        if not reads or any(self._is_unfinished(read.tensor.name) for read in reads):
            return None
        for read in reads:
            for index, place in zip(read.indices, self.places[read.tensor], strict=True):
                form = Linear.of(index)
                axis, factor = next(iter(form.terms.items()), (None, 0))
                if not isinstance(place, Axis):
                    continue
                if not isinstance(axis, Axis) or len(form.terms) > 1 or factor != 1:
                    return None
                lag = form.constant * (1 if group.is_reversed else -1)
                if lag < 0 or (lag and place is not group.time) or axis.extent != place.extent:
                    return None
                if own.setdefault(axis, place) is not place:
                    return None
        places = [place for place in own.values() if place.free]
        if len(set(places)) < len(places):
            return None
        for axis in (axis for axis in every if axis not in own):
            alike = (a for a in group.whole if a.extent == axis.extent and a not in own.values())
            own[axis] = next(alike, None) or _unique(axis, [*group.axes, *own.values()])
            if own[axis] not in group.whole and not (isinstance(axis.extent, int) and axis.extent):
                return None
        return own

    def _gains(self, statement: Statement, own: Mapping[Axis, Expr], is_stored: bool) -> bool:
        group = self.group
        sizes = {t: elements(t) for t in self.places if t != statement.tensor}
        read = max(sizes[each.tensor] for each in statement.reads if each.tensor in sizes)
        work = points(axis for axis in own.values() if isinstance(axis, Axis))
        if not statement.reduced:
            return work <= read
        member = group.members[-1]
        if work > max(_MOST_EXTRA * read, *sizes.values()):
            return False
        if set(member.reduced) <= set(group.whole):
            return True
        if member.combine is None or member.combine.gives_index:
            return False
        # Each block stores its part of such a fold.
        largest = max(elements(each.tensor) for each in statement.reads)
        is_worth_it = not is_stored and _LEAST_SHRINKING * elements(statement.tensor) <= largest
        return group.time in member.reduced or is_worth_it

    def _fits(self, results: list[Tensor]) -> bool:
        group, device, whole = self.group, self.device, set(self.group.whole)
        for member in group.members:
            terms = padded_points(whole & {*member.axes, *member.reduced})
            if terms > _MOST_TERMS or padded_points(whole & {*member.axes}) > _MOST_HELD:
                return False
        room = min(device.local_bytes // 2, _GPU_RINGS) if device.is_gpu else _CPU_RINGS
        values = [self.values[each] for each in results]
        if not all(map(group.is_held, find(MemberRead, *values))):
            return False
        if group.ring_bytes() > room:
            return False
        # Any tensor may have to be stored.
        loaded = find(Read, *group.expressions, *self.values.values())
        return takes_all(device, [*(read.tensor for read in loaded), *self.places])


def _is_plain(statement: Statement) -> bool:
    if statement.fault or statement.is_stored or statement.is_scatter:
        return False
    if has_memberships(*statement.expressions):
        return False
    is_indexed = statement.combine in (Combine.ARGMAX, Combine.ARGMIN)
    is_ranked = statement.rank is not None
    return statement.guard is TRUE and not (is_ranked or (is_indexed and statement.reduced[1:]))


def with_bounded_states(program: Program) -> Program:
    """Assumes that a short mixing axis of run-time size stays within a power of two.

    A block can then hold all of it. A call that breaks this has the program typed again.
    """
    bounds: list[Expr] = []
    for cycle in recurrences(program.statements):
        time, parallel, maps = _aligned(cycle)
        axes = dict.fromkeys(a for own in maps for a in own.values() if isinstance(a, Axis))
        whole = [axis for axis in axes if axis is not time and axis not in parallel]
        if all(capacity(axis) <= _LONGEST_BOUNDED for axis in whole):
            bounds += (each for each in map(_is_bounded, whole) if each is not TRUE)
    assumptions = tuple(dict.fromkeys((*program.assumptions, *bounds)))
    return replace(program, assumptions=assumptions) if bounds else program


def _is_bounded(axis: Axis) -> Expr:
    return apply("le", axis.extent, capacity(axis))


def _wants_matrix_unit(statement: Statement, time: Axis, device: Device) -> bool:
    is_weighted = any(time not in read.free for read in statement.reads)
    terms = points(axis for axis in (*statement.axes, *statement.reduced) if axis is not time)
    is_long = terms / scalar_rate(device) > _PRODUCT_LAUNCHES * launch_seconds(device)
    return is_long and is_weighted and is_product(statement) and points(statement.reduced) >= 32


def _unique(axis: Axis, taken: Iterable[Expr]) -> Axis:
    """Under a name that none of `taken` has."""
    names = {each.name for each in taken if isinstance(each, Axis)}
    numbered = (f"{label(axis)}@{number}" for number in range(len(names) + 1))
    return Axis(next(n for n in (label(axis), *numbered) if n not in names), axis.extent)


def _aligned(cycle: Recurrence) -> tuple[Axis, list[Axis], list[dict[Axis, Expr]]]:
    """The axis of the steps, the parallel axes, and the frame's axis for each of a statement's."""
    statements = cycle.statements
    maps: list[dict[Axis, Expr]] = [{} for _ in statements]
    made: list[Axis] = []
    for dims in (cycle.dim_of, *cycle.independent):
        axes = [each.axes[dims[each.tensor.name]] for each in statements]
        if not made or (axes[0].extent != 1 and len({axis.extent for axis in axes}) == 1):
            made.append(_unique(axes[0], made))
            for own, axis in zip(maps, axes, strict=True):
                own[axis] = made[-1]
    time, *parallel = made
    for group in _classes(cycle, maps):
        first = group[0][1]
        if first.extent != 1:
            made.append(_unique(first, made))
        for at, axis in group:
            maps[at][axis] = as_expr(0) if first.extent == 1 else made[-1]
    ordered = [
        {axis: own[axis] for axis in (*each.axes, *each.reduced)}
        for each, own in zip(statements, maps, strict=True)
    ]
    return time, parallel, ordered


def _classes(cycle: Recurrence, maps: list[dict[Axis, Expr]]) -> list[list[tuple[int, Axis]]]:
    """The other axes, each with its statement, in sets that plain reads join.

    No set has two axes of one statement. Where that leaves a choice, reads within a step go first.
    """
    statements = cycle.statements
    number = {each.tensor: at for at, each in enumerate(statements)}
    sets = {
        (at, axis): [(at, axis)]
        for at, each in enumerate(statements)
        for axis in (*each.axes, *each.reduced)
        if axis not in maps[at]
    }
    links = [
        (bool(cycle.lag(each, read)), index in each.reduced, (at, index), (source, axis))
        for at, each in enumerate(statements)
        for read in each.reads
        if (source := number.get(read.tensor)) is not None
        for index, axis in zip(read.indices, statements[source].axes, strict=True)
        if isinstance(index, Axis) and index.extent == axis.extent
    ]
    for *_, reader, written in sorted(links, key=lambda link: link[:2]):
        ours, theirs = sets.get(reader, []), sets.get(written, [])
        if ours and theirs and {at for at, _ in ours}.isdisjoint(at for at, _ in theirs):
            sets |= dict.fromkeys(ours + theirs, ours + theirs)
    return [own for key, own in sets.items() if own[0] == key]
