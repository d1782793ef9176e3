"""Whenever a job is cancelled, it ends with all its trials and a record of the best right one."""

import json
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import einsmith as es
from einsmith.store.store import DiskStore, default_store
from einsmith.tune import client
from tests.service.clients import CENTRED, Hooks, Service, endless, product
from tests.service.test_endurance import descendants, is_alive
from tests.service.test_stored_jobs import restore
from tests.tune.machines import Machines, until

pytestmark = pytest.mark.slow

ROWS = 60
X = np.random.default_rng(0).standard_normal((ROWS, 300), np.float32)
anywhere = pytest.mark.parametrize("site", ["local", "cluster"], indirect=True)


class Site:
    """A service that can be killed and started again on the same jobs."""

    def __init__(self, machines, options):
        self.machines, self.options = machines, options
        self.hooks = Hooks(machines.folder)
        self.service = None

    def start(self, *options, **variables):
        port = self.service.port if self.service else 0
        variables |= self.hooks.variables
        self.service = Service(
            self.machines.service(*self.options, *options, port=port, **variables)
        )
        return self.service

    def kill(self):
        family = descendants(self.service.process.pid)
        self.service.process.kill()
        self.service.process.wait()
        until(lambda: not any(map(is_alive, family)))

    def run_some(self, *options, **variables):
        """A job that is held after five trials or more."""
        self.hooks.hold("trial 5")
        id = self.start(*options, **variables).submit(endless(ROWS))
        return id, self.held(id, "trial 5")

    def held(self, id, place):
        self.hooks.reached(place)
        return self.service.get(f"/jobs/{id}/trials")

    def kill_the_job(self, place):
        os.kill(self.hooks.reached(place), signal.SIGKILL)

    def assert_best_is_kept(self, id, trials, state="cancelled", is_audited=True):
        service = self.service
        job = service.ended(id)
        assert (job["state"], job["has_report"]) == (state, True), job
        report = service.get(f"/jobs/{id}/report")
        assert report["interrupted"] and job["tried"] == len(trials)
        assert report["trials"] == service.get(f"/jobs/{id}/trials") == trials
        (record,) = service.get(f"/jobs/{id}/records")["records"]
        best = fastest(trials)
        for each in (record, report, trials[job["best_step"] - 1]):
            assert (each["config"], each["seconds"]) == (best["config"], best["seconds"])
        self.assert_record_serves(id, best["config"])
        if is_audited:
            assert (self.hooks.audited, job["note"]) == (best["config"], "")
        else:
            assert "no last check" in job["note"] and record["stamp"] == ""
        return job

    def assert_record_serves(self, id, config):
        http, path = self.service.http, self.machines.folder / "records.json"
        assert config in [
            each.config for each in DiskStore(self.machines.folder / "store").records()
        ]
        assert http.get(f"/jobs/{id}/source").text == es.op(CENTRED, config=config).source(X)
        path.write_bytes(http.get(f"/jobs/{id}/records").content)
        assert default_store().import_records(path) == 1
        op, centred = es.op(CENTRED), X - X.astype(float).sum(1, keepdims=True)
        np.testing.assert_allclose(op(X), abs(X - centred.max(0)).sum(1), rtol=1e-4)
        assert op._variant(X).artifact.config == config


def fastest(trials):
    return min((each for each in trials if each["seconds"]), key=lambda each: each["seconds"])


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("cluster")) as machines:
        scheduler = machines.scheduler()
        for name in ("one", "two"):
            machines.worker(scheduler, name)
        yield scheduler


@pytest.fixture
def site(request, machines):
    if getattr(request, "param", "local") == "local":
        return Site(machines, [])
    return Site(machines, ["--cluster", request.getfixturevalue("scheduler").address])


