"""One tuning: candidates go from the search through the workshop to the referee."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace

from einsmith.errors import TargetError
from einsmith.runtime.artifact import Artifact
from einsmith.targets.driver import ResourceError
from einsmith.tune.budget import Budget
from einsmith.tune.referee import Referee
from einsmith.tune.report import Status, Trial, duration
from einsmith.tune.rig import Outcome
from einsmith.tune.search import Search
from einsmith.tune.workshop import Build, Workshop

_DEFAULT_BUILD_LIMIT = 900.0
_FINALISTS, _FINAL_MARGIN = 4, 1.15


@dataclass
class Entry:
    trial: Trial
    artifact: Artifact | None = None

    @property
    def seconds(self) -> float:
        return self.trial.seconds or math.inf

    def fail(self, outcome: Outcome) -> None:
        self.trial = replace(self.trial, status=outcome.status, seconds=None, detail=outcome.detail)


class Contest:
    def __init__(
        self, referee: Referee, budget: Budget, show: Callable[[float, str], None]
    ) -> None:
        self.entries: list[Entry] = []
        self.duplicates = 0
        self._referee = referee
        self._budget = budget
        self._show = show
        self._final_seconds = min(0.06 * budget.seconds, 1.0)
        self._reserve = 1.5 * self._final_seconds
        self._finalists: list[Entry] = []

    @property
    def ranking(self) -> list[Entry]:
        right = [entry for entry in self.entries if entry.trial.is_right]
        return sorted(right, key=lambda entry: entry.seconds)

    def search(self, search: Search, workshop: Workshop, provider: str, overlaps: bool) -> None:
        """With `overlaps`, builds go on during measurements, which a CPU's would disturb."""
        default = search.propose(0.0)
        assert default is not None
        first = workshop.submit(default, _DEFAULT_BUILD_LIMIT, keep=True)
        pending: dict[Future[Build], None] = {first: None}
        depth = workshop.width * 3 // 2 if overlaps else workshop.width * 2
        is_first = True
        while True:
            while len(pending) < depth and self._has_room(len(pending)):
                config = search.propose(self._budget.spent(len(self.entries) + len(pending)))
                if config is None:
                    break
                pending[workshop.submit(config, self._build_limit())] = None
            if is_first:
                wait([first])
            left = max(self._budget.remaining - self._reserve, 0)
            mode = FIRST_COMPLETED if overlaps else ALL_COMPLETED
            done, unfinished = wait(pending, None if left == math.inf else left, mode)
            if unfinished and not overlaps:
                workshop.close()
            ready = [future for future in pending if future in done]
            for future in ready[:1] if overlaps else ready:
                del pending[future]
                if is_first or self._budget.remaining > self._reserve:
                    self._take(future.result(), search, provider)
                is_first = False
            if not done or self._budget.remaining <= self._reserve:
                return

    def enter(self, trial: Trial, artifact: Artifact) -> Entry:
        """Checks and times a candidate. `trial` has all but its outcome."""
        ranking = self.ranking
        outcome = self._referee.trial(artifact, ranking[0].seconds if ranking else math.inf)
        if outcome.is_fault and not self.entries:
            raise IndexError(outcome.detail)
        trial = replace(
            trial, status=outcome.status, seconds=outcome.seconds, detail=outcome.detail
        )
        self.entries.append(Entry(trial, artifact))
        return self.entries[-1]

    def retime(self) -> None:
        """Races the fastest, the default and each provider's best, since luck may have led."""
        ranking = self.ranking
        if len(ranking) < 2:
            return
        limit = ranking[0].seconds * _FINAL_MARGIN
        bests = {entry.trial.provider: entry for entry in reversed(ranking)}.values()
        others = [self.entries[0], *bests]
        finalists = [
            entry
            for place, entry in enumerate(ranking)
            if (place < _FINALISTS and entry.seconds <= limit)
            or (entry.trial.status is Status.TIMED and any(entry is other for other in others))
        ]
        self._show(1.0, f"timing {len(finalists)} finalists again")
        artifacts = [entry.artifact for entry in finalists if entry.artifact]
        times = self._referee.race(artifacts, self._final_seconds)
        for entry, seconds in zip(finalists, times or (), strict=False):
            entry.trial = replace(entry.trial, seconds=seconds)
        self._finalists = finalists

    def winner(self) -> Entry:
        """The fastest whose whole output is right."""
        for entry in [*sorted(self._finalists, key=lambda entry: entry.seconds), *self.ranking]:
            if entry.artifact is not None and entry.trial.is_right:
                failure = self._referee.audit(entry.artifact)
                if failure is None:
                    return entry
                entry.fail(failure)
        first = self.entries[0].trial
        raise TargetError(
            f"none of {len(self.entries)} candidates gave a right result;"
            f" the first was dropped as {first.status.replace('_', ' ')}: {first.detail}"
        )

    def _has_room(self, pending: int) -> bool:
        """Whether a build that starts now could still be measured."""
        builds = [entry.trial.build_seconds for entry in self.entries] or [0.0]
        in_time = self._budget.remaining - self._reserve > statistics.median(builds)
        return in_time and len(self.entries) + pending < self._budget.trials

    def _build_limit(self) -> float:
        if not self.entries:
            return _DEFAULT_BUILD_LIMIT / 10
        return 5 + 10 * max(entry.trial.build_seconds for entry in self.entries[:3])

    def _take(self, build: Build, search: Search, provider: str) -> None:
        if build.error is None and build.artifact is None:
            self.duplicates += 1
            return
        if build.does_not_fit and self.entries:
            return
        config = build.config
        status = Status.OVER_LIMIT if isinstance(build.error, ResourceError) else Status.UNBUILT
        detail = str(build.error)
        trial = Trial(
            config.to_text(), provider, status, None, detail, build.estimate, build.seconds
        )
        if build.artifact is None:
            self.entries.append(Entry(trial))
        elif (entry := self.enter(trial, build.artifact)).trial.is_right:
            search.record(config, entry.seconds)
        ranking = self.ranking
        note = f"{len(self.entries)} tried, {len(self.entries) - len(ranking)} dropped"
        note += f", best {duration(ranking[0].seconds)}" if ranking else ""
        self._show(self._budget.spent(len(self.entries)), note)
