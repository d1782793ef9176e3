"""A service started on version 1 of the jobs file. The sample is frozen: never edit it."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from einsmith.service.jobs import Jobs
from einsmith.service.models import Limits
from tests.service.clients import Service

FROZEN = Path(__file__).with_name("version_1") / "jobs.sql"


def restore(folder):
    """Writes the file, and gives its rows as they were stored."""
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as link:
        link.executescript(FROZEN.read_text())
        jobs = [json.loads(body) for (body,) in link.execute("SELECT body FROM jobs")]
        parts = {(job, name): body for job, name, body in link.execute("SELECT * FROM parts")}
        trials = link.execute("SELECT job, body FROM trials ORDER BY step").fetchall()
    assert [job["protocol"] for job in jobs] == ["json", "antares"]
    return jobs, parts, trials


def assert_kept(now, stored):
    """A later release may add fields."""
    assert {name: now[name] for name in stored} == stored


def test_old_jobs_are_served_whole(machines, tmp_path):
    jobs, parts, trials = restore(tmp_path)
    service = Service(machines.service("--state", tmp_path))
    for job in jobs:
        id = job["id"]
        assert_kept(service.get(f"/jobs/{id}"), job)
        assert service.http.get(f"/jobs/{id}/source").text == parts[id, "source"]
        for name in ("report", "records"):
            assert_kept(service.get(f"/jobs/{id}/{name}"), json.loads(parts[id, name]))
        own = [json.loads(body) for owner, body in trials if owner == id]
        for now, stored in zip(service.get(f"/jobs/{id}/trials"), own, strict=True):
            assert_kept(now, stored)


def test_old_requests_are_read_as_a_resumed_job_reads_them(tmp_path):
    stored, parts, _ = restore(tmp_path)
    with closing(Jobs(tmp_path, Limits())) as jobs:
        for id in (job["id"] for job in stored):
            assert_kept(jobs.request(jobs.job(id)).model_dump(), json.loads(parts[id, "request"]))
