"""Puts the statements of a recurrence on one set of axes, if its state fits on the chip.

    h[B, T, D, N] = ... h[B, T - 1, D, N];  y[B, T, D] +=! h[B, T, D, N] * c[B, T, N]
        ->   parallel over B and D, with all of N in a block:  h = ... h';  y = sum(h * c)

A read that keeps every element in its place is from registers. Any other goes through a ring.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, apply, const
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.factors import is_product
from einsmith.ir.linear import Linear
from einsmith.ir.program import Statement
from einsmith.ir.ragged import has_memberships
from einsmith.ir.recurrences import Recurrence
from einsmith.ir.walk import find, rewrite_each, substitute
from einsmith.plan.cost import launch_seconds, scalar_rate
from einsmith.plan.group import Write, elements, points
from einsmith.plan.limits import takes_all
from einsmith.plan.recurrent.axes import CycleAxes, axes_in, matched, unique
from einsmith.plan.recurrent.group import (
    MemberRead,
    RecurrenceGroup,
    StepMember,
    padded_points,
)
from einsmith.plan.recurrent.linear import is_scanned

_MOST_TERMS, _MOST_HELD = 1 << 14, 1 << 13
"""Over the whole axes: the terms of one member's step, and its elements."""
_MOST_WHOLE_AXES, _MOST_MEMBERS = 4, 48
_MOST_JOINED = 256
"""A follower's sum makes a parallel axis whole, if a block then holds no more points than this."""
_MOST_EXTRA = 8
"""A follower may do so many times the work of what it reads."""
_LEAST_SHRINKING = 2
_GPU_RINGS, _CPU_RINGS = 24 * 1024, 1 << 20
_PRODUCT_LAUNCHES = 4
"""A product with shared weights that takes as long as so many launches is left to a matrix unit."""

_Places: TypeAlias = tuple[Expr, ...]
"""For each dimension of a tensor: its place, as in `CycleAxes`."""


