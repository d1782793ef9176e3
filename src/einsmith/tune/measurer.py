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
from einsmith.reference.sampling import stepping_cost
from einsmith.runtime.artifact import Artifact
from einsmith.tune.measure_worker import MeasureSetup, MeasureWorker, Outcome
from einsmith.tune.pool import WorkerPool
from einsmith.tune.report import Status
from einsmith.tune.worker_group import WorkerGroup
from einsmith.tune.workers import Crashed, Hung, Lost, Worker

_FIRST_LIMIT = 600.0
_LEAST_LIMIT, _PATIENCE = 2.0, 10.0
"""A later candidate may take this many seconds, and this many times what the first one took."""


def _measure_worker_on(problem: MeasureSetup, index: int) -> MeasureWorker:
    return MeasureWorker(replace(problem, index=index))


class Measurer:
    """It has a measuring process for each of the pool's devices."""

    def __init__(self, problem: MeasureSetup, pool: WorkerPool) -> None:
        self._worker_group = WorkerGroup(
            partial(pool.measurers, partial(_measure_worker_on, problem)), in_rotation=True
        )
        self._threads = ThreadPoolExecutor(self._worker_group.size, "einsmith-measure")
        self._limit = _FIRST_LIMIT
        # A disputed element sends the reference through every step of a recurrence again.
        self._dispute_seconds = stepping_cost(problem.program)
        self.baseline: Artifact | None = None
        """The first right candidate, whose output the others' are compared with."""
        self._with_baseline: set[Worker] = set()
        """Those whose measuring worker has run the baseline."""
        self._worker_group.start()

    @property
    def width(self) -> int:
        """How many candidates it takes at once."""
        return 1 if self.baseline is None else self._worker_group.size

    def trials(self, candidates: Sequence[tuple[Artifact, float]]) -> list[tuple[Outcome, str]]:
        """For each candidate with the time to beat: its outcome, and the device that gave it."""
        works = [partial(self._trial, *heat) for heat in candidates]
        return list(
            (self._threads.map if len(works) > 1 else map)(self._worker_group.assign, works)
        )

    def audit(self, artifact: Artifact) -> Outcome | None:
        failure: Outcome | None = self._worker_group.assign(
            partial(self._in_full, "audit", (artifact,))
        )
        return failure

    def race(self, artifacts: Sequence[Artifact], seconds: float) -> list[float] | None:
        """All on one device. None if one of them failed, which leaves their earlier times."""
        times = self._worker_group.assign(partial(self._in_full, "race", (artifacts, seconds)))
        return None if isinstance(times, Outcome) else list(times)

    def sign_test(self, default: Artifact, rival: Artifact, seconds: float) -> bool:
        """Whether `rival` is the faster beyond doubt. It is not, if either of them failed."""
        return (
            self._worker_group.assign(
                partial(self._in_full, "sign_test", (default, rival, seconds))
            )
            is True
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._worker_group.close()
        self._threads.shutdown()

    def _trial(self, artifact: Artifact, best: float, worker: Worker) -> tuple[Outcome, str]:
        self._brief(worker)
        began = time.monotonic()
        # A library may search for its own algorithm in its first call.
        limit = _FIRST_LIMIT if artifact.calls_vendor else self._limit
        outcome: Outcome = self._judge(worker, "trial", (artifact, best), limit)
        if outcome.seconds is not None and self.baseline is None:
            seconds = time.monotonic() - began + self._dispute_seconds
            self._limit = _LEAST_LIMIT + _PATIENCE * seconds
            self.baseline = artifact
            self._with_baseline.add(worker)
        return outcome, worker.role

    def _in_full(self, method: str, arguments: tuple[Any, ...], worker: Worker) -> Any:
        self._brief(worker)
        return self._judge(worker, method, arguments, _FIRST_LIMIT)

    def _brief(self, worker: Worker) -> None:
        try:
            worker.open()
            if self.baseline is not None and worker not in self._with_baseline:
                worker.ask("audit", self.baseline, limit=_FIRST_LIMIT)
                self._with_baseline.add(worker)
        except (Crashed, Hung, MemoryError) as error:
            raise TargetError(
                f"the tuner could not set up its copies of the arguments on {worker.role}: {error}"
            ) from None

    def _judge(self, worker: Worker, method: str, arguments: tuple[Any, ...], limit: float) -> Any:
        try:
            return worker.ask(method, *arguments, limit=limit)
        except (ResourceError, MemoryError) as error:
            return Outcome(Status.OVER_LIMIT, None, str(error))
        except BaseException as error:
            self._with_baseline.discard(worker)
            if isinstance(error, Lost) or not isinstance(error, Exception):
                raise
            worker.discard()  # after a fault, a GPU context fails every later call
            status = Status.HUNG if isinstance(error, Hung) else Status.CRASHED
            return Outcome(status, None, str(error))
