"""What one step of a recurrence computes and moves, by the axes that each part spans."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from einsmith.codegen.access import stride
from einsmith.ir.expr import Apply, Axis, Expr, Read
from einsmith.ir.operations import COSTLY
from einsmith.ir.walk import find, hint, walk
from einsmith.lower.recurrent.flow import StepFlow, word_type
from einsmith.lower.recurrent.tiles import vector_width
from einsmith.plan.group import points
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup, StepMember

AxisSet: TypeAlias = frozenset[Axis]
Sizes: TypeAlias = Mapping[Axis, int]

_FREE = frozenset({"pin", "promote", "neg", "abs"})
_LEAST_FOLDED, _LARGE_PARTS = 16, 4
"""The terms that a block should fold into each part that it stores."""
_ACCURATE, _APPROXIMATE = 10, 2
"""The instructions of a costly function on a GPU."""


def size_of(axes: Iterable[Axis], sizes: Sizes) -> int:
    return math.prod(sizes.get(axis, 1) for axis in axes)


@dataclass(frozen=True)
class StepAccess:
    """A tensor that each step loads or stores."""

    axes: AxisSet
    itemsize: int
    run: tuple[Axis, ...]
    """The axes along which it is contiguous, the innermost first. One may be the steps'."""
    width: int
    """The elements of its widest aligned vector."""
    is_stored: bool = False

    @property
    def registers(self) -> float:
        """Those that an element takes on its way."""
        return max(self.itemsize / 4, 1 / self.width)

    def run_bytes(self, sides: Sizes) -> int:
        """The neighbouring bytes that a tile takes."""
        total = self.itemsize
        for axis in self.run:
            total *= min(sides.get(axis, 1), hint(axis.extent))
            if sides.get(axis, 1) < hint(axis.extent):
                break
        return total


@dataclass(frozen=True)
class Operations:
    """For each set of axes: plain operations, and calls of costly functions."""

    plain: Counter[AxisSet]
    costly: Counter[AxisSet]

    def count(self, sizes: Sizes) -> tuple[int, int]:
        plain, costly = (
            sum(count * size_of(axes, sizes) for axes, count in own.items())
            for own in (self.plain, self.costly)
        )
        return plain, costly


class StepWork:
    def __init__(self, group: RecurrenceGroup) -> None:
        self.group, self.flow = group, StepFlow.of(group)
        flow, self._state = self.flow, frozenset(group.state_axes)
        members = [each.value for each in group.named.values()]
        self.inside = self._operations(members, {*flow.invariants, *flow.feeds})
        edge = [*flow.feeds, *(write.value for write in flow.regular)]
        self.outside = self._operations(edge, set())
        """The work of the feeds and of the epilogue."""
        loads = [read for read in find(Read, *edge) if group.time in read.free]
        self.accesses = [self._access(read) for read in loads]
        self.accesses += [self._access(Read(w.tensor, w.indices), True) for w in flow.regular]
        self.feeds = [self._held(each) for each in flow.feeds]
        self.invariants = [self._held(each) for each in flow.invariants]
        self.folds = [each for each in group.named.values() if each.combine]
        states = (each.read() for each in group.named.values() if group.depths[each.name])
        self.cyclic = group.needed_by(states)
        """The members that the next step waits for."""
        self.path = self._path(group.members) + self._path(group.replayed)
        """The operations from one state to the next, apart from folds."""

    def _held(self, value: Expr) -> tuple[AxisSet, int]:
        """Its axes, and the words of an element."""
        return value.free & self._state, word_type(value.dtype).itemsize // 4

    def _operations(self, roots: list[Expr], known: set[Expr]) -> Operations:
        found = Operations(Counter(), Counter())
        for node in walk(*roots, stop=lambda node: node in known or node.is_index):
            if isinstance(node, Apply) and not (node in known or node.is_index):
                found.plain[node.free & self._state] += _instructions(node)
                found.costly[node.free & self._state] += _is_costly(node)
        return found

    def _access(self, read: Read, is_stored: bool = False) -> StepAccess:
        run, reach = [], 1
        for axis in sorted(set(self.group.axes) & read.free, key=lambda a: stride(read, a)):
            if stride(read, axis) != reach:
                break
            run.append(axis)
            reach *= points([axis])
        axes, width = read.free & self._state, vector_width(read, run[0]) if run else 1
        return StepAccess(axes, read.dtype.itemsize, tuple(run), width, is_stored)

    def _path(self, members: tuple[StepMember, ...]) -> int:
        ends: dict[str, int] = {}
        names = {each.name for each in members if each.name in self.cyclic}
        for member in (each for each in members if each.name in names):
            waits: dict[Expr, int] = {}
            for node in walk(member.value):
                if isinstance(node, MemberRead) and node.name in names:
                    waits[node] = 0 if node.lag else ends.get(node.name, 0)
                elif own := [waits[child] for child in node.children if child in waits]:
                    waits[node] = max(own) + (_instructions(node) if isinstance(node, Apply) else 8)
            ends[member.name] = waits.get(member.value, 0)
        return max(ends.values(), default=0)

    def parts(self, member: StepMember, sides: Sizes) -> int:
        """How many blocks share a fold."""
        shared = self.group.shared_axes(member)
        return math.prod(-(-points([axis]) // sides.get(axis, 1)) for axis in shared)

    def memory_penalty(self, sides: Sizes) -> float:
        """A factor on the time of a tiling whose parts would be nearly as large as the state."""
        for member in (each for each in self.folds if self.group.time not in each.reduced):
            parts = self.parts(member, sides)
            if parts > 1 and _LEAST_FOLDED * (parts - 1) >= points(member.reduced):
                return _LARGE_PARTS
        return 1

    def blocks(self, sides: Sizes) -> int:
        return math.prod(-(-points([axis]) // sides.get(axis, 1)) for axis in self.group.parallel)

    def merged_bytes(self, sides: Sizes) -> int:
        """Those of the parts, which are stored and then read."""
        total = 0
        for write in self.group.writes:
            if (member := self.group.folded(write)) and (parts := self.parts(member, sides)) > 1:
                steps = 1 if self.group.time in member.reduced else points([self.group.time])
                total += 2 * parts * points(member.axes) * steps * member.dtype.computed.itemsize
        return total


def _is_costly(node: Apply) -> bool:
    return node.name.removeprefix("approx_") in COSTLY


def _instructions(node: Apply) -> int:
    if _is_costly(node):
        is_rough = node.dtype.is_narrow_float or node.name.startswith("approx_")
        return _APPROXIMATE if is_rough else _ACCURATE
    is_fused = node.name == "add" and any(getattr(arg, "name", "") == "mul" for arg in node.args)
    return int(node.name not in _FREE and not is_fused)
