"""A recurrence's group as text, for `explain` and for the plan's dump."""

from __future__ import annotations

from einsmith.ir.build import TRUE, all_of
from einsmith.ir.expr import Expr, Fold, Read, Tensor, as_expr
from einsmith.ir.printer import Printer
from einsmith.ir.walk import hint, rewrite_each
from einsmith.plan.group import label
from einsmith.plan.prepare import original_name
from einsmith.plan.recurrent.group import MemberRead, RecurrenceGroup


def recurrence_notes(group: RecurrenceGroup) -> list[str]:
    way = "backwards " * group.is_reversed
    steps = f"{hint(group.time.extent):,} steps {way}along {label(group.time)}"
    lines = [f"{steps}; the state stays on chip"]
    if group.is_chunked:
        lines.append(f"parallel scan: {hint(group.axes[0].extent):,} chunks, side by side")
    if group.condition is not TRUE:
        lines.append("runs only where the parallel scan strays from the loop")
    if states := [each.name for each in group.replayed if group.depths[each.name]]:
        names = ", ".join(map(original_name, states))
        lines.append(f"replays {names} from a checkpoint for each {group.period} steps")
    if shared := {label(a) for each in group.members for a in group.shared_axes(each)}:
        lines.append(f"partial sums: over ({', '.join(sorted(shared))}), merged in a fixed order")
    return lines


def print_recurrence(printer: Printer, group: RecurrenceGroup, comment: str) -> None:
    """A member's first index is its lag."""

    def spelled(value: Expr) -> Expr:
        def as_read(read: MemberRead) -> Expr:
            tensor = Tensor(read.name, read.dtype, (), ())
            return Read(tensor, (as_expr(read.lag), *read.indices))

        return rewrite_each(MemberRead, value, as_read)

    parts = [f"for {printer.ranges(group.state_axes)}"] * bool(group.state_axes)
    parts.append(f"{'down' if group.is_reversed else 'along'} {printer.ranges([group.time])}")
    printer.line(f"{' '.join([group.kind, *parts])}:  # {comment}")
    printer.depth += 1
    for member in group.named.values():
        tensor, value = Tensor(member.name, member.dtype, (), ()), spelled(member.value)
        for lag, start in enumerate(member.starts, 1):
            printer.store(tensor, (as_expr(lag), *member.axes), start, TRUE, None, "at the start")
        value = Fold(member.combine, member.reduced, value) if member.combine else value
        note = "replayed" if member in group.replayed else "on chip"
        printer.store(tensor, (as_expr(0), *member.axes), value, TRUE, None, note)
    for write in (each.mapped(spelled) for each in group.writes):
        guard, note = all_of([group.condition, write.guard]), str(write.tensor.dtype)
        printer.store(write.tensor, write.indices, write.value, guard, None, note)
    printer.depth -= 1
