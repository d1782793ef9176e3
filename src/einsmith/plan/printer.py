"""A plan as text: each fused group with the values that it stores."""

from __future__ import annotations

from einsmith.ir.build import all_of
from einsmith.ir.printer import Printer, identifier
from einsmith.plan.group import Group
from einsmith.plan.recurrent.group import RecurrenceGroup
from einsmith.plan.recurrent.notes import print_recurrence
from einsmith.plan.result import Plan


def print_plan(plan: Plan) -> str:
    printer = Printer()
    for group, members in zip(plan.groups, plan.members, strict=True):
        comment = f"computes {', '.join(map(identifier, members))}"
        if isinstance(group, RecurrenceGroup):
            print_recurrence(printer, group, comment)
            continue
        _print_group(printer, group, comment)
        if group.partials:
            summed = printer.ranges(group.partials.summed)
            _print_group(printer, group.partials.finish, f"merges the parts of {summed}")
    for name, reason in plan.reasons.items():
        printer.line(f"# {identifier(name)} is stored: {reason}")
    return printer.text()


def _print_group(printer: Printer, group: Group, comment: str) -> None:
    parts = [f"for {printer.ranges(group.axes)}"] * bool(group.axes)
    parts += [f"over {printer.ranges(group.reduced)}"] * bool(group.reduced)
    if group.repeat:
        step, count = printer.values(group.repeat.step, group.repeat.count)
        parts.append(f"at each {step} < {count}")
    printer.line(f"{' '.join([group.kind, *parts])}:  # {comment}")
    printer.depth += 1
    for write in group.writes:
        if write.fault:
            printer.check(all_of([write.guard, write.value]), write.fault)
            continue
        notes = [str(write.tensor.dtype), *["along the row"] * write.sweeps]
        notes += ["atomic"] * (write.shared and write.combine is not None)
        notes += [f"each block's {write.partial}"] * bool(write.partial)
        at, value = write.indices, write.value
        printer.store(write.tensor, at, value, write.guard, write.combine, ", ".join(notes))
    printer.depth -= 1
