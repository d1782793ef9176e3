"""The SQLite file that holds every job, so that a killed service loses none."""

from __future__ import annotations

import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from einsmith.runtime.codec import decoding
from einsmith.service.errors import Busy, NotFound
from einsmith.service.models import (
    INTEGER_BOUND,
    AntaresRequest,
    Job,
    JobRequest,
    Limits,
    Request,
    State,
)
from einsmith.store.store import StoreError
from einsmith.tune.report import Trial

SCHEMA_VERSION = 1

_CREATE = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, key TEXT NOT NULL,
    state TEXT NOT NULL, body TEXT NOT NULL
);
CREATE INDEX by_key ON jobs (key);
CREATE INDEX by_state ON jobs (state);
CREATE TABLE parts (
    job TEXT REFERENCES jobs (id) ON DELETE CASCADE, name TEXT, body TEXT NOT NULL,
    PRIMARY KEY (job, name)
);
CREATE TABLE trials (
    job TEXT REFERENCES jobs (id) ON DELETE CASCADE, step INTEGER, body TEXT NOT NULL,
    PRIMARY KEY (job, step)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_OPEN = "state IN ('queued', 'running', 'cancelling')"
_SEARCHED = "casefold(id || {})".format(
    " || ".join(
        f"' ' || coalesce(json_extract(body, '$.{name}'), '')"
        for name in ("program", "arguments", "target", "device", "error")
    )
)


class Jobs:
    """One service has the file to itself. Every method may be called from any thread."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.path = folder / "jobs.sqlite"
        self._limits = limits
        self._lock = threading.RLock()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._link = sqlite3.connect(self.path, 1, check_same_thread=False)
            self._prepare()
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
                cause = "another service is using it"
            else:
                cause = getattr(error, "strerror", None) or str(error)
            raise StoreError(
                f"cannot keep jobs in {self.path}: {cause}. Name another folder with --state"
            ) from None

    def _prepare(self) -> None:
        link = self._link
        link.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = link.execute("PRAGMA user_version").fetchone()
        if version not in (0, SCHEMA_VERSION):
            link.close()
            raise sqlite3.DatabaseError(
                f"it has schema version {version}, and this Einsmith knows {SCHEMA_VERSION}"
            )
        link.execute("PRAGMA journal_mode = WAL")
        link.execute("PRAGMA foreign_keys = ON")
        link.create_function("casefold", 1, str.casefold)  # SQLite's `lower` knows only ASCII
        link.executescript(_CREATE if version == 0 else "BEGIN EXCLUSIVE; COMMIT")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Nothing else reads or changes a job meanwhile."""
        with self._lock:
            yield

    def add(self, job: Job, key: str, request: Request, source: str) -> Job:
        parts = {"request": json.dumps(request.model_dump()), "source": source}
        with self._transaction() as link:
            (waiting,) = link.execute(f"SELECT count(*) FROM jobs WHERE {_OPEN}").fetchone()
            if waiting >= self._limits.queue:
                raise Busy(f"the queue is full: the limit is {self._limits.queue} jobs")
            row = link.execute("INSERT INTO jobs VALUES (NULL, ?, ?, '', '')", (job.id, key))
            job = job.model_copy(update={"number": row.lastrowid})
            _write(link, job, parts, {})
            link.execute(
                "DELETE FROM jobs WHERE number IN (SELECT number FROM jobs"
                f" WHERE NOT {_OPEN} ORDER BY number DESC LIMIT -1 OFFSET ?)",
                (self._limits.history,),
            )
            return self.job(job.id)

    def update(
        self,
        id: str,
        parts: Mapping[str, str] = {},
        trials: Mapping[int, Trial] = {},
        begins_again: bool = False,
        **changes: Any,
    ) -> Job:
        """All or nothing. `trials` are by their steps, from 1. `begins_again` drops the others."""
        with self._transaction() as link:
            if begins_again:
                link.execute("DELETE FROM trials WHERE job = ?", (id,))
            job = self.job(id).model_copy(update=changes)
            _write(link, job, parts, trials)
        return job

    def job(self, id: str) -> Job:
        if not (found := self._jobs("WHERE id = ?", id)):
            raise NotFound(f"there is no job {id[:40]!r}")
        return found[0]

    def with_key(self, key: str) -> list[Job]:
        """The oldest first."""
        return self._jobs("WHERE key = ? ORDER BY number", key)

    def in_state(self, state: State, most: int = -1) -> list[Job]:
        """The oldest first."""
        return self._jobs("WHERE state = ? ORDER BY number LIMIT ?", state.value, most)

    def newest(
        self,
        most: int = -1,
        before: int | None = None,
        state: State | None = None,
        search: str = "",
    ) -> list[Job]:
        """`before` is a job's number. Each word of `search` must occur, and `#7` is job 7."""
        query = "WHERE number < ? AND state = coalesce(?, state)"
        words = search.casefold().split()
        for word in words:
            is_number = word.startswith("#") and word[1:].isdecimal()
            query += " AND '#' || number = ?" if is_number else f" AND instr({_SEARCHED}, ?)"
        values = before or INTEGER_BOUND, state and state.value, *words, most
        return self._jobs(f"{query} ORDER BY number DESC LIMIT ?", *values)

    def counts(self) -> dict[State, int]:
        found = dict(self._read("SELECT state, count(*) FROM jobs GROUP BY state"))
        return {state: found.get(state.value, 0) for state in State}

    def part(self, id: str, name: str) -> str:
        """A job's request, source, draft, report or records."""
        for (body,) in self._read("SELECT body FROM parts WHERE job = ? AND name = ?", id, name):
            return str(body)
        raise NotFound(f"the job {id} has no {name}: it is {self.job(id).state}")

    def request(self, job: Job) -> Request:
        kind = AntaresRequest if job.protocol == "antares" else JobRequest
        with decoding(f"the stored request of job {job.id}"):
            return kind.model_validate(json.loads(self.part(job.id, "request")))

    def trials(self, id: str, after: int = 0) -> list[Trial]:
        query = "SELECT body FROM trials WHERE job = ? AND step > ? ORDER BY step"
        with decoding(f"a stored trial of job {id}"):
            return [Trial._from_json(json.loads(body)) for (body,) in self._read(query, id, after)]

    def close(self) -> None:
        with self._lock:
            self._link.close()

    def _jobs(self, clauses: str, *values: object) -> list[Job]:
        rows = self._read(f"SELECT body FROM jobs {clauses}", *values)
        with decoding("a stored job"):
            return [Job.model_validate(json.loads(body)) for (body,) in rows]

    def _read(self, query: str, *values: object) -> Sequence[Any]:
        with self._lock, self._explained("read"):
            return self._link.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained("save"), self._link:
            yield self._link

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"the service cannot {verb} its jobs: {error}") from None


def _write(
    link: sqlite3.Connection, job: Job, parts: Mapping[str, str], trials: Mapping[int, Trial]
) -> None:
    body = _storable(json.dumps(job.model_dump(), ensure_ascii=False))
    link.execute("UPDATE jobs SET state = ?, body = ? WHERE id = ?", (job.state, body, job.id))
    for name, text in parts.items():
        row = job.id, name, _storable(text)
        link.execute("INSERT OR REPLACE INTO parts VALUES (?, ?, ?)", row)
    for step, trial in trials.items():
        text = _storable(json.dumps(vars(trial), ensure_ascii=False))
        link.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?)", (job.id, step, text))


def _storable(text: str) -> str:
    """JSON can spell half a surrogate pair. One job that held it would fail every listing."""
    return text.encode(errors="replace").decode()
