"""All that a launch plan keeps in its arena: its own temporaries, and its artifacts' scratch."""

from __future__ import annotations

from typing import NamedTuple

from einsmith.ir.expr import Tensor
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.layout import Sizes, end_of
from einsmith.runtime.memory_plan import LiveRange


class Temporary(NamedTuple):
    tensor: Tensor
    live: LiveRange


def temporaries(plan: LaunchPlan, sizes: Sizes) -> dict[int | tuple[int, str], Temporary]:
    """By a buffer's number, or by a launch's number and the name of its scratch tensor."""
    found: dict[int | tuple[int, str], Temporary] = {}
    start = 0
    for position, launch in enumerate(plan.launches):
        artifact = launch.artifact
        stop = start + max(len(artifact.kernels), 1)
        for ref in launch.arguments:
            if ref is None or plan.buffers[ref.buffer].kind is not BufferKind.TEMPORARY:
                continue
            tensor, earlier = plan.buffers[ref.buffer].tensor, found.get(ref.buffer)
            first, _, size = earlier.live if earlier else (start, 0, end_of(tensor, sizes))
            found[ref.buffer] = Temporary(tensor, LiveRange(first, stop - 1, size))
        for tensor in artifact.scratch:
            first, last = artifact.lifetimes[tensor.name]
            size = end_of(tensor, {**sizes, **launch.sizes})
            live = LiveRange(start + first, start + last, size)
            found[position, tensor.name] = Temporary(tensor, live)
        start = stop
    return found
