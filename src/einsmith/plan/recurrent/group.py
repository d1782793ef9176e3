"""The group of a recurrence that runs in one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Expr, Size, Tensor, ceil_pow2
from einsmith.ir.walk import find
from einsmith.plan.group import Group, Write, expressions_of, points

LONGEST_HELD_LAG = 4
"""A state that is read from further back is kept in a ring, and not in registers."""


@dataclass(frozen=True, eq=False)
class MemberRead(Expr):
    """An element of a member, as it was `lag` steps earlier."""

    name: str
    dtype: DType
    lag: int
    indices: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def rebuilt(self, children: tuple[Expr, ...]) -> Expr:
        return MemberRead(self.name, self.dtype, self.lag, children)


def capacity(axis: Axis) -> int:
    """The most points that a whole axis may have. See `axes.with_bounded_states`."""
    return axis.extent if isinstance(axis.extent, int) else ceil_pow2(points([axis]))


def padded_points(axes: Iterable[Axis]) -> int:
    return math.prod(ceil_pow2(points([axis])) for axis in axes)


def has_members(value: Expr) -> bool:
    return bool(value.kinds & MemberRead.bit)


@dataclass(frozen=True)
class StepMember:
    """A tile that each step computes: `value`, folded by `combine` over `reduced`.

    One that is reduced over the steps, or over an axis that blocks share, is only ever stored.
    """

    name: str
    dtype: DType
    axes: tuple[Axis, ...]
    value: Expr
    combine: Combine | None = None
    reduced: tuple[Axis, ...] = ()
    starts: tuple[Expr, ...] = ()
    """What a first step reads at a lag of 1, 2 and so on. Without it, a guard hides that read."""

    def read(self, lag: int = 0) -> MemberRead:
        return MemberRead(self.name, self.dtype, lag, self.axes)

    def mapped(self, change: Callable[[Expr], Expr]) -> StepMember:
        return replace(self, value=change(self.value), starts=tuple(map(change, self.starts)))


@dataclass(frozen=True, kw_only=True)
class RecurrenceGroup(Group):
    """Its `axes` are the state's, and then the steps'. A write takes place at each point of the
    axes that it mentions."""

    members: tuple[StepMember, ...]
    """In the order of one step."""
    whole: tuple[Axis, ...]
    """The axes that a block holds all of. Along the others, no value moves."""
    is_reversed: bool
    position: Expr
    length: Size
    """The step's place in the whole sequence, which counts only below `length`. A parallel scan
    cuts that sequence into chunks; otherwise these are `time` and its extent."""
    replayed: tuple[StepMember, ...] = ()
    """A recurrence in the other direction. It starts afresh for each `period` steps."""
    period: int = 0
    condition: Expr = TRUE
    """The kernel does nothing unless it holds."""

    @property
    def time(self) -> Axis:
        return self.axes[-1]

    @property
    def state_axes(self) -> tuple[Axis, ...]:
        return self.axes[:-1]

    @property
    def parallel(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.state_axes if axis not in self.whole)

    @property
    def is_chunked(self) -> bool:
        return self.position is not self.time

    @cached_property
    def expressions(self) -> list[Expr]:
        own = (e for each in self.named.values() for e in (each.value, *each.starts))
        return [*own, *expressions_of(self.writes), self.condition]

    @cached_property
    def named(self) -> dict[str, StepMember]:
        return {each.name: each for each in (*self.replayed, *self.members)}

    @cached_property
    def member_reads(self) -> list[MemberRead]:
        return find(MemberRead, *self.expressions)

    @cached_property
    def depths(self) -> dict[str, int]:
        """For each member, the greatest lag at which it is read. Those above 0 are the state."""
        depths = dict.fromkeys(self.named, 0)
        for read in self.member_reads:
            depths[read.name] = max(depths[read.name], read.lag)
        return depths

    def is_held(self, read: MemberRead) -> bool:
        """Whether each thread finds it in its own registers."""
        return read.indices == self.named[read.name].axes and read.lag <= LONGEST_HELD_LAG

    @cached_property
    def rings(self) -> dict[str, int]:
        """The members whose last steps lie in the block's memory, and the slots of each.

        One slot is spare, so that a step may write while slower threads still read the one before.
        """
        rings: dict[str, int] = {}
        for read in (read for read in self.member_reads if not self.is_held(read)):
            rings[read.name] = max(rings.get(read.name, 0), read.lag + 2)
        return rings

    def ring_bytes(self) -> int:
        """What its rings take, with one point of each parallel axis."""
        own = ((self.named[name], slots) for name, slots in self.rings.items())
        return sum(
            slots * max(each.dtype.itemsize, 4) * padded_points({*each.axes} & {*self.whole})
            for each, slots in own
        )

    def shared_axes(self, member: StepMember) -> tuple[Axis, ...]:
        """Its reduced axes of which a block may have only a part."""
        return tuple(axis for axis in member.reduced if axis in self.parallel)

    def folded(self, write: Write) -> StepMember | None:
        """The member that `write` stores, if that is a fold across steps or blocks."""
        member = self.named[write.value.name] if isinstance(write.value, MemberRead) else None
        return member if member and set(member.reduced) - set(self.whole) else None

    @property
    def tensors(self) -> list[Tensor]:
        return [*(read.tensor for read in self.reads), *(write.tensor for write in self.writes)]

    def mapped(self, change: Callable[[Expr], Expr], **fields: Any) -> RecurrenceGroup:
        return replace(
            self,
            members=tuple(each.mapped(change) for each in self.members),
            replayed=tuple(each.mapped(change) for each in self.replayed),
            writes=tuple(each.mapped(change) for each in self.writes),
            **fields,
        )

    def needed_by(self, roots: Iterable[Expr]) -> set[str]:
        """The members that `roots` depend on."""
        found: set[str] = set()
        pending = find(MemberRead, *roots)
        while pending:
            if (name := pending.pop().name) not in found:
                found.add(name)
                pending += find(MemberRead, self.named[name].value)
        return found

    def pruned(self) -> RecurrenceGroup:
        """Without the members that no write needs, and the axes that only those had."""
        needed = self.needed_by(expressions_of(self.writes))
        members = tuple(each for each in self.members if each.name in needed)
        replayed = tuple(each for each in self.replayed if each.name in needed)
        used = {axis for each in (*members, *replayed) for axis in (*each.axes, *each.reduced)}
        used.update(self.axes[-1:], *(each.free for each in expressions_of(self.writes)))
        return replace(
            self,
            axes=tuple(axis for axis in self.axes if axis in used),
            whole=tuple(axis for axis in self.whole if axis in used),
            members=members,
            replayed=replayed,
            period=self.period if replayed else 0,
        )
