"""One tuning: candidates go from the search through the build pool to the measurer."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, wait
from dataclasses import dataclass, replace
from typing import TypeAlias

from einsmith.codegen.resources import ResourceError
from einsmith.errors import Error, TargetError
from einsmith.providers.provider import AnyConfig
from einsmith.providers.selection import Providers
from einsmith.runtime.artifact import Artifact
from einsmith.tune.budget import Budget
from einsmith.tune.build_pool import BUILD_LIMIT, Build, BuildPool
from einsmith.tune.measure_worker import Outcome
from einsmith.tune.measurer import Measurer
from einsmith.tune.report import Status, Trial, TuningReport, duration
from einsmith.tune.search import Search
from einsmith.tune.sign_test import LEAST_GAIN

_FINALISTS, _FINAL_MARGIN = 6, 1.15
_FINAL_SHARE, _LONGEST_FINAL = 0.06, 1.0
"""The share of the budget that the finalists' race may take, and its most seconds."""
_BEYOND_DOUBT = 1.5
"""A lead over the default in the race that needs no sign test."""

Hear: TypeAlias = Callable[[Sequence[Trial], TuningReport | None], None]
"""Takes the trials that are new or changed, and the report if the search were stopped now.

That report's winner has yet to pass the last check. There is none while no candidate is right.
"""


class InputIndexError(Error, IndexError):
    """An index in the caller's own data is out of bounds, as a call would report."""


@dataclass(eq=False)
class TrialEntry:
    trial: Trial
    artifact: Artifact | None = None
    is_earlier: bool = False
    """It was measured by a search that was stopped, whose binaries are gone."""

    @property
    def seconds(self) -> float:
        return self.trial.seconds or math.inf

    @property
    def verdict(self) -> str:
        return f"dropped as {self.trial.status.replace('_', ' ')}: {self.trial.detail}"

    def judge(self, outcome: Outcome) -> None:
        self.trial = replace(
            self.trial, status=outcome.status, seconds=outcome.seconds, detail=outcome.detail
        )


