"""All that a launch plan keeps in its arena: its own temporaries, and its artifacts' scratch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from einsmith.ir.expr import Tensor
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.layout import Sizes, end_of, substituted
from einsmith.runtime.memory_plan import LiveRange, arrange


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
            size = end_of(tensor, launch.sizes_at(sizes))
            live = LiveRange(start + first, start + last, size)
            found[position, tensor.name] = Temporary(tensor, live)
        start = stop
    return found


class ArenaLayout:
    """Where the temporaries lie, for sizes that may differ from one call to the next.

    Arranging them takes long. So one that has grown gets room to spare, and an arrangement is kept
    until one no longer fits or has shrunk to half of its room.
    """

    def __init__(self, plan: LaunchPlan, sizes: Sizes) -> None:
        kept = temporaries(plan, sizes)
        self.keys = [*kept]
        self._lives = [each.live for each in kept.values()]
        layouts: dict[Tensor, int] = {}
        self._kinds: list[int] = []
        for key, (tensor, _) in kept.items():
            if isinstance(key, tuple):
                tensor = substituted(tensor, plan.launches[key[0]].sizes)
            self._kinds.append(layouts.setdefault(replace(tensor, name=""), len(layouts)))
        self._layouts = [*layouts]
        self._arrange([end_of(tensor, sizes) for tensor in layouts])

    def fit(self, sizes: Sizes) -> None:
        """Makes `offsets`, which follow `keys`, and `size` hold for these sizes."""
        needs = [end_of(tensor, sizes) for tensor in self._layouts]
        pairs = [*zip(needs, self._rooms, strict=True)]
        if not all(need <= room <= 2 * need for need, room in pairs):
            self._arrange([need if need == room else need + need // 4 for need, room in pairs])

    def _arrange(self, rooms: list[int]) -> None:
        self._rooms = rooms
        pairs = zip(self._lives, self._kinds, strict=True)
        self.offsets, self.size = arrange([live._replace(size=rooms[kind]) for live, kind in pairs])
