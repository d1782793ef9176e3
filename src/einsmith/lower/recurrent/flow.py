"""How values reach a recurrence's steps and leave them, whatever the schedule.

h = exp(dt * A) * h' + sigmoid(x);  y = sum(h * c) * z
    invariant: A     feeds: dt, sigmoid(x), c     export: sum(h * c)     epilogue: y
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from einsmith.devices.device import Device
from einsmith.ir.dtypes import INT32, DType
from einsmith.ir.expr import Apply, Axis, Const, Expr, Param, Read, ceil_pow2
from einsmith.ir.walk import find, slope_hint, walk
from einsmith.plan.group import Write, expressions_of
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup, StepMember, has_members

_BATCHED_WORDS, _LONGEST_BATCH = 16, 16
"""Of the exports that a thread keeps in registers, and in steps."""


def word_type(dtype: DType) -> DType:
    """The type that a block's own memory can hold a value in, on any device."""
    return dtype.computed if dtype.computed.bits >= 32 else INT32


def widest(accesses: Iterable[Read]) -> Read:
    return max(accesses, key=lambda read: (len(read.free), read.dtype.itemsize))


@dataclass(frozen=True)
class BufferForm:
    stored: DType
    is_turned: bool = False
    """Whether neighbouring steps are neighbours in it, as they are in memory."""


@dataclass(frozen=True)
class StepFlow:
    group: RecurrenceGroup

    @staticmethod
    @lru_cache(maxsize=32)
    def of(group: RecurrenceGroup) -> StepFlow:
        return StepFlow(group)

    def axes_of(self, *values: Expr) -> tuple[Axis, ...]:
        """The state's axes that they depend on."""
        return tuple(a for a in self.group.state_axes if any(a in each.free for each in values))

    def _is_invariant(self, node: Expr) -> bool:
        return self.group.time not in node.free and not has_members(node)

    def _is_feed(self, node: Expr) -> bool:
        """Whether it needs no state, and is no larger than something that it reads."""
        if has_members(node) or self.group.time not in node.free:
            return False
        match node:
            case Apply("cast" | "promote", (narrow,)) if narrow.dtype.computed is node.dtype:
                return False  # its operand is the same feed, which others may share
        return any(read.free == node.free for read in find(Read, node))

    def _largest(self, is_wanted: Callable[[Expr], bool]) -> list[Expr]:
        def is_leaf(node: Expr) -> bool:
            return node.is_index or self._is_invariant(node) or self._is_feed(node)

        values = (each.value for each in self.group.named.values())
        found = (node for node in walk(*values, stop=is_leaf) if is_wanted(node))
        return [node for node in found if not (node.is_index or isinstance(node, Const | Param))]

    @cached_property
    def invariants(self) -> list[Expr]:
        """What all steps share."""
        return self._largest(self._is_invariant)

    @cached_property
    def feeds(self) -> list[Expr]:
        """What can be computed for many steps at once, before them."""
        return self._largest(self._is_feed)

    @cached_property
    def totals(self) -> list[Write]:
        """The writes of folds over the steps."""
        own = ((write, self.group.folded(write)) for write in self.group.writes)
        return [write for write, member in own if member and self.group.time in member.reduced]

    @cached_property
    def occasional(self) -> list[Write]:
        """The writes that take place at some steps only."""
        return [write for write in self.group.writes if self.group.time in write.guard.free]

    @cached_property
    def regular(self) -> list[Write]:
        """Those that take place at every step."""
        return [each for each in self.group.writes if each not in (*self.totals, *self.occasional)]

    @cached_property
    def exports(self) -> list[MemberRead]:
        """What the regular writes need from each step."""
        return find(MemberRead, *expressions_of(self.regular))

    @cached_property
    def open_folds(self) -> set[str]:
        """The exported folds that no step reads, so that the epilogue may finish them."""
        group = self.group
        inside = [*(each.value for each in group.named.values()), *expressions_of(self.occasional)]
        read = {each.name for each in find(MemberRead, *inside)}
        return {
            each.name
            for each in group.members
            if each.combine and not each.combine.gives_index and group.time not in each.reduced
            if each.name not in read and not group.depths[each.name]
        }

    @cached_property
    def histories(self) -> list[MemberRead]:
        """What the main recurrence reads of the replayed one."""
        group, names = self.group, {each.name for each in self.group.replayed}
        values = [*(each.value for each in group.members), *expressions_of(group.writes)]
        return [read for read in find(MemberRead, *values) if read.name in names]

    def form(self, value: Expr, tiled: Collection[Axis], device: Device) -> BufferForm:
        """That of a feed or an export in per-thread code.

        Where each element belongs to one thread, moving them is most of a step's work. The buffer
        then keeps the type and the order that they have in memory.
        """
        wide = word_type(value.dtype)
        if not value.free.issuperset(tiled):
            return BufferForm(wide)
        if isinstance(value, MemberRead):
            writes = [each for each in self.regular if value in find(MemberRead, each.value)]
            main = widest(Read(each.tensor, each.indices) for each in writes)
            is_copied = all(each.value is value and not self.group.folded(each) for each in writes)
        else:
            main, is_copied = widest(find(Read, value)), isinstance(value, Read)
        is_narrow = is_copied and value.dtype.bits == 16 and device.target in ("cuda", "rocm")
        is_turned = slope_hint(main.tensor.offset(main.indices), self.group.time) == 1
        return BufferForm(value.dtype if is_narrow else wide, is_turned and not self.group.period)

    def batch(self, counts: Mapping[Axis, int], unroll: int) -> int:
        """The steps whose exports a thread stores together. `counts` are its elements."""
        words = sum(math.prod(counts.get(axis, 1) for axis in each.free) for each in self.exports)
        most = ceil_pow2(_BATCHED_WORDS // max(words, 1) + 1) // 2 or 1
        return min(most, unroll & -unroll, self.group.period or _LONGEST_BATCH)

    def is_overwritten(self, member: StepMember, later: Iterable[StepMember]) -> bool:
        """Whether its new value may replace its old one at once."""
        group = self.group
        values = [*(each.value for each in later), *expressions_of(group.writes)]
        reads = [*find(MemberRead, *values), *self.histories]
        is_read = any(read.name == member.name and read.lag for read in reads)
        return group.depths[member.name] == 1 and not member.reduced and not is_read
