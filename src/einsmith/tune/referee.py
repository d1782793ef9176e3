"""The tuner's side of the measuring processes, which any candidate may crash or hang."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from einsmith.codegen.resources import ResourceError
from einsmith.errors import TargetError
from einsmith.runtime.artifact import Artifact
from einsmith.tune.crew import Crew
from einsmith.tune.pool import Pool
from einsmith.tune.report import Status
from einsmith.tune.rig import Outcome, Problem, Rig
from einsmith.tune.workers import Crashed, Host, Hung, Lost

_FIRST_LIMIT = 600.0
_LEAST_LIMIT, _PATIENCE = 2.0, 10.0
"""A later candidate may take this many seconds, and this many times what the first one took."""


def _rig_on(problem: Problem, index: int) -> Rig:
    return Rig(replace(problem, index=index))


class Referee:
    """It has a measuring process for each of the pool's devices."""

    def __init__(self, problem: Problem, pool: Pool) -> None:
        self._crew = Crew(partial(pool.measurers, partial(_rig_on, problem)), in_rotation=True)
        self._threads = ThreadPoolExecutor(self._crew.size, "einsmith-measure")
        self._limit = _FIRST_LIMIT
        self.witness: Artifact | None = None
        """The first right candidate, whose output the others' are compared with."""
        self._briefed: set[Host] = set()
        """Those whose rig has run the witness."""
        self._crew.start()

    @property
    def width(self) -> int:
        """How many candidates it takes at once."""
        return 1 if self.witness is None else self._crew.size

    def trials(self, heats: Sequence[tuple[Artifact, float]]) -> list[tuple[Outcome, str]]:
        """For each candidate with the time to beat: its outcome, and the device that gave it."""
        works = [partial(self._trial, *heat) for heat in heats]
        return list((self._threads.map if len(works) > 1 else map)(self._crew.assign, works))

    def audit(self, artifact: Artifact) -> Outcome | None:
        failure: Outcome | None = self._crew.assign(partial(self._in_full, "audit", (artifact,)))
        return failure

    def race(self, artifacts: Sequence[Artifact], seconds: float) -> list[float] | None:
        """All on one device. None if one of them failed, which leaves their earlier times."""
        times = self._crew.assign(partial(self._in_full, "race", (artifacts, seconds)))
        return None if isinstance(times, Outcome) else list(times)

    def duel(self, default: Artifact, rival: Artifact, seconds: float) -> bool:
        """Whether `rival` is the faster beyond doubt. It is not, if either of them failed."""
        return self._crew.assign(partial(self._in_full, "duel", (default, rival, seconds))) is True

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._crew.close()
        self._threads.shutdown()

    def _trial(self, artifact: Artifact, best: float, host: Host) -> tuple[Outcome, str]:
        self._brief(host)
        began = time.monotonic()
        # A library may search for its own algorithm in its first call.
        limit = _FIRST_LIMIT if artifact.calls_vendor else self._limit
        outcome: Outcome = self._judge(host, "trial", (artifact, best), limit)
        if outcome.seconds is not None and self.witness is None:
            self._limit = _LEAST_LIMIT + _PATIENCE * (time.monotonic() - began)
            self.witness = artifact
            self._briefed.add(host)
        return outcome, host.role

    def _in_full(self, method: str, arguments: tuple[Any, ...], host: Host) -> Any:
        self._brief(host)
        return self._judge(host, method, arguments, _FIRST_LIMIT)

    def _brief(self, host: Host) -> None:
        try:
            host.open()
            if self.witness is not None and host not in self._briefed:
                host.ask("audit", self.witness, limit=_FIRST_LIMIT)
                self._briefed.add(host)
        except (Crashed, Hung, MemoryError) as error:
            raise TargetError(
                f"the tuner could not set up its copies of the arguments on {host.role}: {error}"
            ) from None

    def _judge(self, host: Host, method: str, arguments: tuple[Any, ...], limit: float) -> Any:
        try:
            return host.ask(method, *arguments, limit=limit)
        except (ResourceError, MemoryError) as error:
            return Outcome(Status.OVER_LIMIT, None, str(error))
        except BaseException as error:
            self._briefed.discard(host)
            if isinstance(error, Lost) or not isinstance(error, Exception):
                raise
            host.discard()  # after a fault, a GPU context fails every later call
            status = Status.HUNG if isinstance(error, Hung) else Status.CRASHED
            return Outcome(status, None, str(error))
