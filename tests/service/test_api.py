"""The JSON API, and `op.tune(server=)`."""

import base64
import socket

import numpy as np
import pytest

import einsmith as es
from einsmith.cli.main import main
from einsmith.store.store import default_store
from einsmith.tune import client
from tests.service.clients import CENTRED, PRODUCT, endless, product, tensor

random = np.random.default_rng(0)
A, B = random.standard_normal((70, 50), np.float32), random.standard_normal((50, 90), np.float32)
GATHER = "y[I] = t[ids[I]] * alpha"


def test_a_job_is_submitted_watched_and_fetched(service, tmp_path):
    id = service.submit(product(program=f"{PRODUCT} # \ud800", trials=3))
    job = service.ended(id)
    assert (job["state"], job["tried"], job["progress"]) == ("done", 3, 1)
    assert job["program"] == f"{PRODUCT} # ?"
    assert job["arguments"] == "a=float32[48,40] b=float32[40,56]"
    trials, report = service.get(f"/jobs/{id}/trials"), service.get(f"/jobs/{id}/report")
    assert sorted(trials, key=str) == sorted(report["trials"], key=str)
    assert service.get(f"/jobs/{id}/trials", after=2) == trials[2:]
    winner = trials[job["best_step"] - 1]
    assert (winner["config"], winner["seconds"]) == (job["config"], job["best_seconds"])
    assert service.get("/jobs", state="done", before=job["number"] + 1, limit=1)["jobs"] == [job]
    assert service.cancel(id) == job

    a, b = A[:48, :40].copy(), B[:40, :56].copy()
    assert service.http.get(f"/jobs/{id}/source").text == es.op(
        PRODUCT, config=job["config"]
    ).source(a, b)
    (tmp_path / "records.json").write_bytes(service.http.get(f"/jobs/{id}/records").content)
    assert default_store().import_records(tmp_path / "records.json") == 1
    op = es.op(PRODUCT)
    np.testing.assert_allclose(op(a, b), a.astype(float) @ b, atol=1e-4)
    assert op._variant(a, b).record.config == job["config"]


@pytest.mark.slow
def test_cancelling_drops_a_queued_job_and_keeps_a_running_one_s_best(service):
    running, queued = (service.submit(endless(m)) for m in (49, 50))
    assert service.cancel(queued)["state"] == "cancelled"
    assert "has no report" in service.http.get(f"/jobs/{queued}/report").json()["error"]
    service.job_when(running, lambda job: job["tried"])
    assert service.cancel(running)["state"] == "cancelling"
    job = service.ended(running)
    assert (job["state"], job["has_report"]) == ("cancelled", True)
    assert service.get(f"/jobs/{running}/report")["interrupted"]
    assert service.get(f"/jobs/{queued}")["tried"] == 0


def test_a_machine_with_no_compiler_tunes_remotely_and_keeps_the_result(service, monkeypatch):
    op, a = es.op(PRODUCT, dynamic={"a": [0]}), A.ravel()[1:1751].reshape(50, 35).T
    out = np.empty((90, 35), np.float32).T
    with monkeypatch.context() as laptop:
        laptop.setenv("EINSMITH_CC", "no-such-compiler")
        report = op.tune(a, B, out=out, trials=2, server=service.url)
    assert [trial.is_right for trial in report.trials] == [True, True]
    (record,) = default_store().records()
    assert (record.config, record.seconds, record.stamp) == (report.config, report.seconds, "")
    arguments = service.get("/jobs", limit=1)["jobs"][0]["arguments"]
    assert arguments == str(record.signature) and "~35" in arguments and "align(4)" in arguments
    np.testing.assert_allclose(op(a, B, out=out), a.astype(float) @ B, atol=1e-4)
    assert op._variant(a, B, out=out).artifact.config == report.config


def test_the_service_reads_a_program_as_its_client_does(service):
    """`k` would be an axis, if `inputs` did not say that it is a scalar."""
    op = es.op("y[I] +=! x[k, I]", inputs=["k", "x"])
    op.tune(3, A, trials=1, server=service.url)
    assert "k=" in service.get("/jobs", limit=1)["jobs"][0]["arguments"]
    np.testing.assert_array_equal(op(3, A), A[3])


def test_the_command_line_exports_what_a_service_tuned(service, tmp_path):
    arguments = ["y[I] = x[I] * 5", "-i", "x=float32[50]", "--trials", "1", "-o", str(tmp_path)]
    with pytest.raises(SystemExit) as ending:
        main(["export", *arguments, "--server", service.url])
    assert not ending.value.code
    assert service.get("/jobs", limit=1)["jobs"][0]["config"] == default_store().records()[0].config
    np.testing.assert_array_equal(es.load(tmp_path)(A[0]), A[0] * 5, strict=True)


def test_a_winner_for_another_model_is_kept_under_that_model(service, monkeypatch):
    (theirs,) = service.get("/service")["devices"]
    monkeypatch.setenv("EINSMITH_NUM_THREADS", str(theirs["device"]["units"] + 1))
    op = es.op("y[I] = x[I] * 3")
    with pytest.warns(UserWarning, match="will not use it"):
        op.tune(A[0], trials=1, server=service.url)
    assert [record.threads for record in default_store().records()] == [theirs["device"]["units"]]
    assert op._variant(A[0]).record is None


