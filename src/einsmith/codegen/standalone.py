"""The SIMT emitter with one kernel for each group, for callers that launch its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from einsmith.codegen.emitter import Emitter
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.lower.schedule import Schedule
from einsmith.plan.group import Group

STANDALONE = "standalone"


def narrowed(emitters: Sequence[Emitter], providers: Sequence[str]) -> list[Emitter]:
    """`emitters`, with SIMT limited to one kernel a group if only `standalone` allows it."""

    def narrow(emitter: Emitter) -> Emitter:
        def space_for(group: Group, device: Device) -> Space[Any] | None:
            space = emitter.space_for(group, device)
            return space and _OneKernel(space)

        return replace(emitter, provider=STANDALONE, space_for=space_for)

    return [
        narrow(emitter)
        if STANDALONE in providers
        and emitter.name == "simt"
        and not any(map(emitter.answers_to, providers))
        else emitter
        for emitter in emitters
    ]


@dataclass(frozen=True)
class _OneKernel:
    """Without the schedules that add a pre-pass, or a kernel that merges parts."""

    space: Space[Any]

    def candidates(self) -> list[Schedule]:
        return [each for each in self.space.candidates() if each.is_one_kernel]

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        return [each for each in self.space.neighbours(schedule) if each.is_one_kernel]

    def estimate(self, schedule: Schedule) -> float:
        return self.space.estimate(schedule)
