"""The compiler's pipeline from a typed program to source, and the configs that it can take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from einsmith import settings
from einsmith.backends.registry import backend_named
from einsmith.codegen.batch import emit_batch
from einsmith.codegen.emitter import GENERATED, Emitter, emitter_named
from einsmith.codegen.ranking import Spaces
from einsmith.codegen.source import SourceModule
from einsmith.codegen.standalone import narrowed
from einsmith.compiler.config import IGNORABLE, Config
from einsmith.compiler.dumps import dump_stages
from einsmith.compiler.explain import describe
from einsmith.compiler.missing_tools import missing_tools, warn_if_matrix_unit_is_lost
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.lower.bands import lower_banded, window_copies
from einsmith.lower.bundles import lower_bundle
from einsmith.lower.copies import batched_signature
from einsmith.lower.join import join_independent
from einsmith.lower.kernels import lower
from einsmith.lower.schedule import Schedule
from einsmith.lower.split_floats import stage_in_parts
from einsmith.lower.tile import Kernel
from einsmith.lower.validate import misfit, validate
from einsmith.plan.bundles import Bundle
from einsmith.plan.cost import size_in_bytes
from einsmith.plan.group import Group
from einsmith.plan.planner import FUSION_LEVELS, Plan, plan
from einsmith.plan.roofline import Roofline, roofline
from einsmith.plan.stencil_tails import StencilTail
from einsmith.runtime.layout import symbols_of

_FAR_ABOVE, _LEAST_SLOW_SECONDS, _CLEAR_GAIN, _MOST_STORED = 2.5, 3e-5, 1.6, 6
_HOPELESS = 3.0
"""A fusion level estimated this many times slower than the default is not worth a build."""
_FUSIONS_AFTER, _OUTSIDERS_AFTER = 4, 6
"""How many of the model's rivals are tried before other fusion levels, and other emitters."""


@dataclass(frozen=True)
class Move:
    """A new schedule for one group; or, without one, the default of another fusion level."""

    fusion: str
    group: int = 0
    schedule: Schedule | None = None


def _emitters(device: Device, providers: Sequence[str]) -> tuple[list[Emitter], dict[Emitter, str]]:
    """Those that are allowed and can be built, and why the others that are allowed cannot.

    Where no general one can, all are kept, and a build says what to install.
    """
    known = narrowed(backend_named(device.target).families(device), providers)
    allowed = [emitter for emitter in known if any(map(emitter.answers_to, providers))] or [*known]
    missing = missing_tools(allowed, device) if len(allowed) > 1 else {}
    built = [emitter for emitter in allowed if emitter not in missing]
    return (built, missing) if any(emitter.is_general for emitter in built) else (allowed, {})


