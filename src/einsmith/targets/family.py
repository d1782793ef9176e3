"""Families of emitters, and the schedules of all that may serve a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.lower.schedule import Schedule
from einsmith.lower.tile import Kernel
from einsmith.plan.group import Group
from einsmith.targets.source import Source
from einsmith.targets.space import Space

GENERATED = "generated"
"""The provider that stands for every family."""


@dataclass(frozen=True)
class Family:
    """A schedule space, and the emitter that prints its kernels."""

    name: str
    """What `Schedule.emitter` holds for its kernels."""
    provider: str
    language: str
    space_for: Callable[[Group, Device], Space]
    emit: Callable[[Kernel, Device], Source]
    is_general: bool = True
    """Whether it runs any group. A specialist's space may have no candidates."""

    def answers_to(self, provider: str) -> bool:
        return provider in (GENERATED, self.provider, self.name)


class Spaces:
    """One group's schedules in several families. The first general one leads."""

    def __init__(self, group: Group, device: Device, families: Sequence[Family]) -> None:
        self._group, self._device = group, device
        self._families = {family.name: family for family in families}
        self._spaces: dict[str, Space] = {}
        self._leader, *self._others = (family for family in families if family.is_general)

    def _of(self, name: str) -> Space:
        if name not in self._spaces:
            self._spaces[name] = family_named(name, self._families).space_for(
                self._group, self._device
            )
        return self._spaces[name]

    def _ranking(self, family: Family) -> list[Schedule]:
        offered = dict.fromkeys(self._of(family.name).candidates())
        return sorted((replace(s, emitter=family.name) for s in offered), key=self.estimate)

    @cached_property
    def general(self) -> list[Schedule]:
        """The leading family's candidates, the best estimate first."""
        return self._ranking(self._leader)

    @cached_property
    def ranking(self) -> list[Schedule]:
        """Those with the specialists'. The first is the untuned default."""
        specialists = (family for family in self._families.values() if not family.is_general)
        special = [schedule for family in specialists for schedule in self._ranking(family)]
        return sorted(self.general + special, key=self.estimate)

    def outsiders(self) -> list[Schedule]:
        """The best of each other general family, which only a measurement can prefer."""
        return [self._ranking(family)[0] for family in self._others]

    def estimate(self, schedule: Schedule) -> float:
        return self._of(schedule.emitter).estimate(schedule)

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        near = self._of(schedule.emitter).neighbours(schedule)
        return [replace(each, emitter=schedule.emitter) for each in near]


def family_named(name: str, families: dict[str, Family]) -> Family:
    if name not in families:
        raise ProgramError(
            f"the config needs the {name or 'default'} emitter,"
            " which this target, its installed toolchains or `providers` rule out"
        )
    return families[name]
