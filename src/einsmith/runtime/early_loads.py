"""Which launches of a plan may load their weights while earlier kernels still run.

A kernel with a `Settled` argument waits for its predecessor before it lets its successor start. So
once one has, all work from before the plan is complete, and what the plan never writes is final.
"""

from __future__ import annotations

from einsmith.codegen.source import Settled
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan


def settled_launches(plan: LaunchPlan) -> set[int]:
    """The positions of those whose `Settled` arguments are true."""
    final = set(plan.numbers(BufferKind.INPUT, BufferKind.CONSTANT)) - plan.written
    found, is_ordered = set[int](), False
    for position, launch in enumerate(plan.launches):
        asking = [
            (source, argument)
            for source, _ in launch.artifact.kernels
            for argument in source.arguments
            if isinstance(argument, Settled)
        ]
        if asking and is_ordered:
            ours = {tensor.name for tensor, ref in launch.operands() if ref.buffer in final}
            if all(ours.issuperset(argument.tensors) for _, argument in asking):
                found.add(position)
        is_ordered |= any(isinstance(s.blocks, int) and s.blocks > 0 for s, _ in asking)
    return found
