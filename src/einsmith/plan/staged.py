"""Plans a program that has recurrences, stage by stage."""

from __future__ import annotations

from collections.abc import Callable

from einsmith.devices.device import Device
from einsmith.ir.program import Program
from einsmith.plan.prepare import original_name
from einsmith.plan.result import Plan
from einsmith.plan.stages import Sweep, stages
from einsmith.plan.steps import StepProgram

_REWRITES: list[Callable[[Program, Device], Program]] = []
"""In order, before the program is cut. None runs where fusion is switched off."""


def plan_stages(
    program: Program, device: Device, fusion: str, plain: Callable[[Program], Plan]
) -> Plan:
    """`plain` plans a program that has no recurrence."""
    for rewrite in _REWRITES if fusion != "none" else ():
        program = rewrite(program, device)
    whole = Plan((), (), {})
    for stage in stages(program):
        own = _plan_sweep(stage, program, plain) if isinstance(stage, Sweep) else plain(stage)
        whole = whole.then(own)
    return whole


def _plan_sweep(sweep: Sweep, program: Program, plain: Callable[[Program], Plan]) -> Plan:
    step = StepProgram(sweep, program)
    own = plain(step.program)
    members = tuple(tuple(dict.fromkeys(map(original_name, names))) for names in own.members)
    return Plan(tuple(map(step.placed, own.groups)), members, own.reasons)
