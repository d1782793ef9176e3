"""What a tuning found."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any

from einsmith.text import Shown


class Status(StrEnum):
    TIMED = "timed"
    SLOW = "slow"
    """Right, but cut off after a rough timing."""
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    OVER_LIMIT = "over_limit"
    """It needs more registers, shared memory or scratch than there is."""
    UNBUILT = "unbuilt"
    """The compiler failed on it, or took too long."""


@dataclass(frozen=True)
class Trial:
    """One candidate."""

    config: str
    provider: str
    status: Status
    seconds: float | None = None
    detail: str = ""
    """Why it was dropped."""
    estimate: float | None = None
    """The cost model's seconds."""
    build_seconds: float = 0.0
    measured_on: str = ""
    """The device, after its worker's name in a cluster."""

    @staticmethod
    def _from_json(data: Mapping[str, Any]) -> Trial:
        known = {field.name: data[field.name] for field in fields(Trial)}
        return replace(Trial(**known), status=Status(data["status"]))

    @property
    def is_right(self) -> bool:
        return self.status in (Status.TIMED, Status.SLOW)


@dataclass(frozen=True, repr=False)
class TuningReport(Shown):
    """Times are those of one call's kernels, in seconds."""

    config: str
    """The winner, as text for `es.op(..., config=)`."""
    provider: str
    seconds: float
    default_seconds: float | None
    """None where the untuned default failed, or Ctrl-C came before it."""
    providers: Mapping[str, float | str]
    """Each provider's best time, or why it has none."""
    trials: tuple[Trial, ...]
    duplicates: int
    """Candidates that were skipped because an earlier one had the same source."""
    roofline_seconds: float
    elapsed: float
    interrupted: bool = False
    device: str = ""
    """The model that the winner was made for."""

    @property
    def counts(self) -> dict[str, int]:
        """How many candidates were tried, and how many ended in each way."""
        ended = Counter(trial.status for trial in self.trials)
        counts = {status.value: ended[status] for status in Status}
        return {"tried": len(self.trials), **counts, "duplicate": self.duplicates}

    @property
    def _measured(self) -> set[str]:
        """The configs that were judged. A want of time, disk or memory may have kept others out."""
        unjudged = (Status.UNBUILT, Status.OVER_LIMIT)
        return {trial.config for trial in self.trials if trial.status not in unjudged}

    def to_json(self) -> dict[str, Any]:
        trials = [{**vars(trial), "status": trial.status.value} for trial in self.trials]
        return {**vars(self), "counts": self.counts, "trials": trials}

    def __repr__(self) -> str:
        best = f"{duration(self.seconds)} ({self.provider})"
        best += f", {self.roofline_seconds / self.seconds:.0%} of the roofline"
        rows = [("best", best)]
        if self.default_seconds is not None:
            gain = self.default_seconds / self.seconds
            rows += [("default", f"{duration(self.default_seconds)}; tuned is {gain:.2f}x as fast")]
        if len(self.providers) > 1:
            rows += [("providers", describe_providers(self.providers))]
        places = sorted({trial.measured_on for trial in self.trials} - {""})
        if len(places) > 1 or any("/" in place for place in places):
            rows += [("devices", f"{self.device}: {', '.join(places)}")]
        counts = self.counts
        tried = counts.pop("tried")
        search = f"{tried} candidate{'s' * (tried != 1)} in {self.elapsed:.1f} s"
        ended = ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in counts.items() if n)
        rows += [("search", f"{search}{' (interrupted)' * self.interrupted}: {ended}")]
        return "\n".join(f"{label:10}{text}" for label, text in [*rows, ("config", self.config)])


def read_report(data: Mapping[str, Any]) -> TuningReport:
    """From what `TuningReport.to_json` gave."""
    known = {field.name: data[field.name] for field in fields(TuningReport)}
    return replace(TuningReport(**known), trials=tuple(map(Trial._from_json, data["trials"])))


def describe_providers(providers: Mapping[str, float | str]) -> str:
    """The fastest first."""
    times = {name: time for name, time in providers.items() if not isinstance(time, str)}
    order = sorted(providers.items(), key=lambda item: (times.get(item[0], math.inf), item[0]))
    return "; ".join(
        f"{name} stepped aside ({time})" if isinstance(time, str) else f"{name} {duration(time)}"
        for name, time in order
    )


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"
