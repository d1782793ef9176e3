"""How each launch of a plan that loads weights early may overlap the ones before it.

A kernel with a `Settled` argument waits for its predecessor before it lets its successor start. So
once one has, all work from before the plan is complete, and what the plan never writes is final.
"""

from __future__ import annotations

from einsmith.codegen.source import DRAINS, SETTLED, Settled, Source
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan

_MUCH_SHARED = 100 << 10
"""A kernel that takes more, and lets its successor start early, passes on a small cache."""


def overlap_flags(plan: LaunchPlan) -> list[dict[str, int]]:
    """For each launch, which of `SETTLED` and `DRAINS` to add to its sizes."""
    final = set(plan.numbers(BufferKind.INPUT, BufferKind.CONSTANT)) - plan.written
    found: list[dict[str, int]] = []
    is_ordered = is_cache_small = False
    for launch in plan.launches:
        flags: dict[str, int] = {}
        found.append(flags)
        early = [source for source, _ in launch.artifact.kernels if _weights(source)]
        if early and is_ordered:
            ours = {tensor.name for tensor, ref in launch.operands() if ref.buffer in final}
            flags |= {SETTLED: 1} if all(_weights(each) <= ours for each in early) else {}
        is_ordered |= any(isinstance(each.blocks, int) and each.blocks > 0 for each in early)
        for source, binary in launch.artifact.kernels:
            if source in early:
                flags |= {DRAINS: 1} if is_cache_small else {}
                is_cache_small = False
            elif source.overlaps and binary.facts.get("shared", 0) > _MUCH_SHARED:
                is_cache_small = True
    return found


def _weights(source: Source) -> set[str]:
    asking = (argument for argument in source.arguments if isinstance(argument, Settled))
    return {name for argument in asking for name in argument.tensors}