class TuningSession:
    def __init__(
        self,
        provider_set: Providers,
        measurer: Measurer,
        budget: Budget,
        default: AnyConfig,
        earlier: Sequence[Trial],
        show: Callable[[float, str], None],
        hear: Hear,
    ) -> None:
        """`earlier` are a stopped search's trials. Each stands until it is measured again."""
        self.entries: list[TrialEntry] = []
        """Those of this search."""
        self._known = {trial.config: TrialEntry(trial, is_earlier=True) for trial in earlier}
        """The latest entry for each config, of this search or an earlier one."""
        self._duplicates = 0
        self._provider_set = provider_set
        self._measurer = measurer
        self._budget = budget
        self._show = show
        self._hear = hear
        self._final_seconds = min(_FINAL_SHARE * budget.seconds, _LONGEST_FINAL)
        self._default = default.to_text()
        self._finalists: list[TrialEntry] = []

    @property
    def ranking(self) -> list[TrialEntry]:
        right = [entry for entry in self.entries if entry.trial.is_right]
        return sorted(right, key=lambda entry: entry.seconds)

    @property
    def default(self) -> TrialEntry | None:
        return self._known.get(self._default)

    @property
    def leader(self) -> TrialEntry | None:
        """The entry that wins if it passes the last check."""
        return next((e for e in self._order(self._known.values()) if e.trial.is_right), None)

    def announce(self, changed: Iterable[TrialEntry] = ()) -> None:
        leader = self.leader
        standing = self.report(leader, interrupted=True) if leader else None
        self._hear([entry.trial for entry in changed], standing)

    def search(self, search: Search, build_pool: BuildPool) -> None:
        """Beside a GPU, builds go on during measurements. On a CPU they would disturb them."""
        overlaps = self._provider_set.compiler.device.is_gpu
        initial = [
            build_pool.submit(config, BUILD_LIMIT, keep=True)
            for place, config in enumerate(search.initial)
            if place < self._budget.trials
        ]
        pending = list(initial)
        depth = build_pool.width * 3 // 2 if overlaps else build_pool.width * 2
        while True:
            while len(pending) < depth and self._has_room(len(pending)):
                config = search.propose(self._budget.spent(len(self.entries) + len(pending)))
                if config is None:
                    break
                pending.append(build_pool.submit(config, self._build_limit(config)))
            if not self._can_build():
                pending = [each for each in pending if each in initial or not each.cancel()]
            if not overlaps:
                wait(initial)
            timeout = None if self._left == math.inf else max(self._left, 0)
            if overlaps and self._left <= 0:
                pending, timeout = [each for each in pending if each in initial], None
            done, busy = wait(pending, timeout, FIRST_COMPLETED if overlaps else ALL_COMPLETED)
            if busy and not overlaps:
                build_pool.close()
            ready = [future for future in pending if future in done]
            while ready:
                batch = ready[: self._measurer.width]
                ready = [] if overlaps else ready[len(batch) :]
                pending = [each for each in pending if each not in batch]
                wanted = [each for each in batch if each in initial or self._left > 0]
                self._take([each.result() for each in wanted], search)
            if not (done or busy) or (self._left <= 0 and not set(initial) & set(pending)):
                return

    def retime(self) -> None:
        """Times the fastest, the default and each provider's best again, against noise."""
        ranking = self.ranking
        if len(ranking) < 2:
            return
        limit = ranking[0].seconds * _FINAL_MARGIN
        bests = {entry.trial.provider: entry for entry in reversed(ranking)}.values()
        others = [self.default, *bests]
        finalists = [
            entry
            for place, entry in enumerate(ranking)
            if (place < _FINALISTS and entry.seconds <= limit)
            or (entry.trial.status is Status.TIMED and entry in others)
        ]
        self._show(1.0, f"timing {len(finalists)} finalists again")
        artifacts = [entry.artifact for entry in finalists if entry.artifact]
        times = self._measurer.race(artifacts, self._final_seconds)
        for entry, seconds in zip(finalists, times or (), strict=False):
            entry.trial = replace(entry.trial, seconds=seconds)
        self._finalists = finalists
        if not self._provider_set.compiler.device.is_gpu:  # whose times repeat far more closely
            self._defend_default()
        self.announce(finalists)

    def _defend_default(self) -> None:
        """Drops the default's provider's other finalists, unless the leader wins a sign test."""
        default, leader = self.default, self._order(self._finalists)[0]
        if default is None or default is leader or default not in self._finalists:
            return
        provider = default.trial.provider
        if leader.trial.provider != provider or default.seconds > _BEYOND_DOUBT * leader.seconds:
            return
        assert default.artifact and leader.artifact
        if not self._measurer.sign_test(default.artifact, leader.artifact, self._final_seconds / 3):
            others = (entry for entry in self._finalists if entry.trial.provider != provider)
            self._finalists = [default, *others]

    def winner(
        self, last_check: Callable[[TrialEntry, Iterable[TrialEntry]], Outcome | None]
    ) -> TrialEntry:
        """The fastest whose whole output is right."""
        while leader := self.leader:
            failure = last_check(leader, self._known.values())
            if failure is None:
                return leader
            leader.judge(failure)
            self.announce([leader])
        raise TargetError(
            f"none of {len(self._known)} candidates gave a right result;"
            f" the first was {(self.default or next(iter(self._known.values()))).verdict}"
        )

    def report(self, winner: TrialEntry, interrupted: bool) -> TuningReport:
        default, compiler = self.default, self._provider_set.compiler
        entries = sorted(self._known.values(), key=lambda entry: entry is not default)
        return TuningReport(
            config=winner.trial.config,
            provider=winner.trial.provider,
            seconds=winner.seconds,
            default_seconds=None if default is None else default.trial.seconds,
            providers=self._standings(),
            trials=tuple(entry.trial for entry in entries),
            duplicates=self._duplicates,
            roofline_seconds=compiler.roofline,
            elapsed=self._budget.elapsed,
            interrupted=interrupted,
            device=compiler.device.name,
        )

    def _standings(self) -> dict[str, float | str]:
        """Each allowed provider's best time, or why it has none."""
        found: dict[str, float | str] = {}
        order = self._order(self._known.values())
        for name in self._provider_set.allowed:
            same = self._provider_set[name].label()
            own = [entry for entry in order if entry.trial.provider == same]
            if refusal := self._provider_set.refusal(name):
                found[name] = refusal
            elif not own:
                found[name] = "the trials ran out before its turn"
            elif own[0].trial.is_right:
                found[name] = own[0].seconds
            else:
                found[name] = own[0].verdict
        return found

    def _order(self, entries: Iterable[TrialEntry]) -> list[TrialEntry]:
        """Finalists first: their times were taken side by side."""
        default = self.default

        def rank(entry: TrialEntry) -> tuple[bool, float]:
            is_finalist = entry.trial.is_right and entry in self._finalists
            margin = LEAST_GAIN if is_finalist and entry is default else 1
            return not is_finalist, entry.seconds / margin

        return sorted(entries, key=rank)

    @property
    def _left(self) -> float:
        """The seconds until the final must begin."""
        return self._budget.remaining - 1.5 * self._final_seconds

    def _can_build(self) -> bool:
        """Whether a build that starts now would be measured. One cut short costs a warm worker."""
        builds = [entry.trial.build_seconds for entry in self.entries[-20:]] or [0.0]
        return self._left > statistics.median(builds)

    def _has_room(self, pending: int) -> bool:
        return self._can_build() and len(self.entries) + pending < self._budget.trials

    def _build_limit(self, config: AnyConfig) -> float:
        if self._provider_set[config.provider].builds_slowly:
            return BUILD_LIMIT
        if not self.entries:
            return BUILD_LIMIT / 10
        return 5 + 10 * max(entry.trial.build_seconds for entry in self.entries[:3])

    def _take(self, builds: Sequence[Build], search: Search) -> None:
        """Checks and times the builds side by side, each on a device of its own."""
        entries = {build.config: entry for build in builds if (entry := self._entry(build))}
        built = [entry for entry in entries.values() if entry.artifact]
        candidates = [(entry.artifact, self._to_beat(entry)) for entry in built if entry.artifact]
        for entry, (outcome, place) in zip(built, self._measurer.trials(candidates), strict=True):
            if outcome.is_fault and not self.entries:
                raise InputIndexError(outcome.detail)
            entry.judge(outcome)
            entry.trial = replace(entry.trial, measured_on=place)
        self._known.update((entry.trial.config, entry) for entry in entries.values())
        self.entries += entries.values()
        for config, entry in entries.items():
            if entry.trial.is_right:
                search.record(config, entry.seconds)
        if entries:
            self.announce(entries.values())
        ranking = self.ranking
        note = f"{len(self.entries)} tried, {len(self.entries) - len(ranking)} dropped"
        note += f", best {duration(ranking[0].seconds)}" if ranking else ""
        self._show(self._budget.spent(len(self.entries)), note)

    def _entry(self, build: Build) -> TrialEntry | None:
        """A candidate that has yet to be measured, if it was built."""
        if build.error is None and build.artifact is None:
            self._duplicates += 1
            return None
        config = build.config.to_text()
        if build.does_not_fit and config != self._default:
            return None
        provider = self._provider_set.provider_of(build.config)
        status = Status.OVER_LIMIT if isinstance(build.error, ResourceError) else Status.UNBUILT
        trial = Trial(
            config, provider, status, None, str(build.error), build.estimate, build.seconds
        )
        return TrialEntry(trial, build.artifact)

    def _to_beat(self, entry: TrialEntry) -> float:
        """Each provider's first candidate is timed in full, however slow."""
        ranking = self.ranking
        is_known = any(other.trial.provider == entry.trial.provider for other in ranking)
        return ranking[0].seconds if is_known else math.inf
