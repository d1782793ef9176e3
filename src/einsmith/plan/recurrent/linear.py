"""A parallel scan for a recurrence that is linear in its state, by reduce-then-scan.

    h = a * h' + x   ->   each chunk's steps composed into one;  a recurrence over the chunks;
                          then each chunk again, from the state that enters it

Composed gates may overflow, or cancel, where the loop's values do not. So the last pass compares
the state that leaves each chunk with the one that entered the next. If any differ by more than
rounding explains, a further kernel runs the plain loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, all_of, apply, const, is_finite, promote, select
from einsmith.ir.dtypes import INT32, DType
from einsmith.ir.expr import Apply, Axis, Expr, Read, Tensor, as_expr, ceil_div, ceil_pow2
from einsmith.ir.terms import Term, where
from einsmith.ir.walk import hint, rewrite_each, substitute, walk
from einsmith.plan.group import Write, label, points
from einsmith.plan.limits import takes_all
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup, StepMember
from einsmith.plan.recurrent.scalarise import scalarised
from einsmith.plan.recurrent.semirings import SEMIRINGS, Semiring

_MOST_COMPONENTS = 8
_FEW_FOR_A_UNIT, _ENOUGH_FOR_A_UNIT = 48, 256
"""Elements of the state, for each multiprocessor: too few, and what the chunks make of them."""
_SHORTEST_CHUNK, _LONGEST_CHUNK, _LEAST_CHUNKS = 64, 1 << 13, 64
_CPU_CHUNK, _CPU_STEPS, _CPU_IDLE = 1 << 12, 1 << 18, 4
_SLACK = 16
"""A state may be off by so many roundings for each step of a chunk."""

_Component: TypeAlias = tuple[str, int]
"""One number of the state: a member at a lag."""
_Homogeneous: TypeAlias = Mapping[str, Expr]
"""The value of each member of the cycle, without the terms that do not depend on the state."""


def scanned(group: RecurrenceGroup, device: Device) -> list[RecurrenceGroup]:
    """The groups of a parallel scan where that is faster, and otherwise the group itself."""
    if (scan := _scan(group, device)) is None:
        return [group]
    found = scan.checked() if scan.dtype.is_float else scan.unchecked()
    return found if all(takes_all(device, each.tensors) for each in found) else [group]


def is_scanned(group: RecurrenceGroup, device: Device) -> bool:
    return _scan(group, device) is not None


def _scan(group: RecurrenceGroup, device: Device) -> _Scan | None:
    if not _chunk_size(group, device):
        return None
    for own in filter(None, (group, scalarised(group, _MOST_COMPONENTS**2))):
        for semiring in SEMIRINGS:
            if (parts := _homogeneous(own, semiring)) and (size := _chunk_size(own, device)):
                return _Scan(own, semiring, parts, size, device)
    return None


def _chunk_size(group: RecurrenceGroup, device: Device) -> int:
    """0 where the state alone gives the device enough to do, or the steps are few."""
    width, length = points(group.state_axes), hint(group.length)
    if not device.is_gpu:
        is_idle = width * _CPU_IDLE <= device.units
        return _CPU_CHUNK if is_idle and length >= _CPU_STEPS else 0
    if width >= _FEW_FOR_A_UNIT * device.units or length < _LEAST_CHUNKS * _SHORTEST_CHUNK:
        return 0
    size = ceil_pow2(length * width // (_ENOUGH_FOR_A_UNIT * device.units)) // 2
    return min(max(size, _SHORTEST_CHUNK), _LONGEST_CHUNK)


def _homogeneous(group: RecurrenceGroup, semiring: Semiring) -> _Homogeneous | None:
    """None unless each element of the state is linear in its own earlier values."""
    states = [each for each in group.members if group.depths[each.name]]
    needed = group.needed_by(each.read() for each in states)
    cycle = [each for each in group.members if each.name in needed]
    kinds = {(frozenset(each.axes), each.dtype.computed) for each in cycle}
    if group.rings or len(kinds) != 1 or any(each.reduced for each in cycle):
        return None
    count = sum(group.depths[each.name] for each in states)
    if count > _MOST_COMPONENTS or not semiring.takes(cycle[0].dtype):
        return None
    names = {each.name for each in cycle}
    parts: dict[Expr, Expr] = {}
    for node in walk(*(each.value for each in cycle)):
        if isinstance(node, MemberRead) and node.name in names:
            parts[node] = node
        elif any(child in parts for child in node.children):
            if not isinstance(node, Apply) or (part := semiring.part(node, parts)) is None:
                return None
            parts[node] = part
    return {each.name: parts.get(each.value, const(semiring.zero, each.dtype)) for each in cycle}


@dataclass
class _Scan:
    group: RecurrenceGroup
    semiring: Semiring
    parts: _Homogeneous
    size: int
    device: Device

    def __post_init__(self) -> None:
        group, first = self.group, self.group.named[next(iter(self.parts))]
        self.name, self.dtype = first.name, first.dtype.computed
        self.components: list[_Component] = [
            (name, lag + 1) for name in self.parts for lag in range(group.depths[name])
        ]
        self.chunk = Axis(f"{label(group.time)} chunk", ceil_div(group.length, self.size))
        self.axes = (self.chunk, *first.axes)
        self.time = Axis(group.time.name, self.size)
        self.is_last = apply("eq", self.time, 0 if group.is_reversed else self.size - 1)
        count = len(self.components)
        self.runs = 1 + count + self.semiring.tracks_infinities(self.dtype)
        """From a state of zeros; then without inputs, from each unit state and from infinities."""
        self.composed = self._scratch("composed", self.runs * count)
        self.leaving = self._scratch("leaving", count)
        self.chunked = self._in_chunks()

    def _scratch(self, role: str, count: int) -> Tensor:
        shape = (count, *(axis.extent for axis in self.axes))
        return Tensor.dense(f"{self.name} {role}", self.dtype, shape)

    def _lifted(self, value: Expr) -> Expr:
        def widened(read: MemberRead) -> Expr:
            return read.rebuilt((self.chunk, *read.indices))

        position = self.chunk * self.size + self.time
        return substitute(rewrite_each(MemberRead, value, widened), {self.group.time: position})

    def _in_chunks(self) -> RecurrenceGroup:
        """The same steps, with all chunks side by side. No state enters them yet."""
        group, chunk, old = self.group, self.chunk, self.group.time
        totals = {each.name: each for each in group.members if old in each.reduced}

        def member(each: StepMember) -> StepMember:
            each = each.mapped(self._lifted)
            if each.name not in totals:
                return replace(each, axes=(chunk, *each.axes))
            others = (axis for axis in each.reduced if axis is not old)
            return replace(each, reduced=(*others, chunk, self.time))

        def write(each: Write) -> Write:
            is_total = isinstance(each.value, MemberRead) and each.value.name in totals
            return each if is_total else each.mapped(self._lifted)

        return replace(
            group,
            axes=(chunk, *group.state_axes, self.time),
            writes=tuple(map(write, group.writes)),
            members=tuple(map(member, group.members)),
            replayed=tuple(map(member, group.replayed)),
            position=self._lifted(old),
        )

    def _starting(self, member: StepMember, values: Callable[[int], Expr]) -> StepMember:
        """`values` gives each component's, by its number."""
        own = (at for at, (name, _) in enumerate(self.components) if name == member.name)
        return replace(member, starts=tuple(promote(values(at), member.dtype) for at in own))

    def _ends(self, members: Mapping[str, StepMember]) -> list[Expr]:
        """The state after a step."""
        return [promote(members[n].read(lag - 1), self.dtype) for n, lag in self.components]

    def _composing(self) -> RecurrenceGroup:
        members, writes, count = list[StepMember](), list[Write](), len(self.components)
        for run in range(self.runs):

            def start(at: int, run: int = run) -> Expr:
                unit = self.semiring.one if run == at + 1 else self.semiring.zero
                return const(math.inf if run > count else unit, self.dtype)

            def renamed(read: MemberRead, run: int = run) -> Expr | None:
                return replace(read, name=f"{read.name} {run}") if read.name in self.parts else None

            own = {}
            for name, part in self.parts.items():
                member = self._starting(self.chunked.named[name], start)
                value = self._lifted(part) if run else member.value
                value = rewrite_each(MemberRead, value, renamed)
                if 0 < run <= count < self.runs - 1 and not self.device.is_gpu:
                    # A decaying gate would end among the subnormals, where a CPU is very slow.
                    is_lost = abs(Term(value)) < _tiny(self.dtype) / _epsilon(self.dtype)
                    value = where(is_lost, 0, Term(value)).expr
                own[name] = replace(member, name=f"{name} {run}", value=value)
            members += own.values()
            for at, end in enumerate(self._ends(own), run * count):
                writes.append(Write(self.composed, (as_expr(at), *self.axes), end, self.is_last))
        return replace(self.chunked, members=tuple(members), writes=tuple(writes)).pruned()

    def _carrying(self) -> list[RecurrenceGroup]:
        """The recurrence over the chunks. With many of them, it is a parallel scan itself."""
        count, (chunk, *axes) = len(self.components), self.axes
        zero = const(self.semiring.zero, self.dtype)
        blanks = [
            StepMember(f"{self.name} carry{at}", self.dtype, tuple(axes), zero)
            for at in range(count)
        ]
        has_begun = _has_before(chunk, self.group.is_reversed)
        before = [select(has_begun, each.read(1), zero) for each in blanks]
        members, parts = [], {}
        for at, blank in enumerate(blanks):
            rows = (as_expr(run * count + at) for run in range(self.runs))
            given, *gates = (Read(self.composed, (row, *self.axes)) for row in rows)
            parts[blank.name] = self.semiring.applied(gates, before)
            members.append(
                replace(blank, value=apply(self.semiring.plus, parts[blank.name], given))
            )
        writes = (
            Write(self.leaving, (as_expr(at), *self.axes), each.read())
            for at, each in enumerate(members)
        )
        group = RecurrenceGroup(
            "recurrence",
            (*axes, chunk),
            tuple(writes),
            members=tuple(members),
            whole=(),
            is_reversed=self.group.is_reversed,
            position=chunk,
            length=chunk.extent,
        )
        size = self.device.is_gpu and _chunk_size(group, self.device)
        return (
            _Scan(group, self.semiring, parts, size, self.device).unchecked() if size else [group]
        )

    def _finishing(self) -> RecurrenceGroup:
        chunk, *axes = self.axes
        before = as_expr(chunk + (1 if self.group.is_reversed else -1))

        def entering(at: int) -> Expr:
            return Read(self.leaving, (as_expr(at), before, *axes))

        members = tuple(self._starting(each, entering) for each in self.chunked.members)
        return replace(self.chunked, members=members)

    def unchecked(self) -> list[RecurrenceGroup]:
        return [self._composing(), *self._carrying(), self._finishing()]

    def checked(self) -> list[RecurrenceGroup]:
        first, *carrying, last = self.unchecked()
        flag, here = Tensor.dense(f"{self.name} strayed", INT32, (1,)), (as_expr(0),)
        is_first = all_of([self.is_last, *(apply("lt", axis, 1) for axis in self.axes)])
        first = replace(first, writes=(*first.writes, Write(flag, here, const(0, INT32), is_first)))
        ends = [Term(each) for each in self._ends(last.named)]
        zero = const(0, self.dtype)
        peak = StepMember(f"{self.name} peak", self.dtype, self.axes, zero, starts=(zero,))
        # A NaN or an infinity leaves it as it is.
        size = reduce(Term.__add__, map(abs, ends))
        grows = (size > Term(peak.read(1))) & Term(is_finite(size.expr))
        peak = replace(peak, value=where(grows, size, Term(peak.read(1))).expr)
        slack = Term(peak.read()) * (_SLACK * self.size * _epsilon(self.dtype)) + _tiny(self.dtype)
        strays: Expr = FALSE
        for at, end in enumerate(ends):
            wanted = Term(Read(self.leaving, (as_expr(at), *self.axes)))
            agrees = (
                (abs(end - wanted) <= slack) | end.equals(wanted) | (end.is_nan & wanted.is_nan)
            )
            strays = apply("or", strays, (~agrees).expr)
        is_used = _has_before(self.chunk, not self.group.is_reversed)
        guard = all_of([self.is_last, is_used, strays])
        check = Write(flag, here, const(1, INT32), guard, shared=True)
        last = replace(last, members=(*last.members, peak), writes=(*last.writes, check))
        loop = replace(self.group, condition=apply("ne", Read(flag, here), const(0, INT32)))
        return [first, *carrying, last, loop]


def _has_before(axis: Axis, is_reversed: bool) -> Expr:
    return apply("lt", axis, axis.extent - 1) if is_reversed else apply("le", 1, axis)


def _epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).eps) / 2


def _tiny(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).tiny)