@dataclass(frozen=True)
class RecurrenceFrame:
    """A recurrence with its followers so far. Its group has no writes yet."""

    group: RecurrenceGroup
    device: Device
    places: Mapping[Tensor, _Places]
    values: Mapping[Tensor, Expr]
    """Each tensor's element at its `places`."""
    pointwise: Mapping[Tensor, Statement]
    """The followers that are no members: each is computed where it is read or stored."""

    @staticmethod
    def of(
        cycle: Recurrence, device: Device, assumptions: Iterable[Expr]
    ) -> RecurrenceFrame | None:
        if not _is_plain_cycle(cycle):
            return None
        axes = CycleAxes.of(cycle)
        if len(axes.whole) > _MOST_WHOLE_AXES or not {*assumptions} >= {*axes.bounds}:
            return None
        empty = RecurrenceGroup(
            "recurrence",
            (*axes.state, axes.time),
            (),
            members=(),
            whole=axes.whole,
            is_reversed=cycle.is_reversed,
            position=axes.time,
            length=axes.time.extent,
        )
        frame = RecurrenceFrame(empty, device, {}, {}, {})._with_members(
            cycle.statements, axes.maps
        )
        is_heavy = any(_wants_matrix_unit(s, cycle.axis(s), device) for s in cycle.statements)
        return frame if frame._fits([]) and not is_heavy else None

    def with_recurrence(self, cycle: Recurrence) -> RecurrenceFrame | None:
        """With another elementwise recurrence over the same axes, which takes the same steps."""
        group, alone = self.group, RecurrenceFrame.of(cycle, self.device, ())
        if alone is None or alone.group.whole or alone.group.rings:
            return None
        if (cycle.is_reversed, cycle.length) != (group.is_reversed, group.length):
            return None
        statements = [self._with_inlined(each) for each in cycle.statements]
        maps = CycleAxes.of(cycle).maps
        if (common := self._common(statements, maps, alone.group.time)) is None:
            return None
        used = axes_in(common.values())
        if {*common} != {*alone.group.axes} or not {*group.parallel} <= {*used} <= {*group.axes}:
            return None
        moved = [{axis: substitute(place, common) for axis, place in own.items()} for own in maps]
        both = self._with_members(statements, moved)
        # Two parallel scans beat one loop.
        *apart, together = (is_scanned(each.group, self.device) for each in (self, alone, both))
        is_good = len({*used}) == len(used) and (together or not all(apart))
        return both if is_good and both._fits([]) else None

    def _common(
        self, statements: Sequence[Statement], maps: Sequence[Mapping[Axis, Expr]], time: Axis
    ) -> dict[Expr, Expr] | None:
        """This frame's place for each axis of another: as its reads say, or else by its shape."""
        common: dict[Expr, Expr] = {time: self.group.time}
        readers = [any(read.tensor in self.places for read in each.reads) for each in statements]
        links = [
            (own, self._followed(each))
            for each, own, reads in zip(statements, maps, readers, strict=True)
            if reads
        ]
        first, (tensor, places) = statements[0], next(iter(self.places.items()))
        if not links and first.tensor.shape == tensor.shape:
            links = [(maps[0], dict(zip(first.axes, places, strict=True)))]
        for own, ours in links:
            pairs = [(own[axis], place) for axis, place in (ours or {}).items() if own[axis].free]
            if not pairs or any(common.setdefault(*pair) is not pair[1] for pair in pairs):
                return None
        return common

    def with_follower(self, statement: Statement, is_stored: bool) -> RecurrenceFrame | None:
        """With a statement that reads it, if that can run in step and gains by doing so.

        `is_stored` tells whether the state that it reads reaches memory in any case.
        """
        if not _is_plain(statement):
            return None
        statement = self._with_inlined(statement)
        if (own := self._followed(statement)) is None:
            return None
        group, places = self.group, tuple(own[axis] for axis in statement.axes)
        fresh = tuple(axis for axis in axes_in(own.values()) if axis not in group.axes)
        whole, folded = (*group.whole, *fresh), axes_in(own[each] for each in statement.reduced)
        for axis in folded if group.time not in folded else ():
            if isinstance(axis.extent, int) and axis in group.parallel:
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

    def _with_inlined(self, statement: Statement) -> Statement:
        def inlined(read: Read) -> Expr | None:
            if (source := self.pointwise.get(read.tensor)) is None:
                return None
            return substitute(source.value, dict(zip(source.axes, read.indices, strict=True)))

        return replace(statement, value=rewrite_each(Read, statement.value, inlined))

    def _converted(self, value: Expr, own: Mapping[Axis, Expr]) -> Expr:
        """In terms of the frame's axes and members."""
        time = self.group.time

        def located(read: Read) -> Expr | None:
            if (places := self.places.get(read.tensor)) is None:
                return None
            lag = abs(Linear.of(read.indices[places.index(time)]).constant)
            pairs = zip(read.indices, places, strict=True)
            others = ((index, axes_in([place])) for index, place in pairs if place is not time)
            indices = tuple(digit for index, axes in others for digit in _digits(index, axes))
            return MemberRead(read.tensor.name, read.dtype, lag, indices)

        return rewrite_each(Read, substitute(value, own), located)

    def _with_members(
        self, statements: Sequence[Statement], maps: Sequence[Mapping[Axis, Expr]]
    ) -> RecurrenceFrame:
        pairs = list(zip(statements, maps, strict=True))
        places = {each.tensor: tuple(own[axis] for axis in each.axes) for each, own in pairs}
        frame = replace(self, places={**self.places, **places})
        for statement, own in pairs:
            frame = frame._with_member(statement, own)
        return frame

    def _with_member(self, statement: Statement, own: Mapping[Axis, Expr]) -> RecurrenceFrame:
        tensor, time = statement.tensor, self.group.time
        axes = tuple(axis for axis in axes_in(self.places[tensor]) if axis is not time)
        reduced = axes_in(own[each] for each in statement.reduced)
        value, combine = self._converted(statement.value, own), statement.combine
        if combine and combine.gives_index and not reduced:
            value = const(0, INT64)
        member = StepMember(tensor.name, tensor.dtype, axes, value, combine if reduced else None)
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
                shift = Linear.of(index).constant * (place is group.time)
                found = matched(as_expr(index - shift), place)
                if found is None or (shift and (shift > 0) != group.is_reversed):
                    return None
                if any(own.setdefault(axis, each) is not each for axis, each in found.items()):
                    return None
        if len({*axes_in(own.values())}) < len(axes_in(own.values())):
            return None
        for axis in (axis for axis in every if axis not in own):
            taken = axes_in(own.values())
            alike = (a for a in group.whole if a.extent == axis.extent and a not in taken)
            own[axis] = next(alike, None) or unique(axis, [*group.axes, *taken])
            if own[axis] not in group.whole and not (isinstance(axis.extent, int) and axis.extent):
                return None
        return own

    def _gains(self, statement: Statement, own: Mapping[Axis, Expr], is_stored: bool) -> bool:
        group = self.group
        sizes = {t: elements(t) for t in self.places if t != statement.tensor}
        read = max(sizes[each.tensor] for each in statement.reads if each.tensor in sizes)
        work = points(axes_in(own.values()))
        if not statement.reduced:
            return work <= read
        member = group.members[-1]
        if work > max(_MOST_EXTRA * read, *sizes.values()):
            return False
        if set(member.reduced) <= set(group.whole):
            return len(member.reduced) < 2 or not (member.combine and member.combine.gives_index)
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
        if group.ring_bytes() > room or len(group.members) > _MOST_MEMBERS:
            return False
        # Any tensor may have to be stored.
        loaded = find(Read, *group.expressions, *self.values.values())
        return takes_all(device, [*(read.tensor for read in loaded), *self.places])


def _digits(index: Expr, axes: tuple[Axis, ...]) -> list[Expr]:
    if len(axes) < 2:
        return [index] * len(axes)
    return [as_expr(index // axes[1].extent), as_expr(index % axes[1].extent)]


def _is_plain_cycle(cycle: Recurrence) -> bool:
    every = [axis for each in cycle.statements for axis in (*each.axes, *each.reduced)]
    is_empty = cycle.length == 1 or any(axis.extent == 0 for axis in every)
    return not is_empty and all(map(_is_plain, cycle.statements))


def _is_plain(statement: Statement) -> bool:
    if statement.fault or statement.is_stored or statement.is_scatter:
        return False
    if has_memberships(*statement.expressions):
        return False
    is_indexed = statement.combine in (Combine.ARGMAX, Combine.ARGMIN)
    is_ranked = statement.rank is not None
    return statement.guard is TRUE and not (is_ranked or (is_indexed and statement.reduced[1:]))


def _wants_matrix_unit(statement: Statement, time: Axis, device: Device) -> bool:
    is_weighted = any(time not in read.free for read in statement.reads)
    terms = points(axis for axis in (*statement.axes, *statement.reduced) if axis is not time)
    is_long = terms / scalar_rate(device) > _PRODUCT_LAUNCHES * launch_seconds(device)
    return is_long and is_weighted and is_product(statement) and points(statement.reduced) >= 32