class Compiler:
    def __init__(
        self,
        program: Program,
        device: Device,
        providers: Sequence[str] = (GENERATED,),
        copies: int = 1,
    ) -> None:
        """With `copies`, its source runs the program on that many sets of tensors."""
        self.program, self.device, self.copies = program, device, copies
        emitters, self._missing = _emitters(device, providers)
        self.emitters = {e.name: e for e in emitters if copies == 1 or not e.avoids_batches}
        self._plans: dict[str, Plan] = {}
        self._spaces: dict[Group, Spaces] = {}
        self._kernels: dict[tuple[str, Group, Schedule], list[Kernel]] = {}

    def generate(self, config: Config) -> SourceModule:
        """The order of stages: plan, lower, join, emit."""
        kernels = [kernel for own in self.kernels(config) for kernel in own]
        if self.device.is_gpu:
            kernels = join_independent(kernels, self.device.max_buffers)
        source_module = self._emit(kernels)
        if settings.debug_dir():
            dump_stages(source_module, self.device, self.plan(config.fusion), config, kernels)
        self.warn_of_missing_tools(config)
        return source_module

    def _emit(self, kernels: list[Kernel]) -> SourceModule:
        device, copies = self.device, self.copies
        pairs = [(self.emitter(kernel.schedule), kernel) for kernel in kernels]
        if copies == 1:
            own = (replace(e.emit(kernel, device), repeat=kernel.repeat) for e, kernel in pairs)
            return SourceModule(self.program, tuple(own))
        sources = (source for pair in pairs for source in emit_batch(*pair, device, copies))
        return SourceModule(batched_signature(self.program, copies), tuple(sources))

    def warn_of_missing_tools(self, config: Config | None = None) -> None:
        """For `config`, or else the default."""

        def chosen() -> Iterator[tuple[Group, Emitter]]:
            for group, schedule in self._pairs(config or self.default()):
                yield group, self.emitter(schedule)

        warn_if_matrix_unit_is_lost(self._missing, self.device, chosen())

    def emitter(self, schedule: Schedule) -> Emitter:
        return emitter_named(schedule.emitter, self.emitters)

    def typed(self, schedule: Schedule) -> Schedule:
        """`schedule` in its emitter's own class, which a schedule read from text is not."""
        own = self.emitter(schedule).schedule_type.of(schedule)
        if own is not schedule and (lost := {*schedule.chosen()} - {*own.chosen(), *IGNORABLE}):
            problem = f"the {schedule.emitter or 'default'} emitter has no option {min(lost)!r}"
            raise misfit(self.device, problem)
        return own

    def plan(self, fusion: str) -> Plan:
        if fusion not in self._plans:
            self._plans[fusion] = plan(self.program, self.device, fusion)
        return self._plans[fusion]

    def kernels(self, config: Config) -> list[list[Kernel]]:
        """The kernels of each group. A bundle's is its leader's."""
        found: list[list[Kernel]] = []
        names, bundles, led = self._names(config), self._bundles(config), self._led(config)
        for at, (group, schedule) in enumerate(self._pairs(config)):
            key = (name := names[at]), group, schedule
            if at in bundles and isinstance(tail := bundles[at].tail, StencilTail):
                validate(group, schedule, self.device)
                self._kernels[key] = lower_banded(name, tail, schedule, self.device, self._plain)
            elif at in bundles and (tail := bundles[at].tail):
                validate(group, schedule, self.device)
                self._kernels[key] = lower(*key, self.device, self._plain, tail)
            elif at in bundles:
                self._kernels[key] = [lower_bundle(name, bundles[at], schedule, self.device)]
            elif key not in self._kernels and at not in led:
                validate(group, schedule, self.device)
                own = lower(*key, self.device, self._plain)
                self._kernels[key] = [replace(each, repeat=group.repeat) for each in own]
            found.append([] if at in led else self._kernels[key])
        return found

    def _names(self, config: Config) -> list[str]:
        names: dict[str, None] = {}
        for group in self.plan(config.fusion).groups:
            name = (group.without_partials.writes or group.stores)[-1].tensor.name
            names[f"{name} {len(names)}" if name in names else name] = None
        return [*names]

    def pre_passes(self, config: Config) -> Iterator[Group]:
        names = self._names(config)
        for name, (group, schedule) in zip(names, self._pairs(config), strict=True):
            yield from stage_in_parts(group, schedule, self.device, name)[0]
        for leader, bundle in self._bundles(config).items():
            if isinstance(bundle.tail, StencilTail):
                yield from window_copies(bundle.tail, names[leader])

    def _bundles(self, config: Config) -> dict[int, Bundle]:
        """Those that the config uses, by their leaders."""
        known = {each.leader: each for each in self.plan(config.fusion).bundles}
        pairs = enumerate(self._pairs(config))
        wanted = {at: schedule for at, (_, schedule) in pairs if schedule.bundled}
        groups = self.plan(config.fusion).groups
        if not all(at in known and self.space(groups[at]).bundles(s) for at, s in wanted.items()):
            raise misfit(self.device, "a kernel that is `bundled` leads no bundle")
        return {at: known[at] for at in wanted}

    def _led(self, config: Config) -> set[int]:
        """The groups that run in another's kernel, so that their own schedules do not count."""
        return {at for b in self._bundles(config).values() for at in b.span if at != b.leader}

    def _estimates(self, config: Config) -> list[float]:
        led, pairs = self._led(config), enumerate(self._pairs(config))
        return [0 if at in led else g.launches * self.space(g).estimate(s) for at, (g, s) in pairs]

    def _pairs(self, config: Config) -> list[tuple[Group, Schedule]]:
        groups = self.plan(config.fusion).groups
        if len(groups) != len(config.schedules):
            raise ProgramError(
                f"the config does not fit this program: it schedules {len(config.schedules)} "
                f"kernels, and the program has {len(groups)}"
            )
        return list(zip(groups, map(self.typed, config.schedules), strict=True))

    def space(self, group: Group) -> Spaces:
        if group not in self._spaces:
            full = self.plan(FUSION_LEVELS[0])
            bundle = next((b for b in full.bundles if full.groups[b.leader] == group), None)
            self._spaces[group] = Spaces(group, self.device, [*self.emitters.values()], bundle)
        return self._spaces[group]

    def ranking(self, group: Group) -> list[Schedule]:
        return self.space(group).ranking

    def _plain(self, group: Group) -> Schedule:
        return next(s for s in self.space(group).general if s.is_one_kernel)

    def _default_level(self) -> Config:
        """Fully fused, unless that makes a slow kernel and a lower level is far faster."""
        fused = self.default(FUSION_LEVELS[0])
        if not self._may_be_overfused(fused):
            return fused
        room = _MOST_STORED * self._roofline.bytes
        levels = (each for each in FUSION_LEVELS[1:] if self._stored_bytes(each) <= room)
        best = min(map(self.default, levels), key=self.estimate, default=fused)
        return best if _CLEAR_GAIN * self.estimate(best) < self.estimate(fused) else fused

    def _may_be_overfused(self, config: Config) -> bool:
        """Never at run-time sizes, where a stored tensor could outgrow the device."""
        if not self.device.is_gpu or symbols_of(self.program.inputs):
            return False
        pairs = zip(config.schedules, self._estimates(config), strict=True)
        slowest = max((each for s, each in pairs if s.skeleton in ("map", "reduce")), default=0)
        return slowest > _LEAST_SLOW_SECONDS and slowest > _FAR_ABOVE * self.roofline

    def _stored_bytes(self, fusion: str) -> int:
        writes = (write for group in self.plan(fusion).groups for write in group.stores)
        return sum(size_in_bytes(write.tensor) for write in writes)

    def default(self, fusion: str | None = None) -> Config:
        if fusion is None:
            return self._default_level()
        groups = self.plan(fusion).groups
        config = Config(fusion, tuple(self.ranking(group)[0] for group in groups))
        for bundle in self.plan(fusion).bundles:
            for schedule in self.space(groups[bundle.leader]).bundled[:1]:
                bundled = self.apply(config, Move(fusion, bundle.leader, schedule))
                config = min(config, bundled or config, key=self.estimate)
        return config

    def last_resorts(self) -> Iterator[Config]:
        """Configs for when one compiler fails: the leading emitter's alone, then one without it."""
        fusion = FUSION_LEVELS[0]
        spaces = [self.space(group) for group in self.plan(fusion).groups]
        if (general := Config(fusion, tuple(s.general[0] for s in spaces))) != self.default():
            yield general
        if all(others := [space.lone_outsider() for space in spaces]):
            yield Config(fusion, tuple(filter(None, others)))

    def estimate(self, config: Config) -> float:
        return sum(self._estimates(config))

    def ranked(self, config: Config) -> list[Move]:
        """The model's rivals, taking the groups in turn, with other fusion levels early."""

        def rivals(group: Group, _: Schedule) -> list[Schedule]:
            bundled = self.space(group).bundled if config.fusion == FUSION_LEVELS[0] else []
            turns = zip_longest(bundled, _varied(self.ranking(group)))
            return [each for turn in turns for each in turn if each]

        moves = self._in_turn(config, rivals)
        outsiders = self._in_turn(config, lambda group, _: self.space(group).outsiders())
        moves[_OUTSIDERS_AFTER:_OUTSIDERS_AFTER] = outsiders
        limit, seen = _HOPELESS * self.estimate(config), [self.plan(config.fusion).groups]
        for fusion in FUSION_LEVELS:
            if self.plan(fusion).groups not in seen and self.estimate(self.default(fusion)) < limit:
                seen.append(self.plan(fusion).groups)
                moves.insert(_FUSIONS_AFTER, Move(fusion))
        return moves

    def neighbours(self, config: Config) -> list[Move]:
        def around(group: Group, schedule: Schedule) -> list[Schedule]:
            space = self.space(group)
            near = [
                each
                for each in dict.fromkeys(space.neighbours(schedule))
                if self._fits(group, each)
            ]
            return sorted(near, key=space.estimate)

        return self._in_turn(config, around)

    def _fits(self, group: Group, schedule: Schedule) -> bool:
        try:
            validate(group, schedule, self.device)
        except ProgramError:
            return False
        return True

    def _in_turn(
        self, config: Config, offers: Callable[[Group, Schedule], list[Schedule]]
    ) -> list[Move]:
        pairs, estimates = self._pairs(config), self._estimates(config)
        slowest = sorted(set(range(len(pairs))) - self._led(config), key=lambda at: -estimates[at])
        queues = [
            [Move(config.fusion, at, s) for s in offers(*pairs[at]) if s != pairs[at][1]]
            for at in slowest
        ]
        return [move for turn in zip_longest(*queues) for move in turn if move is not None]

    def apply(self, config: Config, move: Move) -> Config | None:
        if move.schedule is None:
            return None if move.fusion == config.fusion else self.default(move.fusion)
        if move.fusion != config.fusion:
            return None
        schedules = list(config.schedules)
        schedules[move.group] = move.schedule
        return Config(config.fusion, tuple(schedules))

    @cached_property
    def _roofline(self) -> Roofline:
        return roofline(self.program, self.plan(FUSION_LEVELS[0]), self.device)

    @property
    def work(self) -> tuple[int, int]:
        """The operations that the program needs, and the bytes that it must move."""
        return self._roofline.operations, self._roofline.bytes

    @property
    def roofline(self) -> float:
        return self._roofline.seconds

    def explain(self, config: Config) -> str:
        return describe(
            self.device,
            self.plan(config.fusion),
            config,
            self.kernels(config),
            self._estimates(config),
            self._roofline,
        )


def _varied(ranking: list[Schedule]) -> list[Schedule]:
    """The ranking, with the best of each structure moved up: the model knows tiles better."""
    seen: dict[object, int] = {}
    scored = []
    for place, s in enumerate(ranking):
        nth = seen[s.structure] = seen.get(s.structure, -1) + 1
        turn = len(seen) if nth == 0 else min(place, len(seen) + 3 * nth)
        scored.append((turn, place, s))
    return [s for *_, s in sorted(scored, key=lambda entry: entry[:2])]
