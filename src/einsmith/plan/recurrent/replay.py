"""Gradient checkpointing: a state that only a recurrence in the other direction reads is replayed.

h = f(h[T - 1]), stored;  g = r(g[T + 1], h)   ->   store each 16th h;  g's kernel makes the rest
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import apply, promote
from einsmith.ir.expr import Axis, Expr, Read, Tensor, as_expr, ceil_div
from einsmith.ir.linear import Linear
from einsmith.ir.walk import hint, rewrite_each, substitute
from einsmith.plan.group import Write, elements, points
from einsmith.plan.limits import takes_all
from einsmith.plan.recurrent.axes import matched
from einsmith.plan.recurrent.group import LONGEST_HELD_LAG, MemberRead, RecurrenceGroup, StepMember

PERIOD = 16
"""The steps from one checkpoint to the next. A thread keeps that many of each of its elements."""
_MOST_WHOLE = 1024


def with_replay(
    first: RecurrenceGroup, second: RecurrenceGroup, private: Collection[Tensor], device: Device
) -> tuple[RecurrenceGroup, RecurrenceGroup] | None:
    """The two, if `second` can make again the states that `first` stores for it.

    `private` holds the tensors that nothing else needs.
    """
    is_opposite = first.is_reversed != second.is_reversed and first.length == second.length
    if not is_opposite or first.replayed or second.replayed or first.rings:
        return None
    if hint(first.length) <= PERIOD // 2:
        return None
    dropped = _states(first, private, {read.tensor for read in second.reads})
    axes = _matched(first, second, dropped)
    if axes is None:
        return None
    needed = first.needed_by(write.value for write in dropped.values())
    members = [each for each in first.members if each.name in needed]
    if not {axis for each in members for axis in (*each.axes, *each.reduced)} <= axes.keys():
        return None
    folded = (axes[axis] for each in members for axis in each.reduced)
    whole = tuple(dict.fromkeys((*second.whole, *folded)))
    if points(whole) > _MOST_WHOLE:
        return None

    def located(read: Read) -> Expr | None:
        if (write := dropped.get(read.tensor)) is None:
            return None
        assert isinstance(write.value, MemberRead)
        shift = Linear.of(read.indices[write.indices.index(first.time)]).constant
        own = _moved(first.named[write.value.name], axes)
        if shift and (shift > 0) != first.is_reversed:
            # It lies behind `second`, which carries it on from the step that replayed it.
            own = StepMember(f"{own.name} passed", own.dtype, own.axes, own.read())
            passed[own.name] = own
        return own.read(abs(shift))

    passed: dict[str, StepMember] = {}
    second = second.mapped(lambda value: rewrite_each(Read, value, located), whole=whole)
    second = replace(second, members=(*passed.values(), *second.members))
    replayed = tuple(_moved(each, axes) for each in members)
    second = replace(second, replayed=replayed, period=PERIOD)
    writes = [write for write in first.writes if write.tensor not in dropped]
    restarted = []
    for member, moved in zip(members, replayed, strict=True):
        own = [_checkpoint(first, member, lag) for lag in range(second.depths[member.name])]
        writes += (write for write, _ in own)
        restarted.append(replace(moved, starts=tuple(substitute(start, axes) for _, start in own)))
    first = replace(first, writes=tuple(writes)).pruned()
    second = replace(second, replayed=tuple(restarted))
    is_kept = {*first.tensors, *second.tensors}.intersection(dropped)
    fits = takes_all(device, first.tensors) and takes_all(device, second.tensors)
    return (first, second) if fits and not is_kept else None


def _states(
    group: RecurrenceGroup, private: Collection[Tensor], wanted: Collection[Tensor]
) -> dict[Tensor, Write]:
    """The writes of those members that are as large as the state."""
    largest = max((points(m.axes) for m in group.members if group.depths[m.name]), default=0)
    return {
        write.tensor: write
        for write in group.writes
        if write.tensor in private and write.tensor in wanted and group.time in write.indices
        if isinstance(write.value, MemberRead) and not (write.value.lag or group.folded(write))
        if elements(write.tensor) >= largest * points([group.time])
    }


def _matched(
    first: RecurrenceGroup, second: RecurrenceGroup, states: dict[Tensor, Write]
) -> dict[Axis, Axis] | None:
    """`second`'s axis for each of `first`'s, if it reads every element of `states` in place."""
    axes = {first.time: second.time}
    for read in (read for read in second.reads if read.tensor in states):
        for index, place in zip(read.indices, states[read.tensor].indices, strict=True):
            if place is first.time:
                form = Linear.of(index)
                if form.terms != {second.time: 1} or abs(form.constant) > LONGEST_HELD_LAG:
                    return None
            elif place.free:
                found = matched(index, place) or {}
                pairs = [(old, new) for new, old in found.items() if isinstance(old, Axis)]
                if len(pairs) != len(place.free) or any(
                    axes.setdefault(*p) is not p[1] for p in pairs
                ):
                    return None
    is_one_to_one = len(set(axes.values())) == len(axes)
    return axes if states and is_one_to_one else None


def _moved(member: StepMember, axes: dict[Axis, Axis]) -> StepMember:
    kept, reduced = (tuple(axes[a] for a in own) for own in (member.axes, member.reduced))
    return replace(member.mapped(lambda each: substitute(each, axes)), axes=kept, reduced=reduced)


def _checkpoint(group: RecurrenceGroup, member: StepMember, lag: int) -> tuple[Write, Expr]:
    """Stores a value at the end of each period, and reads it at the start of the next."""
    time, dtype = group.time, member.dtype.computed
    shape = (ceil_div(group.length, PERIOD), *(axis.extent for axis in member.axes))
    tensor = Tensor.dense(f"{member.name} checkpoints" + f" {lag}" * bool(lag), dtype, shape)
    ends = apply("eq", time % PERIOD, 0 if group.is_reversed else PERIOD - 1)
    period, before = as_expr(time // PERIOD), 1 if group.is_reversed else -1
    write = Write(tensor, (period, *member.axes), promote(member.read(lag), dtype), ends)
    return write, promote(Read(tensor, (as_expr(period + before), *member.axes)), member.dtype)
