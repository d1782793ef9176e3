"""The last rewrites of a recurrence's group, which take work out of each step.

select(1 <= T, h', h0)        ->   h', which starts as h0
exp(dt * A)                   ->   exp2(dt * (A * log2(e))), whose second factor never changes
g' * a[T + 1], in reverse     ->   g' * m', where m = a[T]: loads stay aligned, and are shared
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from einsmith.devices.device import Device
from einsmith.ir.build import apply, const, is_finite, select
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Apply, Axis, Expr, Read
from einsmith.ir.linear import Linear
from einsmith.ir.terms import Term, call
from einsmith.ir.walk import find, rewrite_each, substitute, walk
from einsmith.plan.algebra import unpinned
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup, StepMember, has_members

_LARGEST = float(np.finfo(np.float32).max)


def lightened(group: RecurrenceGroup, device: Device) -> RecurrenceGroup:
    return _with_scaled_exponents(_with_carried_operands(_with_initial_states(group)), device)


def _with_initial_states(group: RecurrenceGroup) -> RecurrenceGroup:
    """Only a recurrence that runs forward surely starts at its first step, and not before it."""
    forward = group.replayed if group.is_reversed else group.members
    has_begun = apply("le", 1, group.position)
    names = {each.name for each in forward if group.depths[each.name] == 1} - group.rings.keys()
    initial: dict[str, Expr] = {}

    def unguarded(node: Apply) -> Expr | None:
        match node:
            case Apply("select", (test, MemberRead(name, _, 1) as read, first)) if name in names:
                is_fixed = not has_members(first) and first.free <= set(read.indices)
                if test is has_begun and is_fixed and initial.setdefault(name, first) is first:
                    return read
        return None

    def started(member: StepMember) -> StepMember:
        if (first := initial.get(member.name)) is None:
            return member
        start = select(has_begun, member.starts[0], first) if member.starts else first
        return replace(member, starts=(start,))

    group = group.mapped(lambda value: rewrite_each(Apply, value, unguarded))
    members, replayed = (tuple(map(started, own)) for own in (group.members, group.replayed))
    return replace(group, members=members, replayed=replayed)


def _with_carried_operands(group: RecurrenceGroup) -> RecurrenceGroup:
    time, behind = group.time, 1 if group.is_reversed else -1
    lagging: set[Expr] = set()
    values = [each.value for each in group.members]
    for node in walk(*values, stop=lambda node: isinstance(node, Read)):
        moving = [child for child in node.children if time in child.free]
        if isinstance(node, Read):
            is_lagging = [*map(Linear.of, moving)] == [Linear.of(group.position + behind)]
        else:
            is_lagging = isinstance(node, Apply) and bool(moving) and lagging.issuperset(moving)
        if is_lagging and not has_members(node):
            lagging.add(node)
    carried: list[StepMember] = []
    reads: dict[Expr, Expr] = {}
    for node in walk(*values, stop=lambda node: node in lagging or isinstance(node, Read)):
        if node in lagging:
            axes = tuple(axis for axis in group.state_axes if axis in node.free)
            value = _shifted(node, time, -behind)
            carried.append(StepMember(f"operand {len(carried)}", node.dtype, axes, value))
            carried[-1] = replace(carried[-1], starts=(node,))
            reads |= {node: carried[-1].read(1), value: carried[-1].read()}
    rest = (replace(each, value=substitute(each.value, reads)) for each in group.members)
    return replace(group, members=(*carried, *rest))


def _shifted(value: Expr, time: Axis, steps: int) -> Expr:
    return substitute(value, {time: time + steps})


def _with_scaled_exponents(group: RecurrenceGroup, device: Device) -> RecurrenceGroup:
    is_nvidia = device.is_gpu and bool({"mma", "ptx80"} & {*device.features})

    def is_fixed(value: Expr) -> bool:
        return group.time not in value.free and not has_members(value) and bool(find(Read, value))

    def in_base_two(node: Apply) -> Expr | None:
        product = unpinned(node.args[0])
        if node.name != "exp" or node.dtype.computed is not FLOAT32 or is_fixed(node):
            return None
        if not isinstance(product, Apply) or product.name != "mul":
            return None
        moving, fixed = sorted(product.args, key=is_fixed)
        if not is_fixed(fixed) or fixed.free <= moving.free:
            return None
        # A finite factor stays finite, so that its product with 0 is still 0.
        scaled = Term(apply("mul", fixed, const(1 / math.log(2), fixed.dtype)))
        limited = call("max", call("min", scaled, _LARGEST), -_LARGEST).expr
        exponent = apply("mul", moving, select(is_finite(fixed), limited, fixed))
        return apply("approx_exp2" if is_nvidia else "exp2", exponent)

    return group.mapped(lambda value: rewrite_each(Apply, value, in_base_two))
