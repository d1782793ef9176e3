"""Runs the queue: each job in a child process, with every trial saved as it ends."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from einsmith.errors import Error
from einsmith.service.errors import Fault, kind_of
from einsmith.service.job_recorder import JobRecorder, end, resumed
from einsmith.service.job_worker import JobAssignment, JobWorker, Result
from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, Limits, State
from einsmith.service.request_validator import fault, log
from einsmith.store.store import StoreError
from einsmith.tune.pool import NoDevice, TuningDevice
from einsmith.tune.workers import Crashed, Hung, Remote

_MOST_CRASHES = 3
_RETRY_SECONDS = 5.0
_OVERTIME_SECONDS = 3600.0
"""Beyond its budget: the default is built and measured however long that takes."""


class JobDispatcher:
    """A cancel interrupts the job's process, which checks the best trial and ends.

    Where there is no such process or it fails, a new one makes that check, in a slot that waits for
    no other job. If that fails as well, the job ends with the draft that its last trial saved.
    """

    def __init__(
        self,
        jobs: Jobs,
        limits: Limits,
        tuning_devices: Sequence[TuningDevice],
        cluster: str | None,
        slots: int,
    ) -> None:
        self.trouble: str | None = None
        """Why the queue is held up, if it is."""
        self._jobs = jobs
        self._limits = limits
        self._tuning_devices = tuning_devices
        self._cluster = cluster
        self._running: dict[str, Remote] = {}
        self._resting: dict[str, float] = {}
        """When each job that found no device may look again."""
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=(state,), daemon=True)
            for state in (*[State.QUEUED] * slots, State.CANCELLING)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def cancel(self, id: str) -> Job:
        with self._changed, self._jobs.held():
            job = self._jobs.job(id)
            if job.state.has_ended or job.state is State.CANCELLING:
                return job
            worker = self._running.get(id)
            if worker is None and job.config is None:
                return end(self._jobs, id, State.CANCELLED)
            job = self._jobs.update(id, state=State.CANCELLING, note="")
            if worker is None:
                self._resting.pop(id, None)
                self._changed.notify_all()
                return job
        worker.interrupt()
        deadline = threading.Timer(self._limits.cancel_seconds, worker.close)
        deadline.daemon = True
        deadline.start()
        return job

    def close(self) -> None:
        """Running jobs stay as they are on disk, and the next service resumes them."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            workers = list(self._running.values())
        for worker in workers:
            worker.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _serve(self, state: State) -> None:
        """A slot, which takes the jobs in one state."""
        while not self._is_closed:
            try:
                if taken := self._take(state):
                    self._attend(*taken)
            except Exception as error:  # such as a full disk: the job stays, to be tried again
                log.error("the queue is held up: %s", error)
                with self._changed:
                    self.trouble = f"the queue is held up: {error}"
                    self._changed.wait(_RETRY_SECONDS)

    def _take(self, state: State) -> tuple[Job, Remote] | None:
        with self._changed:
            if self._is_closed:
                return None
            self._adopt_orphans()
            now = time.monotonic()
            self._resting = {id: until for id, until in self._resting.items() if until > now}
            taken = self._resting.keys() | self._running.keys()
            for job in self._jobs.in_state(state, len(taken) + 1):
                if job.id not in taken:
                    if state is State.QUEUED:
                        job = self._jobs.update(job.id, state=State.RUNNING)
                    worker = self._running[job.id] = Remote(partial(JobWorker, self._limits), "job")
                    self.trouble = None
                    return job, worker
            if state is State.QUEUED:
                self.trouble = None
            self._changed.wait(_RETRY_SECONDS if self._resting else None)
        return None

    def _adopt_orphans(self) -> None:
        """Jobs that nothing is running, though the file says so, as after a kill."""
        for job in self._jobs.in_state(State.RUNNING):
            if job.id not in self._running:
                self._jobs.update(job.id, state=State.QUEUED, note=resumed(job))
                self._changed.notify_all()
        for job in self._jobs.in_state(State.CANCELLING):
            if job.id not in self._running and job.config is None:
                end(self._jobs, job.id, State.CANCELLED)

    def _attend(self, job: Job, worker: Remote) -> None:
        outcome: Result | Exception
        try:
            outcome = self._tune(job, worker)
        except Exception as error:
            outcome = error
        with closing(worker), self._changed:
            del self._running[job.id]
            self._changed.notify_all()
            now = self._jobs.job(job.id)
            was_interrupted = now.state is not job.state
            if was_interrupted and not (isinstance(outcome, Result) and outcome.report.interrupted):
                worker.discard()  # the interrupt may be yet to land
            if isinstance(outcome, Result):
                is_cancelled = now.state is State.CANCELLING and outcome.report.interrupted
                state = State.CANCELLED if is_cancelled else State.DONE
                JobRecorder(self._jobs, now).finish(state, outcome)
            elif not (was_interrupted or self._is_closed):
                self._fail(now, outcome)

    def _tune(self, job: Job, worker: Remote) -> Result:
        recorder, is_cancelled = JobRecorder(self._jobs, job), job.state is State.CANCELLING
        assignment = JobAssignment(
            self._jobs.request(job),
            self._tuning_devices,
            self._cluster,
            recorder.earlier,
            job.elapsed,
            job.model,
            is_cancelled,
        )
        worker.open()
        if self._jobs.job(job.id).state is not job.state:
            raise Crashed("it was cancelled before it began")
        limits = self._limits
        limit = limits.cancel_seconds if is_cancelled else limits.seconds + _OVERTIME_SECONDS
        result: Result = worker.ask("tune", assignment, limit=limit, hear=recorder.note)
        return result

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, StoreError):
            raise error
        is_cancelled = job.state is State.CANCELLING
        if isinstance(error, NoDevice) and self._cluster is not None and not is_cancelled:
            self._resting[job.id] = time.monotonic() + _RETRY_SECONDS
            self._jobs.update(job.id, state=State.QUEUED, note=f"waiting: {error}")
            return
        if isinstance(error, Crashed):
            state = job.state if is_cancelled else State.QUEUED
            if job.crashes + 1 < _MOST_CRASHES:
                log.warning("the process of job %s died, and is replaced: %s", job.id, error)
                self._jobs.update(job.id, state=state, crashes=job.crashes + 1)
                return
            job = self._jobs.update(job.id, crashes=job.crashes + 1)
        error = _explained(job, error)
        recorder = JobRecorder(self._jobs, job)
        if is_cancelled:
            recorder.abandon(State.CANCELLED, str(error))
        else:
            recorder.abandon(
                State.FAILED, "the job failed", error=str(error), error_kind=kind_of(error)
            )


def _explained(job: Job, error: Exception) -> Exception:
    if isinstance(error, Crashed):
        log.error("job %s is given up: %s", job.id, error)
        return Fault(
            f"the job's process died {job.crashes} times, and was given up after {job.tried}"
            f" trial(s). The last time: {str(error).splitlines()[0]}"
        )
    if isinstance(error, Hung):
        return Fault(f"the job's process gave {error}")
    return error if isinstance(error, Error | MemoryError) else fault(error)
