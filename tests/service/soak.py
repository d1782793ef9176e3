"""Too slow for every change: `make test TESTS='tests/*/soak.py'`."""

import json
import random
import time

import dask
import distributed  # noqa: F401 (its defaults must be there before a test overrides any)
import pytest
import trustme

import einsmith as es
from tests.service.clients import Service, endless
from tests.service.test_cancels import Site
from tests.tune.machines import Machines
from tests.tune.test_cluster import DOUBLE, X, places


def test_the_service_tunes_on_a_cluster_and_waits_for_lost_workers(machines):
    scheduler = machines.scheduler()
    first = machines.worker(scheduler, "first")
    service = Service(machines.service("--cluster", scheduler.address))
    assert [device["name"] for device in service.get("/service")["devices"]] == ["first/cpu"]
    id = service.submit(endless(53))
    service.job_when(id, lambda job: job["tried"])
    first.kill()
    job = service.job_when(id, lambda job: job["note"].startswith("waiting"))
    machines.worker(scheduler, "second")
    service.job_when(id, lambda now: now["tried"] > job["tried"])
    service.cancel(id)
    assert service.ended(id)["has_report"]
    assert service.get(f"/jobs/{id}/trials")[-1]["measured_on"] == "second/cpu"


@pytest.mark.parametrize("has_cluster", [False, True])
def test_cancels_and_kills_at_random_moments_always_leave_a_checked_record(machines, has_cluster):
    options, draw = [], random.Random(0)
    if has_cluster:
        scheduler = machines.scheduler()
        options = ["--cluster", scheduler.address]
        for name in ("one", "two"):
            machines.worker(scheduler, name)
    site = Site(machines, options)
    site.start()
    for rows, events in enumerate(["c", "c", "c", "c", "kc", "ck", "kck", "ckk"], 70):
        id = site.service.submit(endless(rows, trials=draw.choice([3, 5000])))
        site.service.job_when(id, lambda job: job["tried"])
        for event in events:
            time.sleep(draw.uniform(0, 2) ** 2)
            before = site.service.get(f"/jobs/{id}/trials")
            if event == "c":
                site.service.cancel(id)
            else:
                site.kill()
                site.start()
        job = site.service.ended(id)
        assert (job["has_report"], job["note"], job["error"]) == (True, "", None)
        after = site.service.get(f"/jobs/{id}/report")["trials"]
        assert [each["config"] for each in after][: len(before)] == [t["config"] for t in before]
        (record,) = site.service.get(f"/jobs/{id}/records")["records"]
        assert record["config"] == job["config"] == site.hooks.audited


def test_a_cluster_over_tls_admits_only_those_with_a_certificate(tmp_path):
    authority = trustme.CA()
    ca, pem = str(tmp_path / "ca.pem"), str(tmp_path / "member.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    stranger = str(tmp_path / "stranger.pem")
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(stranger)

    def tune(certificate):
        tls = {"distributed.comm.tls.ca-file": ca, "distributed.comm.tls.client.cert": certificate}
        with dask.config.set(tls):
            return es.op(DOUBLE).tune(X[:99], trials=1, cluster=scheduler.address)

    with Machines(tmp_path) as machines:
        scheduler = machines.scheduler(
            "tls", json.dumps({"tls_ca_file": ca, "tls_scheduler_cert": pem})
        )
        machines.worker(scheduler, "one", "--tls-ca-file", ca, "--tls-cert", pem)
        assert places(tune(pem)) == {"one/cpu"}
        with pytest.raises(es.TargetError, match="cannot reach the scheduler"):
            tune(stranger)
        for absent, problem in [(None, "none is set"), ("absent.pem", "cannot be read")]:
            with pytest.raises(es.TargetError, match=problem):
                tune(absent)
