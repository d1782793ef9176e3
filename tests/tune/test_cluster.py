"""Tuning on several devices, and on a Dask cluster of real processes."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count

import numpy as np
import pytest

import einsmith as es
from einsmith.cli.main import main
from einsmith.store.store import default_store
from einsmith.tune import cluster, measure_worker
from einsmith.tune.build_pool import BuildPool
from einsmith.tune.cluster import Cluster
from einsmith.tune.dask_worker import SessionSetup, UnknownSession, WorkerExtension
from einsmith.tune.device_locks import Turn
from tests.tune.machines import Machines
from tests.tune.test_rejection import DOUBLE, RIGHT, SIZE, with_body

pytestmark = pytest.mark.slow

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
random = np.random.default_rng(0)
A, B = random.standard_normal((70, 50), np.float32), random.standard_normal((50, 90), np.float32)
X = random.standard_normal(SIZE, np.float32)
SYSTEM = "int mkdir(), rmdir(), kill(), getppid(), pause(), usleep();"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("cluster")) as machines:
        scheduler = machines.scheduler()
        machines.worker(scheduler, "one")
        machines.worker(scheduler, "two")
        machines.worker(scheduler, "other", device="cuda:interpreter:3")
        yield scheduler


def replace_kernels(monkeypatch, body_of):
    """The nth candidate becomes hand-written C, each with a source of its own."""
    real, numbers = BuildPool._generate, {}
    counter = count()

    def generate(self, host, config, limit):
        source_module, estimate = real(self, host, config, limit)
        number = numbers.setdefault((self, config), next(counter))
        return with_body(source_module, f"/* {number} */ {SYSTEM} {body_of(number)}"), estimate

    monkeypatch.setattr(BuildPool, "_generate", generate)


def places(report):
    return {trial.measured_on for trial in report.trials}


def test_work_is_spread_over_the_matching_workers_and_the_winner_is_used_here(shared):
    op = es.op(PRODUCT)
    report = op.tune(A, B, trials=5, cluster=shared.address)
    assert [trial.is_right for trial in report.trials] == [True] * 5
    assert places(report) == {"one/cpu", "two/cpu"} and "one/cpu, two/cpu" in str(report)
    store = default_store()
    (record,) = store.records()
    assert (record.config, record.stamp, store.usage().binaries) == (report.config, "", 0)
    np.testing.assert_allclose(op(A, B), A.astype(float) @ B, atol=1e-4)
    assert op._variant(A, B).artifact.config == report.config
    assert store.records()[0].stamp


def test_a_worker_lends_only_the_devices_that_it_was_given(shared):
    with closing(Cluster(shared.address)) as link:
        names = {tuning_device.name for tuning_device in link.tuning_devices()}
        assert names == {"one/cpu", "two/cpu", "other/cuda:3"}
        emulated = es.op(DOUBLE, target="cuda:interpreter")
        assert places(emulated.tune(X[:99], trials=1, cluster=link.client)) == {"other/cuda:3"}
        for target in ("cuda", "cuda:sm_90", "cpu:aarch64"):
            with pytest.raises(es.TargetError, match=f"no device for the target {target}.*one/cpu"):
                es.op(DOUBLE, target=target).tune(X, cluster=link.client)


def test_a_device_is_measured_by_one_tuning_at_a_time(shared, monkeypatch, tmp_path):
    """The two workers have the same processor, and so must take turns as well."""
    busy, clash = (json.dumps(str(tmp_path / name)) for name in ("busy", "clash"))
    guarded = f"if (mkdir({busy}, 0700)) mkdir({clash}, 0700); usleep(2000); rmdir({busy});"
    replace_kernels(monkeypatch, lambda _: f"{guarded} {RIGHT}")
    tune = partial(es.op(DOUBLE).tune, trials=3, cluster=shared.address)
    with ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(tune, [X, X]))
    trials = [trial for report in reports for trial in report.trials]
    assert [trial.is_right for trial in trials] == [True] * 6, [trial.detail for trial in trials]
    assert not (tmp_path / "clash").exists()


def test_results_that_travel_for_longer_than_a_poll_all_arrive(shared, monkeypatch):
    """Dask joins the transfers that overlap, so giving up on one would break the others."""
    from distributed import Client

    real, delays = Client._gather_remote, [0.3] * 2

    async def slowly(*given):
        await asyncio.sleep(delays.pop() if delays else 0)
        return await real(*given)

    monkeypatch.setattr(Client, "_gather_remote", slowly)
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.1)
    with (
        closing(Cluster(shared.address)) as link,
        closing(cluster.ClusterPool(link, "cpu", None)) as pool,
        ThreadPoolExecutor(2) as threads,
    ):
        hosts = pool.builders(str, 2)
        answers = list(threads.map(lambda host: host.ask("isascii", limit=60), hosts))
        for host in hosts:
            host.close()
    assert answers == [True, True] and not pool.lost


def test_a_tuning_finishes_when_a_worker_is_killed_mid_measurement(tmp_path, monkeypatch):
    def fatal(name):
        """The measuring process is the worker's child. Only the first run kills."""
        once = json.dumps(str(tmp_path / name))
        return f"if (!mkdir({once}, 0700)) {{ kill(getppid(), 9); pause(); }} {RIGHT}"

    with Machines(tmp_path) as machines:
        scheduler = machines.scheduler()
        workers = {name: machines.worker(scheduler, name) for name in ("one", "two")}
        bodies = {1: fatal("first")}
        replace_kernels(monkeypatch, lambda number: bodies.get(number, RIGHT))
        op = es.op(DOUBLE)
        report = op.tune(X, trials=5, cluster=scheduler.address)
        assert [trial.is_right for trial in report.trials] == [True] * 5
        statuses = {name: worker.poll() for name, worker in workers.items()}
        assert sorted(statuses.values(), key=bool) == [None, -signal.SIGKILL]
        assert statuses[report.trials[-1].measured_on.partition("/")[0]] is None
        np.testing.assert_array_equal(op(X), X * 2)

        replace_kernels(monkeypatch, lambda number: fatal("last") if number else RIGHT)
        default_store().clear(records=True)
        with pytest.raises(es.TargetError, match="lost its last worker"):
            op.tune(X, trials=2, cluster=scheduler.address)
        assert [record.config for record in default_store().records()] == [report.trials[0].config]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["127.0.0.1"], "needs a port"),
        (["ftp://127.0.0.1:1"], "must be an address"),
        (["127.0.0.1:1", "--device", "cpu:1"], "a device is named as in"),
        (["127.0.0.1:1", "--device", "tpu:0"], "no target named 'tpu'"),
        (["127.0.0.1:1", "--tls-cert", "x.pem"], "starts with tls://"),
        (["tls://127.0.0.1:1", "--tls-cert", "absent.pem"], "no file absent.pem"),
        (["127.0.0.1:1", "--host", "elsewhere.invalid"], "anyone who can reach"),
    ],
)
def test_a_worker_refuses_bad_options_before_it_connects(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(
        "einsmith.tune.dask_worker.work", lambda *_, **__: pytest.fail("it went on")
    )
    with pytest.raises(SystemExit) as ending:
        main(["worker", *arguments])
    assert ending.value.code == 2 and message in capsys.readouterr().err


def test_a_session_whose_client_has_gone_is_ended(tmp_path):
    extension, folder = WorkerExtension(tmp_path), tmp_path / "tuning"
    folder.mkdir()
    assert extension.call("tuning-0", SessionSetup(list, "build", None), ("__len__", (), 60)) == 0
    extension.end_idle(3600)
    assert extension.call("tuning-0", None, ("__len__", (), 60)) == 0
    extension.end_idle(0)
    with pytest.raises(UnknownSession):
        extension.call("tuning-0", None, ("__len__", (), 60))
    assert not folder.exists()


def test_only_the_local_devices_that_are_named_measure(monkeypatch):
    opened, real = [], measure_worker.driver_for
    monkeypatch.setattr(
        measure_worker, "driver_for", lambda *given: opened.append(given[1]) or real(*given)
    )
    op = es.op(DOUBLE, target="cuda:interpreter")
    report = op.tune(X[:999], trials=2, devices=[1, "cuda:3"], in_process=True)
    assert sorted(opened) == [1, 3] and places(report) == {"cuda:1", "cuda:3"}
    np.testing.assert_array_equal(op(X[:999]), X[:999] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": []}, "devices is empty"),
        ({"devices": ["cuda:0"]}, "devices must be 'all', or a list"),
        ({"devices": [-1]}, "devices must be 'all', or a list"),
        ({"devices": [0, 1]}, "processor is one device"),
        ({"builders": 0}, "builders must be a positive integer"),
        ({"cluster": 8786}, "must be an address"),
        ({"server": "ftp://127.0.0.1"}, "must be an address"),
        ({"cluster": "127.0.0.1:1", "server": "127.0.0.1:1"}, "give only one"),
        ({"devices": [0], "server": "127.0.0.1:1"}, "give only one"),
    ],
)
def test_a_bad_place_to_tune_is_refused(options, message):
    with pytest.raises(es.Error, match=message):
        es.op(DOUBLE).tune(X, **options)


def test_a_turn_follows_the_device_and_not_its_number(monkeypatch):
    def is_free(visible, index):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return Turn("cuda", index)._hardware != held

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    held = Turn("cuda", 2)._hardware
    assert [is_free(*each) for each in [("2", 0), ("3,2", 1), ("3,2", 0)]] == [False, False, True]


def test_builds_share_a_turn_that_a_measurement_waits_for():
    order = []

    def measure():
        with Turn("cpu").taken():
            order.append("measured")

    with Turn("cpu", is_shared=True).taken(), Turn("cpu", is_shared=True).taken():
        thread = threading.Thread(target=measure)
        thread.start()
        thread.join(0.2)
        order.append("built")
    thread.join()
    assert order == ["built", "measured"]
