"""What is saved of a job as it runs, so that it can end with a result at any moment."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from einsmith.runtime.codec import decoding
from einsmith.service.errors import NotFound
from einsmith.service.job_worker import Result, TrialUpdate
from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, State
from einsmith.store.records import dump_record, dump_records, load_record
from einsmith.store.store import default_store
from einsmith.tune.report import Trial, read_report

_NO_BEST = {"best_seconds": None, "best_step": 0, "config": None}


class JobRecorder:
    """For one run of a job."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self.earlier = jobs.trials(job.id)
        self._jobs = jobs
        self._job = job
        self._model = job.model
        self._note = resumed(job) if job.state is State.RUNNING else ""
        self._steps = {trial.config: step for step, trial in enumerate(self.earlier, 1)}
        """A config that is measured again keeps its place."""

    def note(self, news: TrialUpdate) -> None:
        """Saves trials and the draft that follows from them, both or neither."""
        job, begins_again = self._job, self._model not in ("", news.model)
        if begins_again:
            self._steps.clear()
            self._note = f"begun again, since the service no longer has {self._model}"
        self._model = news.model
        trials = self._numbered(news.trials)
        tried = len(self._steps)
        share = max(tried / (job.trials or math.inf), news.elapsed / (job.seconds or math.inf))
        changes: dict[str, Any] = {
            "tried": tried,
            "elapsed": news.elapsed,
            "progress": min(share, 0.99),  # the finalists have yet to race
            "model": news.model,
            "note": self._note,
        }
        parts = {}
        if draft := news.draft:
            saved = {"report": draft.report.to_json(), "record": dump_record(draft.record)}
            parts = _source(draft) | {"draft": json.dumps(saved)}
        changes |= self._best(draft) if draft else _NO_BEST
        self._jobs.update(job.id, parts, trials, begins_again, **changes)

    def finish(self, state: State, result: Result, **changes: Any) -> None:
        report = result.report
        parts = {"report": json.dumps(report.to_json()), "records": dump_records([result.record])}
        trials = self._numbered(report.trials)
        changes |= self._best(result) | {"tried": len(self._steps), "elapsed": report.elapsed}
        parts |= _source(result)
        end(self._jobs, self._job.id, state, parts=parts, trials=trials, has_report=True, **changes)

    def abandon(self, state: State, cause: str, **changes: Any) -> None:
        """Ends a job that no process can finish, with the draft for its result."""
        id = self._job.id
        if (draft := self._draft()) is None:
            has_best = self._jobs.job(id).config is not None
            note = f"no record could be made of its best trial: {cause}" if has_best else ""
            end(self._jobs, id, state, note=note, **changes)
            return
        default_store().offer_record(draft.record, draft.report._measured)
        note = f"the best trial had no last check, since {cause}. Its record gets one on first use"
        self.finish(state, draft, note=note, **changes)

    def _draft(self) -> Result | None:
        jobs, id = self._jobs, self._job.id
        if jobs.job(id).config is None:
            return None
        try:
            text = jobs.part(id, "draft")
        except NotFound:  # its trials are from a release that saved none
            return None
        with decoding(f"the stored draft of job {id}"):
            saved = json.loads(text)
            report = replace(read_report(saved["report"]), trials=tuple(jobs.trials(id)))
            return Result(report, load_record(saved["record"]), None)

    def _numbered(self, trials: Sequence[Trial]) -> dict[int, Trial]:
        return {self._steps.setdefault(each.config, len(self._steps) + 1): each for each in trials}

    def _best(self, result: Result) -> dict[str, Any]:
        report = result.report
        return {
            "default_seconds": report.default_seconds,
            "best_seconds": report.seconds,
            "best_step": self._steps[report.config],
            "config": report.config,
            "device": report.device,
        }


def end(jobs: Jobs, id: str, state: State, note: str = "", **changes: Any) -> Job:
    if state is State.DONE:
        changes["progress"] = 1.0
    return jobs.update(id, state=state, finished=time.time(), note=note, **changes)


def resumed(job: Job) -> str:
    return f"resumed after trial {job.tried}" if job.tried else ""


def _source(result: Result) -> dict[str, str]:
    return {} if result.source is None else {"source": result.source}
