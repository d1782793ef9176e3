"""The service when it is killed, crowded, or short of workers."""

import asyncio
import json
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

import einsmith as es
from einsmith.runtime.locks import file_lock
from einsmith.service import dispatcher
from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, JobRequest, Limits, State
from einsmith.store.store import StoreError, default_store
from tests.service.clients import CENTRED, PRODUCT, Service, endless, product
from tests.service.test_antares import QUEUED, RELU
from tests.tune.machines import until


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            found += map(int, task.read_text().split())
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.needs("curl")
def test_a_killed_service_resumes_its_queue_with_nothing_lost(machines):
    first = Service(machines.service())
    done = first.ended(first.submit(product(8, trials=1)))
    x = es.Spec("float32", (200, 300))
    (turn,) = (machines.folder / "store" / "turns").iterdir()

    def kill_after_five_trials():
        with file_lock(turn):
            trials = first.get(f"/jobs/{running}/trials")
            if len(trials) >= 5:
                family = descendants(first.process.pid)
                first.process.kill()
                until(lambda: not any(map(is_alive, family)))
                assert len(family) >= 4
                return trials
        return None

    with ThreadPoolExecutor(1) as threads:
        with file_lock(turn):  # no job gets anywhere while the device is ours
            waiting = threads.submit(es.op(CENTRED).tune, x, trials=14, server=first.url)
            running = until(lambda: first.get("/jobs", state="running")["jobs"])[0]["id"]
            queued, cancelled = (first.submit(product(m, trials=1)) for m in (9, 10))
            first.cancel(cancelled)
            assert first.curl(RELU, 1) == QUEUED
        before = until(kill_after_five_trials, slowest=0.05)
        assert len(before) < 14

        second = Service(machines.service(port=first.port))
        report = waiting.result()
    after = second.get(f"/jobs/{running}/trials")
    configs = [trial["config"] for trial in after]
    assert configs[: len(before)] == [trial["config"] for trial in before]
    assert sorted(set(configs)) == sorted(trial.config for trial in report.trials)
    assert len(after) == 14 and sum(trial in after for trial in before) >= len(before) - 4
    assert [record.config for record in default_store().records()] == [report.config]
    assert second.ended(queued)["state"] == "done"
    until(lambda: "Completed in 1 steps" in second.curl(RELU, 0))
    assert second.get(f"/jobs/{done['id']}") == done
    assert second.get(f"/jobs/{cancelled}")["state"] == "cancelled"


@pytest.mark.slow
def test_200_polling_clients_are_answered_while_a_job_outlives_its_process(service):
    id = service.submit(endless(51))
    service.job_when(id, lambda job: job["tried"])

    async def poll(number):
        """Three requests on a connection that is open at the same time as all the others."""
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        path, extra = (f"/api/v1/jobs/{id}", "") if number % 2 else ("/", f"COMPUTE_V1: {RELU}\r\n")
        await everyone.wait()
        for _ in range(3):
            writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{extra}\r\n".encode())
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            body = await reader.readuntil(b'"finished":null}' if number % 2 else b"\r\n0\r\n\r\n")
            assert json.loads(body)["state"] == "running" if number % 2 else b"// LOCAL" in body
        writer.close()

    async def crowd():
        await asyncio.gather(*map(poll, range(200)))

    everyone = asyncio.Barrier(200)
    asyncio.run(crowd())

    tried = service.get(f"/jobs/{id}")["tried"]
    (runner,) = (pid for pid in children(service.process.pid) if children(pid))
    os.kill(runner, signal.SIGKILL)
    job = service.job_when(id, lambda job: job["crashes"] and job["tried"] > tried + 1)
    assert job["note"].startswith("resumed after trial")
    service.cancel(id)
    assert service.ended(id)["state"] == "cancelled"


def add(jobs, id, source=""):
    fields = dict.fromkeys(("program", "arguments", "target", "device"), "")
    job = Job(id=id, protocol="json", trials=1, seconds=None, created=time.time(), **fields)
    return jobs.add(job, "", JobRequest(program=PRODUCT), source)


def test_only_the_oldest_ended_jobs_are_forgotten(tmp_path):
    with closing(Jobs(tmp_path, Limits(history=2))) as jobs:
        for id in "abcde":
            add(jobs, id)
            jobs.update(id, state=State.QUEUED if id == "a" else State.DONE)
        add(jobs, "f")
        assert [job.id for job in jobs.newest()] == list("feda")
        with pytest.raises(es.Error, match="no job 'b'"):
            jobs.part("b", "request")


def test_a_full_disk_refuses_a_job_and_keeps_the_others(tmp_path):
    with closing(Jobs(tmp_path, Limits())) as jobs:
        kept = add(jobs, "kept")
        jobs._link.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="disk is full"):
            add(jobs, "large", "x" * 10**5)
        assert jobs.newest() == [kept]


def test_a_queue_that_is_held_up_says_why_until_it_moves(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise StoreError("the disk is full")

    monkeypatch.setattr(dispatcher, "_RETRY_SECONDS", 0.05)
    with (
        closing(Jobs(tmp_path, Limits())) as jobs,
        closing(dispatcher.JobDispatcher(jobs, Limits(), [], None, 1)) as queue,
    ):
        add(jobs, "a")
        with monkeypatch.context() as patch:
            patch.setattr(jobs, "update", refuse)
            queue.start()
            assert until(lambda: queue.trouble) == "the queue is held up: the disk is full"
        until(lambda: jobs.job("a").finished and queue.trouble is None)


@pytest.mark.parametrize("damage", ["schema version 99", "not a database"])
def test_a_file_that_cannot_be_read_is_named_and_left_alone(tmp_path, damage):
    path = tmp_path / "jobs.sqlite"
    with closing(sqlite3.connect(path)) as link:
        link.execute("PRAGMA user_version = 99")
    before = path.read_bytes() if "99" in damage else b"\xff" * 4096
    path.write_bytes(before)
    with pytest.raises(StoreError, match=damage):
        Jobs(tmp_path, Limits())
    assert path.read_bytes() == before
