"""A group's schedules, in all the emitters that may serve a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from einsmith.codegen.chunked_space import chunked_space
from einsmith.codegen.emitter import Emitter, emitter_named
from einsmith.codegen.partial_cost import finish_seconds
from einsmith.codegen.ragged_space import RaggedSpace
from einsmith.codegen.recurrent.space import recurrence_space
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.sort_space import SortSpace
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.lower.bundles import lower_bundle
from einsmith.lower.kernels import main_kernel
from einsmith.lower.schedule import Schedule
from einsmith.lower.tails import with_tail
from einsmith.plan.bundles import Bundle
from einsmith.plan.chain import chain
from einsmith.plan.contraction import contraction
from einsmith.plan.distances import distances_of
from einsmith.plan.group import Group
from einsmith.plan.mapping import usable
from einsmith.plan.recurrent.group import RecurrenceGroup

_APART = 24
"""How many schedules are offered that leave partial sums to a kernel of their own."""
_TAILS = 6
"""How many schedules with a tail are lowered, to find one that fits."""


class Spaces:
    """One group's schedules in several emitters. The first general one leads."""

    def __init__(
        self,
        group: Group,
        device: Device,
        emitters: Sequence[Emitter],
        bundle: Bundle | None = None,
    ) -> None:
        """`bundle` is the one that the group leads."""
        self._group, self._device, self._bundle = group, device, bundle
        self._emitters = {emitter.name: emitter for emitter in emitters}
        self._spaces: dict[str, Space[Any] | None] = {}
        self._leader, *self._others = (emitter for emitter in emitters if emitter.is_general)

    def _find(self, name: str) -> Space[Any] | None:
        if name not in self._spaces:
            emitter, group, device = emitter_named(name, self._emitters), self._group, self._device
            if group.kind == "sort":
                own = emitter.schedule_type, emitter.language
                self._spaces[name] = SortSpace(group, device, *own) if emitter.is_general else None
            elif group.kind == "ragged":
                ragged = RaggedSpace(group, device, emitter.schedule_type, emitter.language)
                self._spaces[name] = ragged if emitter.is_general else None
            elif group.kind == "chunked":
                own = emitter.schedule_type, emitter.language
                self._spaces[name] = (
                    chunked_space(group, device, *own) if emitter.is_general else None
                )
            elif isinstance(group, RecurrenceGroup):
                is_general, kind = emitter.is_general, emitter.schedule_type
                self._spaces[name] = recurrence_space(group, device, kind) if is_general else None
            else:
                self._spaces[name] = emitter.space_for(group, device)
        return self._spaces[name]

    @cached_property
    def _bundle_spaces(self) -> dict[str, Space[Any]]:
        makers = ((name, each.bundle_space_for) for name, each in self._emitters.items())
        bundle, device = self._bundle, self._device
        return {
            n: space for n, make in makers if bundle and make and (space := make(bundle, device))
        }

    @cached_property
    def bundled(self) -> list[Schedule]:
        """The schedules that run the whole bundle, the best estimate first."""
        spaces = self._bundle_spaces.items()
        offered = (replace(s, emitter=name) for name, space in spaces for s in space.candidates())
        ranking = sorted(offered, key=self.estimate)
        tried = range(min(len(ranking), _TAILS if self._bundle and self._bundle.tail else 1))
        return next((ranking[at:] for at in tried if self.accepts(ranking[at])), [])

    def bundles(self, schedule: Schedule) -> bool:
        """Whether the schedule's emitter runs bundles of this group's kind."""
        return schedule.emitter in self._bundle_spaces

    def _of(self, schedule: Schedule) -> Space[Any]:
        name = schedule.emitter
        if (
            space := self._bundle_spaces.get(name) if schedule.bundled else self._find(name)
        ) is None:
            raise ProgramError(f"the config needs the {name} emitter, which cannot run this kernel")
        return space

    @cached_property
    def _apart(self) -> tuple[Spaces, float]:
        """The group without its partial sums, and the time of a kernel for those alone."""
        group, emitters = self._group, [*self._emitters.values()]
        if group.partials is None or group.partials.apart is None:
            raise ProgramError("the config sets apart partial sums that this kernel does not have")
        sums = Spaces(group.partials.apart, self._device, emitters)
        seconds = sums.estimate(next(each for each in sums.general if each.is_one_kernel))
        return Spaces(group.without_partials, self._device, emitters), seconds

    def accepts(self, schedule: Schedule) -> bool:
        if schedule.apart:
            return self._apart[0].accepts(replace(schedule, apart=False))
        emitter, device = emitter_named(schedule.emitter, self._emitters), self._device
        if not schedule.bundled:
            return emitter.accepts is None or emitter.accepts(self._group, schedule, device)
        if self._bundle is None or not self.bundles(schedule):
            return False
        if not device.is_gpu:
            return True  # a block's own memory has no limit
        try:
            if tail := self._bundle.tail:
                kernel = with_tail(main_kernel(self._group, schedule, device), tail, device)
            else:
                kernel = lower_bundle("main", self._bundle, schedule, device)
            source = emitter.emit(kernel, device)
        except (ProgramError, ResourceError):
            return False
        return source.shared + source.static_shared <= device.local_bytes

    def _ranking(self, emitter: Emitter) -> list[Schedule]:
        space = self._find(emitter.name)
        offered = dict.fromkeys(space.candidates() if space else ())
        return sorted((replace(s, emitter=emitter.name) for s in offered), key=self.estimate)

    @cached_property
    def general(self) -> list[Schedule]:
        """The leading emitter's candidates, the best estimate first."""
        return self._ranking(self._leader)

    @cached_property
    def ranking(self) -> list[Schedule]:
        """`general` and the specialists' and rivals' candidates. The first is the default."""
        specialists = (emitter for emitter in self._emitters.values() if not emitter.is_general)
        special = [schedule for emitter in specialists for schedule in self._ranking(emitter)]
        ranking = sorted(self.general + special + self._rival_products(), key=self.estimate)
        ranking = sorted(ranking + self._set_apart(ranking), key=self.estimate)
        while not self.accepts(first := ranking[0]):
            ranking = [each for each in ranking if each.pattern != first.pattern]
        return ranking

    def _set_apart(self, fused: list[Schedule]) -> list[Schedule]:
        """A product's candidates do not depend on its partial sums, so they are not listed anew."""
        if self._group.partials is None or self._group.partials.apart is None:
            return []
        own = fused if fused[0].skeleton == "contract" else self._apart[0].ranking
        apart = (replace(each, apart=True, turns=1) for each in own)
        return sorted(dict.fromkeys(apart), key=self.estimate)[:_APART]

    def _rival_products(self) -> list[Schedule]:
        is_pair = self._group.chunked and self._group.chunked.opposite
        if is_pair or self._group.kind in ("sort", "ragged", "recurrence"):
            return [schedule for emitter in self._others for schedule in self._ranking(emitter)]
        rivals = [emitter for emitter in self._others if emitter.is_rival]
        if not rivals or not _has_only_vector_products(self._group, self._device):
            return []
        offered = (schedule for emitter in rivals for schedule in self._ranking(emitter))
        return [each for each in offered if each.skeleton in ("contract", "chain")]

    def outsiders(self) -> list[Schedule]:
        """The best of each other general emitter, which only a measurement can prefer."""
        return [self._ranking(emitter)[0] for emitter in self._others]

    def lone_outsider(self) -> Schedule | None:
        """The best of theirs that needs no helper, since the leader would print that."""
        offered = (schedule for emitter in self._others for schedule in self._ranking(emitter))
        return next((each for each in offered if each.is_one_kernel), None)

    def estimate(self, schedule: Schedule) -> float:
        if schedule.apart:
            own, sums = self._apart
            return own.estimate(replace(schedule, apart=False)) + sums
        finish = finish_seconds(self._group, schedule, self._device)
        return self._of(schedule).estimate(schedule) + finish

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        if schedule.apart:
            near = self._apart[0].neighbours(replace(schedule, apart=False))
            return [replace(each, apart=True) for each in near]
        near = self._of(schedule).neighbours(schedule)
        return [replace(each, emitter=schedule.emitter) for each in near]


def on_matrix_unit(group: Group, device: Device) -> list[bool]:
    """For each of the group's products, whether a matrix unit can take it."""
    found = chain(group) if group.kind == "chain" else contraction(group)
    choices = (usable(product, device, group.tf32) for product in found.products) if found else ()
    return [bool(own) and own[0][0].is_matrix_unit for own in choices]


def _has_only_vector_products(group: Group, device: Device) -> bool:
    found = chain(group) if group.kind == "chain" else None
    distances = [False for _ in distances_of(found)] if found else []
    return {*on_matrix_unit(group, device), *distances} == {False}