def test_ctrl_c_in_the_client_cancels_the_job_and_keeps_the_best(service):
    notes = []

    def interrupt(share, note):
        notes.append(note)
        if sum("best" in each for each in notes) == 1 and "best" in note:
            raise KeyboardInterrupt

    report = es.op(CENTRED).tune(B, trials=5000, server=service.url, progress=interrupt)
    assert report.interrupted and service.get("/jobs", limit=1)["jobs"][0]["state"] == "cancelled"
    assert [record.config for record in default_store().records()] == [report.config]


def test_remote_errors_keep_their_kind(service):
    with pytest.raises(IndexError, match="t"):
        es.op(GATHER).tune(A[0], np.array([1, 50]), 2.0, trials=1, server=service.url)
    with pytest.raises(es.ProgramError, match="limit is 10,000 trials"):
        es.op(PRODUCT).tune(A, B, trials=10**5, server=service.url)
    with pytest.raises(es.TargetError, match="no device for the target cuda; it has cpu"):
        es.op(PRODUCT, target="cuda").tune(A, B, server=service.url)
    with pytest.raises(es.TargetError, match="Not Found"):
        es.op(PRODUCT).tune(A, B, server=f"{service.url}/elsewhere")
    assert not default_store().records()


def test_an_absent_service_is_named_and_its_token_is_not():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(es.TargetError, match=f"cannot reach the service at http://{address}:"):
            client.Server(f"http://:secret@{address}").tuning_devices()


def gather(**changes):
    inputs = {"t": tensor(9), "ids": tensor(4, dtype="int32"), "alpha": 2.0}
    return {"program": GATHER, "inputs": inputs | changes}


@pytest.mark.parametrize(
    ("request_", "kind", "message"),
    [
        (product(program="c[M, N] +=! a[M, K] * b[K, N"), "ProgramError", "line 1, column"),
        (product(program="y[I] = \ud800"), "ProgramError", ""),
        (product(program="c[M] = a[M, K]" + " " * 100_000), "ProgramError", "limit is 100,000"),
        (product(trials=0), "ProgramError", "body.trials"),
        (product(trials="7"), "ProgramError", "body.trials"),
        (product(seconds=float("nan")), "ProgramError", "body.seconds"),
        (product(seconds=10**6), "ProgramError", "limit is 21,600 seconds"),
        (product(steps=5), "ProgramError", "body.steps: Extra inputs"),
        (product(target="cuda:./profile.toml"), "ProgramError", "body.target"),
        (product(target="tpu"), "TargetError", "no target named"),
        (product(device="Cray-1 x1"), "TargetError", "no device of the model"),
        (product(providers=["triton"]), "TargetError", "no provider can run"),
        (product(2**40), "ProgramError", "limit is 4,294,967,296"),
        (product(-1), "ProgramError", "inputs.a.tensor.shape.0"),
        (
            {"program": "y[I, J] = x[I] * x[J]", "inputs": {"x": tensor(10**6)}},
            "ProgramError",
            "bytes",
        ),
        ({"program": "y[I] = I where I in 1000000000000"}, "ProgramError", "bytes"),
        (
            {
                "program": "y[] +=! x[I] * x[J] * x[(I * J + K) % 7] where K in 999999",
                "inputs": {"x": tensor(10**6)},
            },
            "ProgramError",
            "operations",
        ),
        (gather(t=tensor(9, strides=[2**50])), "ProgramError", "bytes"),
        (gather(t=tensor(9, dtype="complex64")), "ShapeError", "complex"),
        (gather(t="float32"), "ShapeError", "t must be a number, or a tensor"),
        (gather(t=3), "ShapeError", "t must be"),
        (gather(alpha=tensor(3)), "ShapeError", "scalar argument"),
        (gather(alpha=10**400), "ShapeError", "alpha must be a number"),
        (gather(alfa=1), "ShapeError", "did you mean 'alpha'"),
        (
            gather(ids=tensor(4, dtype="int32", data=base64.b64encode(b"abcd").decode())),
            "ShapeError",
            "does not fit",
        ),
        (gather(t=tensor(1, data="AAAAAA==")), "ShapeError", "always random"),
        ([], "ProgramError", "body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(service, request_, kind, message):
    before = service.get("/jobs")["counts"]
    response = service.post(request_)
    assert response.status_code in (422, 503), response.text
    assert response.json()["kind"] == kind and message in response.json()["error"], response.text
    assert sum(service.get("/jobs")["counts"].values()) == sum(before.values())


def test_bodies_must_be_json_of_a_bounded_size(service):
    post, as_json = service.http.post, {"Content-Type": "application/json"}
    assert post("/jobs", content=b"{", headers=as_json).status_code == 422
    assert post("/jobs", content=b"[" * 100_000, headers=as_json).status_code in (400, 422)
    assert "Content-Type" in post("/jobs", data={"program": PRODUCT}).json()["error"]
    for body in (b" " * (2**23 + 1), iter([b" " * 2**20] * 9)):
        response = post("/jobs", content=body, headers=as_json)
        assert response.status_code == 413 and "8,388,608 bytes" in response.json()["error"]
    for path in ("/jobs/none", "/jobs/none/trials", "/jobs/none/source"):
        response = service.http.get(path)
        assert (response.status_code, response.json()["error"]) == (404, "there is no job 'none'")
