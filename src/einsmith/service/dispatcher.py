"""Runs the queue: each job in a child process, with every trial saved as it ends."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from einsmith.errors import Error
from einsmith.runtime.store import StoreError
from einsmith.service.clerk import Assignment, Clerk, Ending, Step
from einsmith.service.desk import fault, log
from einsmith.service.errors import kind_of
from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, Limits, State
from einsmith.tune.pool import NoDevice, Station
from einsmith.tune.workers import Crashed, Remote

_MOST_CRASHES = 3
_RETRY_SECONDS = 5.0
_CANCEL_SECONDS = 30.0
"""A cancelled job has this long to check its fastest candidate, and is then killed."""
_OVERTIME_SECONDS = 3600.0
"""Beyond its budget: the default is built and measured however long that takes."""


class Dispatcher:
    def __init__(
        self,
        jobs: Jobs,
        limits: Limits,
        stations: Sequence[Station],
        cluster: str | None,
        lanes: int,
    ) -> None:
        self._jobs = jobs
        self._limits = limits
        self._stations = stations
        self._cluster = cluster
        self._running: dict[str, Remote] = {}
        self._resting: dict[str, float] = {}
        """When each job that found no device may look again."""
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(lanes)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def cancel(self, id: str) -> Job:
        with self._changed, self._jobs.held():
            job = self._jobs.job(id)
            if job.state.has_ended or job.state is State.CANCELLING:
                return job
            if (host := self._running.get(id)) is None:
                return self._end(id, State.CANCELLED)
            job = self._jobs.update(id, state=State.CANCELLING)
        host.interrupt()
        deadline = threading.Timer(_CANCEL_SECONDS, host.close)
        deadline.daemon = True
        deadline.start()
        return job

    def close(self) -> None:
        """Running jobs stay as they are on disk, and the next service resumes them."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            hosts = list(self._running.values())
        for host in hosts:
            host.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _serve(self) -> None:
        while not self._is_closed:
            try:
                if taken := self._take():
                    self._attend(*taken)
            except Exception as error:  # such as a full disk: the job stays, to be tried again
                log.error("the queue is held up: %s", error)
                with self._changed:
                    self._changed.wait(_RETRY_SECONDS)

    def _take(self) -> tuple[Job, Remote] | None:
        with self._changed:
            if self._is_closed:
                return None
            self._adopt_orphans()
            now = time.monotonic()
            self._resting = {id: until for id, until in self._resting.items() if until > now}
            for job in self._jobs.in_state(State.QUEUED, len(self._resting) + 1):
                if job.id not in self._resting:
                    job = self._jobs.update(job.id, state=State.RUNNING)
                    host = self._running[job.id] = Remote(partial(Clerk, self._limits), "job")
                    return job, host
            self._changed.wait(_RETRY_SECONDS if self._resting else None)
        return None

    def _adopt_orphans(self) -> None:
        """Jobs that nothing is running, though the file says so, as after a kill."""
        for job in self._jobs.in_state(State.RUNNING):
            if job.id not in self._running:
                self._jobs.update(job.id, state=State.QUEUED, note=_resumed(job))
        for job in self._jobs.in_state(State.CANCELLING):
            if job.id not in self._running:
                self._end(job.id, State.CANCELLED)

    def _attend(self, job: Job, host: Remote) -> None:
        outcome: Ending | Exception
        try:
            outcome = self._tune(job, host)
        except Exception as error:
            outcome = error
        with closing(host), self._changed:
            del self._running[job.id]
            job = self._jobs.job(job.id)
            is_cancelled = job.state is State.CANCELLING
            if is_cancelled and not (isinstance(outcome, Ending) and outcome.report.interrupted):
                host.discard()  # the interrupt may be yet to land
            if isinstance(outcome, Ending):
                self._finish(job.id, outcome, is_cancelled)
            elif not (is_cancelled or self._is_closed):
                self._fail(job, outcome)

    def _tune(self, job: Job, host: Remote) -> Ending:
        earlier = self._jobs.trials(job.id)
        request = self._jobs.request(job)
        assignment = Assignment(request, self._stations, self._cluster, earlier, job.elapsed)
        steps = {trial.config: step for step, trial in enumerate(earlier, 1)}
        host.open()
        if self._jobs.job(job.id).state is State.CANCELLING:
            raise Crashed("it was cancelled before it began")
        limit = self._limits.seconds + _OVERTIME_SECONDS
        hear: Callable[[Step], None] = partial(self._note, job, steps)
        ending: Ending = host.ask("tune", assignment, limit=limit, hear=hear)
        return ending

    def _note(self, job: Job, steps: dict[str, int], news: Step) -> None:
        """Saves a trial. `steps` numbers the configs, so one measured again keeps its place."""
        trial = news.trial
        step = steps.setdefault(trial.config, len(steps) + 1)
        share = max(len(steps) / (job.trials or math.inf), news.elapsed / (job.seconds or math.inf))
        changes: dict[str, Any] = {
            "tried": len(steps),
            "elapsed": news.elapsed,
            "progress": min(share, 0.99),  # the finalists have yet to race
            "note": _resumed(job),
        }
        if step == 1:
            changes["default_seconds"] = trial.seconds
        if news.source is not None:
            changes |= {"best_seconds": trial.seconds, "best_step": step, "config": trial.config}
        parts = {} if news.source is None else {"source": news.source}
        self._jobs.update(job.id, parts, {step: trial}, **changes)

    def _finish(self, id: str, ending: Ending, is_cancelled: bool) -> None:
        """The finalists have been timed again, and one that led may have failed its last check."""
        report = ending.report
        steps = {trial.config: step for step, trial in enumerate(self._jobs.trials(id), 1)}
        trials = {steps.setdefault(each.config, len(steps) + 1): each for each in report.trials}
        self._end(
            id,
            State.CANCELLED if is_cancelled and report.interrupted else State.DONE,
            parts=ending.parts,
            trials=trials,
            has_report=True,
            tried=len(steps),
            elapsed=report.elapsed,
            default_seconds=report.default_seconds,
            best_seconds=report.seconds,
            best_step=steps[report.config],
            config=report.config,
            device=report.device,
        )

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, StoreError):
            raise error
        if isinstance(error, NoDevice) and self._cluster is not None:
            self._resting[job.id] = time.monotonic() + _RETRY_SECONDS
            self._jobs.update(job.id, state=State.QUEUED, note=f"waiting: {error}")
        elif isinstance(error, Crashed) and job.crashes + 1 < _MOST_CRASHES:
            log.warning("the process of job %s died, and the job is resumed: %s", job.id, error)
            self._jobs.update(job.id, state=State.QUEUED, crashes=job.crashes + 1)
        else:
            if not isinstance(error, Error | MemoryError):
                error = fault(error)
            self._end(job.id, State.FAILED, error=str(error), error_kind=kind_of(error))

    def _end(self, id: str, state: State, **changes: Any) -> Job:
        if state is State.DONE:
            changes["progress"] = 1.0
        return self._jobs.update(id, state=state, finished=time.time(), note="", **changes)


def _resumed(job: Job) -> str:
    return f"resumed after trial {job.tried}" if job.tried else ""