@pytest.mark.sampled(2, first=1)
@anywhere
def test_a_cancel_just_after_a_restart(site):
    id, trials = site.run_some()
    if site.options:
        assert {each["measured_on"] for each in trials} == {"one/cpu", "two/cpu"}
    site.kill()
    site.hooks.hold("trial 0")
    site.start().cancel(id)
    site.assert_best_is_kept(id, trials)


@pytest.mark.sampled(2)
@anywhere
def test_a_cancel_just_after_a_resume_keeps_the_earlier_trials(site):
    id, before = site.run_some()
    site.kill()
    site.hooks.hold("trial 1")
    site.start()
    trials = site.held(id, "trial 1")
    assert trials[1:] == before[1:] and trials[0] != before[0]
    site.service.cancel(id)
    site.assert_best_is_kept(id, trials)


@pytest.mark.sampled(2)
@anywhere
def test_a_cancel_during_the_winner_s_last_check(site):
    site.hooks.hold("audit")
    id = site.start().submit(endless(ROWS, trials=5))
    trials = site.held(id, "audit")
    winner = site.service.get(f"/jobs/{id}")["config"]
    site.service.cancel(id)
    site.hooks.release("audit")
    job = site.service.ended(id)
    assert (job["state"], job["config"], job["crashes"]) == ("cancelled", winner, 0)
    assert site.service.get(f"/jobs/{id}/report")["trials"] == trials
    assert site.hooks.audited == winner
    site.assert_record_serves(id, winner)


@pytest.mark.sampled(2)
@anywhere
@pytest.mark.parametrize("victim", ["service", "job"])
def test_a_cancel_before_a_kill(site, victim):
    site.hooks.hold("audit")
    id, trials = site.run_some()
    site.service.cancel(id)
    site.hooks.reached("audit")
    if victim == "service":
        site.kill()
        site.start()
    else:
        site.kill_the_job("audit")
    site.hooks.release("audit")
    site.assert_best_is_kept(id, trials)


def test_a_resumed_job_that_is_cancelled_in_the_queue_waits_for_no_other(site):
    site.hooks.hold("trial 5")
    service = site.start("--parallel", 2)
    first, id = service.submit(endless(ROWS + 1)), service.submit(endless(ROWS))
    service.job_when(id, lambda job: job["tried"] >= 5)
    site.kill()
    service = site.start()
    service.job_when(id, lambda job: job["state"] == "queued")
    trials = service.get(f"/jobs/{id}/trials")
    service.cancel(id)
    site.assert_best_is_kept(id, trials)
    assert service.get(f"/jobs/{first}")["state"] == "running"


def test_a_best_that_fails_its_last_check_gives_way_to_the_next(site):
    id, trials = site.run_some()
    site.kill()
    site.hooks.hold("trial 0")
    site.hooks.condemn(fastest(trials)["config"])
    fastest(trials).update(status="wrong", seconds=None, detail="a race")
    site.start().cancel(id)
    site.assert_best_is_kept(id, trials)


def test_a_last_check_that_never_ends_leaves_a_record_for_the_first_use_to_check(site):
    site.hooks.hold("audit")
    id, trials = site.run_some("--limit", "cancel_seconds=1")
    site.service.cancel(id)
    job = site.assert_best_is_kept(id, trials, is_audited=False)
    assert "no answer in 1.0 s" in job["note"]


def test_a_cancel_while_the_cluster_has_no_worker(machines):
    scheduler = machines.scheduler()
    workers = [machines.worker(scheduler, name) for name in ("one", "two")]
    site = Site(machines, ["--cluster", scheduler.address])
    id, _ = site.run_some()
    for worker in workers:
        worker.kill()
    site.hooks.release("trial 5")
    site.service.job_when(id, lambda job: job["note"].startswith("waiting"))
    trials = site.service.get(f"/jobs/{id}/trials")
    site.service.cancel(id)
    assert "no device" in site.assert_best_is_kept(id, trials, is_audited=False)["note"]


