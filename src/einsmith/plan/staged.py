"""Plans a program that has recurrences, stage by stage."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations

from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.plan.prepare import original_name
from einsmith.plan.recurrent.group import RecurrenceGroup
from einsmith.plan.recurrent.linear import scanned
from einsmith.plan.recurrent.operands import lightened
from einsmith.plan.recurrent.replay import with_replay
from einsmith.plan.result import Plan
from einsmith.plan.stages import Stage, Sweep, stages
from einsmith.plan.steps import StepProgram

_REWRITES: list[Callable[[Program, Device], Program]] = []
"""In order, before the program is cut. None runs where fusion is switched off."""


def plan_stages(
    program: Program, device: Device, fusion: str, plain: Callable[[Program], Plan]
) -> Plan:
    """`plain` plans a program that has no recurrence."""
    for rewrite in _REWRITES if fusion != "none" else ():
        program = rewrite(program, device)
    found = stages(program, None if fusion == "none" else device)
    whole = Plan((), (), {})
    for stage in _with_replays(found, program, device):
        if isinstance(stage, RecurrenceGroup):
            whole = whole.then(_plan_on_chip(stage, device, fusion))
        elif isinstance(stage, Sweep):
            whole = whole.then(_plan_sweep(stage, program, plain))
        else:
            whole = whole.then(plain(stage))
    return whole


def _plan_sweep(sweep: Sweep, program: Program, plain: Callable[[Program], Plan]) -> Plan:
    step = StepProgram(sweep, program)
    own = plain(step.program)
    members = tuple(tuple(dict.fromkeys(map(original_name, names))) for names in own.members)
    return Plan(tuple(map(step.placed, own.groups)), members, own.reasons)


def _plan_on_chip(group: RecurrenceGroup, device: Device, fusion: str) -> Plan:
    if not group.writes:
        return Plan((), (), {})
    groups = scanned(group, device) if fusion == "full" else [group]
    names = ((*each.named, *(write.tensor.name for write in each.writes)) for each in groups)
    members = tuple(tuple(dict.fromkeys(map(original_name, own))) for own in names)
    return Plan(tuple(lightened(each, device) for each in groups), members, {})


def _with_replays(found: list[Stage], program: Program, device: Device) -> list[Stage]:
    """A replay reads its inputs again, so no scatter may have changed them meanwhile."""
    found = list(found)
    scattered = {each.tensor for each in program.statements if each.is_scatter}
    held = (at for at, stage in enumerate(found) if isinstance(stage, RecurrenceGroup))
    for early, late in combinations(held, 2):
        first, second = found[early], found[late]
        assert isinstance(first, RecurrenceGroup) and isinstance(second, RecurrenceGroup)
        others = (stage for at, stage in enumerate(found) if at > early and at != late)
        needed = {*program.outputs, *scattered}.union(*map(_inputs, others))
        private = {write.tensor for write in first.writes} - needed
        is_steady = bool(first.writes) and scattered.isdisjoint(_inputs(first))
        if is_steady and (pair := with_replay(first, second, private, device)):
            found[early], found[late] = pair
    return found


def _inputs(stage: Stage) -> set[Tensor]:
    if isinstance(stage, Program):
        return set(stage.inputs)
    if isinstance(stage, RecurrenceGroup):
        return {read.tensor for read in stage.reads}
    return {read.tensor for each in stage.recurrence.statements for read in each.reads}
