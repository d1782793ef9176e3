"""A statement with ragged loops as a group, and the loop nest that lowering reads from it.

y[I, N] +=! v[J] * x[col[J], N] where J in range(p[I], p[I + 1])
->   rows I;  one loop, over J;  N is free to be a tile's columns
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, all_of, identity
from einsmith.ir.expr import Axis, Expr, Fold, Read
from einsmith.ir.ragged import (
    AxisRange,
    GuardedTerm,
    conditions_of,
    guarded_by,
    nested,
    ranges_in,
    unchecked,
)
from einsmith.ir.walk import find
from einsmith.plan.cost import operations, size_in_bytes
from einsmith.plan.faults import index_checks
from einsmith.plan.group import Group, Write, elements, points
from einsmith.plan.inline import DefUseGraph, Expansion
from einsmith.plan.merge import Draft
from einsmith.plan.scatter import is_serial

_CHEAP_OPERATIONS = 3


@dataclass(frozen=True)
class RaggedNest:
    rows: tuple[Axis, ...]
    """The group's axes that the first range varies with."""
    outer: tuple[Axis, ...]
    """The owners that a serial scatter takes in order."""
    loops: tuple[AxisRange, ...]
    inner: tuple[Axis, ...]
    """The other reduced axes."""
    gate: Expr
    """Over the rows. Where it fails, the first range is empty."""
    write: Write
    """As it is for the members. A scatter's is done for each."""
    fold: Fold | None
    checks: tuple[Write, ...]

    @property
    def is_serial(self) -> bool:
        """Whether it is a scatter whose points may meet, and has no atomics."""
        axes = (*self.outer, *(each.axis for each in self.loops), *self.inner)
        meets = any(axis not in self.write.indices for axis in axes)
        return self.fold is None and not self.write.shared and meets

    @property
    def body(self) -> Expr:
        return self.fold.body if self.fold else self.write.value

    @property
    def reads(self) -> list[Read]:
        """The accesses of each member, a scatter's own among them."""
        own = [] if self.fold else [Read(self.write.tensor, self.write.indices)]
        return find(Read, *own, self.body)

    @property
    def usual_lengths(self) -> list[int]:
        probe = (
            self.body if self.fold else Read(self.write.tensor, (*self.write.indices, self.body))
        )
        return [each.usual_length(probe) for each in self.loops]

    def traffic(self, group: Group) -> int:
        """The bytes that the group must move: each tensor once, as far as it is touched."""
        tensors = {self.write.tensor, *(read.tensor for read in group.reads)}
        most = self.terms(group) + points(group.axes)
        return sum(min(size_in_bytes(each), most * each.dtype.itemsize) for each in tensors)

    def terms(self, group: Group) -> int:
        """About how many the whole group has."""
        count = points((*group.axes, *self.outer, *self.inner))
        for length in self.usual_lengths:
            count *= length
        return count


@lru_cache(maxsize=64)
def ragged_nest(group: Group) -> RaggedNest:
    *checks, write = group.writes
    fold = write.value if isinstance(write.value, Fold) else None
    neutral = identity(fold.combine, fold.dtype) if fold else FALSE
    conditions, term = conditions_of(fold.body if fold else write.guard, neutral)
    ranges = ranges_in(conditions)
    loops = nested(ranges, group.axes if fold else None)
    rows = tuple(axis for axis in group.axes if axis in loops[0].owners)
    dense = [axis for axis in group.reduced if axis not in {each.axis for each in loops}]
    outer = tuple(axis for axis in dense if any(axis in each.owners for each in loops))
    gates = [each for each in conditions if each.free <= set(rows)]
    rest = GuardedTerm(tuple(each for each in conditions if each not in gates), term).within(loops)
    body = guarded_by(rest.conditions, rest.term, neutral)
    if fold:
        write = replace(write, value=(fold := Fold(fold.combine, fold.axes, body)))
    else:
        write = replace(write, guard=body)
    inner = tuple(axis for axis in dense if axis not in outer)
    return RaggedNest(rows, outer, tuple(loops), inner, all_of(gates), write, fold, tuple(checks))


def ragged_draft(
    graph: DefUseGraph, at: int, expansion: Expansion, device: Device
) -> Draft | tuple[int, str]:
    """The statement's group, or a producer to store first and the reason."""
    group, statements = _group(graph, at, expansion, device.is_gpu), graph.statements
    if folds := [each for each in expansion.copies if statements[each].reduced]:
        return max(folds), "a ragged loop reads it"
    terms, inlined = ragged_nest(group).terms(group), dict[int, list[tuple[Expr, ...]]]()
    for each, copies in sorted(expansion.copies.items(), reverse=True):
        size, work = elements(statements[each].tensor), max(map(operations, copies.values()))
        if work > _CHEAP_OPERATIONS and 2 * size <= terms:
            return each, "computing it again for each use would cost more than storing it"
        # One that spans far more points than the loop visits must never be stored for its sake.
        inlined |= {each: list(copies)} if size <= 2 * terms else {}
    return Draft(group, group.axes, group.writes, (at,), inlined, is_fixed=True)


def _group(graph: DefUseGraph, at: int, expansion: Expansion, is_gpu: bool) -> Group:
    """It checks its own indices, since a pass of its own would read them all again."""
    statement = graph.statements[at]
    axes, write = expansion.write(at)
    write = write.mapped(unchecked)
    checks = [
        Write(write.tensor, (), expansion.expand(unchecked(failed)), fault=message)
        for message, failed in index_checks(statement)
    ]
    if not statement.is_scatter:
        return Group("ragged", axes, (*checks, write), statement.reduced)
    ranged = [each.axis for each in GuardedTerm.of(statement).ranges]
    racing = [axis for axis in axes if axis not in (statement.indices or ())]
    serial = is_serial(statement, is_gpu, graph.prepared.deterministic) and not statement.is_unique
    looped = tuple(axis for axis in axes if axis in ranged or (serial and axis in racing))
    write = replace(write, shared=bool(racing) and not serial)
    parallel = tuple(axis for axis in axes if axis not in looped)
    return Group("ragged", parallel, (*checks, write), looped)