def test_a_job_that_is_killed_three_times_says_so_and_keeps_its_best(site):
    site.hooks.hold("trial 5")
    service = site.start()
    threads = ThreadPoolExecutor(1)
    with pytest.warns(UserWarning, match="no last check"):
        waiting = threads.submit(es.op(CENTRED).tune, X, trials=5000, server=service.url)
        threads.shutdown(wait=False)
        id = until(lambda: service.get("/jobs")["jobs"])[0]["id"]
        trials = site.held(id, "trial 5")
        site.hooks.hold("trial 0")
        for deaths, place in enumerate(["trial 5", "trial 0", "trial 0"], 1):
            site.kill_the_job(place)
            service.job_when(id, lambda job, deaths=deaths: job["crashes"] == deaths)
        with pytest.raises(es.TargetError, match=r"died 3 times.*SIGKILL.*memory runs out"):
            waiting.result()
    assert [each.config for each in default_store().records()] == [fastest(trials)["config"]]
    default_store().clear(records=True)
    assert site.assert_best_is_kept(id, trials, "failed", is_audited=False)["crashes"] == 3


def test_ctrl_c_while_the_service_is_down_cancels_when_it_is_back(site, monkeypatch):
    site.hooks.hold("trial 5")
    url, real, trials = site.start().url, client.Server._ask, []

    def interrupt(share, note):
        if not trials:
            trials.extend(site.held(site.service.get("/jobs")["jobs"][0]["id"], "trial 5"))
            site.kill()
            site.hooks.hold("trial 0")
            raise KeyboardInterrupt

    def ask(*given):
        try:
            return real(*given)
        except es.TargetError:
            site.start()
            raise

    monkeypatch.setattr(client.Server, "_ask", ask)
    report = es.op(CENTRED).tune(X, trials=5000, server=url, progress=interrupt)
    assert report.to_json()["trials"] == trials
    assert [each.config for each in default_store().records()] == [fastest(trials)["config"]]


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_times_of_another_thread_count_are_never_mixed_in(site, is_cancelled):
    site.hooks.hold("trial 5")
    id = site.start(EINSMITH_NUM_THREADS="1").submit(endless(ROWS))
    before = site.held(id, "trial 5")
    site.kill()
    site.hooks.hold(place := "trial 0" if is_cancelled else "trial 1")
    service = site.start(EINSMITH_NUM_THREADS="2")
    trials = site.held(id, place)
    service.cancel(id)
    service.ended(id)
    (record,) = service.get(f"/jobs/{id}/records")["records"]
    assert (record["threads"], len(trials)) == ((1, len(before)) if is_cancelled else (2, 1))
    assert record["seconds"] == fastest(trials)["seconds"]
    assert service.get(f"/jobs/{id}/report")["trials"] == trials


def test_jobs_that_an_earlier_release_left_cancelling_get_their_records(site, tmp_path):
    jobs, _, trials = restore(tmp_path)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as link, link:
        link.execute("DELETE FROM parts WHERE name IN ('report', 'records')")
        for job in jobs:
            body = json.dumps(job | {"state": "cancelling", "has_report": False, "finished": None})
            link.execute("UPDATE jobs SET state='cancelling', body=? WHERE id=?", (body, job["id"]))
    service = site.start("--state", tmp_path)
    for id in (job["id"] for job in jobs):
        job, own = service.ended(id), [json.loads(body) for owner, body in trials if owner == id]
        assert (job["state"], job["note"]) == ("cancelled", "")
        assert service.get(f"/jobs/{id}/report")["trials"] == own
        (record,) = service.get(f"/jobs/{id}/records")["records"]
        assert record["config"] == fastest(own)["config"] and record["stamp"]


def test_a_job_with_no_trial_ends_without_a_record(site):
    site.hooks.hold("trial 0")
    id = site.start().submit(product(trials=3))
    site.hooks.reached("trial 0")
    site.service.cancel(id)
    job = site.service.ended(id)
    assert (job["state"], job["has_report"], job["error"]) == ("cancelled", False, None)
