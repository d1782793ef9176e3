"""Tuning as users see it."""

import json
import subprocess
import sys

import numpy as np
import pytest

import einsmith as es
from einsmith.store.store import default_store
from einsmith.tune import measurer, search, session, workers

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
random = np.random.default_rng(0)
A, B = random.standard_normal((70, 50), np.float32), random.standard_normal((50, 90), np.float32)


@pytest.mark.mostly_slow(2)
def test_the_winner_is_reported_recorded_and_used(target):
    op, a, b = target.op(PRODUCT), target.put(A), target.put(B)
    default = op._variant(a, b).compiler.default().to_text()
    report = op.tune(a, b, trials=4)
    assert report.counts["tried"] == 4 == report.counts["timed"] + report.counts["slow"]
    assert report.trials[0].config == default
    assert 0 < report.seconds <= report.default_seconds
    assert report.providers == {"generated": report.seconds}
    assert report.config in str(report) and "4 candidates" in str(report)
    assert json.loads(json.dumps(report.to_json()))["counts"] == report.counts
    assert [record.config for record in default_store().records()] == [report.config]
    for later in (op, target.op(PRODUCT), target.op(PRODUCT, config=report.config)):
        assert later._variant(a, b).artifact.config == report.config
        np.testing.assert_allclose(target.get(later(a, b)), A.astype(float) @ B, atol=1e-4)


@pytest.mark.mostly_slow(2)
def test_a_scatter_adds_exactly_once_after_tuning(target):
    op = target.op("dst[ids[I], J] +=. src[I, J]")
    arrays = [random.standard_normal((9, 20), np.float32), random.integers(0, 9, 50), A.T[:, :20]]
    dst, ids, src = (target.put(array.copy()) for array in arrays)
    report = op.tune(dst, ids, src, trials=3)
    assert all(trial.is_right for trial in report.trials)
    for now, before in zip((dst, ids, src), arrays, strict=True):
        np.testing.assert_array_equal(target.get(now), before)
    op(dst, ids, src)
    np.add.at(*arrays)
    np.testing.assert_allclose(target.get(dst), arrays[0], atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("text", "arguments", "out"),
    [
        ("y[I, J] = t[ids[I] * 2 + 1, J]", [("float32", (9, 20)), ("int32", (40,))], None),
        ("k[I] = ids[I] - 1; y[I] = t[k[I]]", [("uint8", (40,)), ("float16", (7,))], None),
        ("y[I] = t[(x[I] * 8).cast(`int64`)]", [("float32", (8,)), ("float32", (99,))], None),
        ("y[I] argmax=! x[I, J] * alpha", [("bfloat16", (33, 200)), 0.0], None),
        ("y[I] = x[I] - 1", [("int8", (300,))], None),
        ("y[] +=! log(x[I])", [("float64", (300,), (-2,))], None),
        ("y[I, J] = x[J, I]", [("float32", (0, 5))], None),
        ("y[I] = x[I - 1] where I in range(1, 50)", [("float32", (50,))], ("float32", (50,), (3,))),
    ],
)
def test_specs_are_tuned_on_valid_data(text, arguments, out):
    specs = [es.Spec(*each) if isinstance(each, tuple) else each for each in arguments]
    report = es.op(text).tune(*specs, out=out and es.Spec(*out), trials=2, in_process=True)
    assert [trial.detail for trial in report.trials if not trial.is_right] == []


def test_indices_out_of_bounds_are_the_callers_error():
    with pytest.raises(IndexError, match="t"):
        es.op("y[I] = t[ids[I]]").tune(A[0], np.array([1, 50]), trials=2, in_process=True)


@pytest.mark.parametrize(
    "options",
    [{"seconds": 0}, {"seconds": "10s"}, {"seconds": np.nan}, {"trials": 0}, {"trials": 2.5}],
)
def test_a_bad_budget_is_refused(options):
    with pytest.raises(es.ProgramError, match=f"{next(iter(options))} must be a positive"):
        es.op(PRODUCT).tune(A, B, **options)


def test_the_default_is_measured_however_short_the_time():
    report = es.op(PRODUCT).tune(A, B, seconds=1e-3)
    assert len(report.trials) == 1 and report.seconds == report.default_seconds


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    real = session.TuningSession._take

    def take(self, *arguments):
        if len(self.entries) == 2:
            raise KeyboardInterrupt
        real(self, *arguments)

    monkeypatch.setattr(session.TuningSession, "_take", take)
    report = es.op(PRODUCT).tune(A, B, seconds=600)
    assert report.interrupted and len(report.trials) == 2
    assert report.seconds == min(trial.seconds for trial in report.trials)
    assert [record.config for record in default_store().records()] == [report.config]


def interrupt_last_checks(monkeypatch, count):
    real, left = measurer.Measurer.audit, [KeyboardInterrupt] * count

    def audit(*given):
        if left:
            raise left.pop()
        return real(*given)

    monkeypatch.setattr(measurer.Measurer, "audit", audit)


@pytest.mark.slow
def test_ctrl_c_in_the_last_check_keeps_the_winner(monkeypatch):
    interrupt_last_checks(monkeypatch, 1)
    report = es.op(PRODUCT).tune(A, B, trials=3)
    (record,) = default_store().records()
    assert report.interrupted and record.config == report.config and record.stamp


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_a_record_that_its_first_use_checks(monkeypatch):
    interrupt_last_checks(monkeypatch, 2)
    op = es.op(PRODUCT)
    op(A, B)
    with pytest.raises(KeyboardInterrupt):
        op.tune(A, B, trials=3)
    (record,) = default_store().records()
    assert not record.stamp
    np.testing.assert_allclose(op(A, B), A.astype(float) @ B, atol=1e-4)
    assert op._variant(A, B).record.config == record.config and default_store().records()[0].stamp


@pytest.mark.slow
def test_workers_stay_warm_and_in_process_starts_none(monkeypatch):
    started, real = [], workers._Process
    monkeypatch.setattr(workers, "_Process", lambda *given: started.append(1) or real(*given))
    op = es.op(PRODUCT)
    op.tune(A, B, trials=1, in_process=True)
    assert not started
    op.tune(A, B, trials=1)
    op.tune(A[:9], B, trials=1)
    assert len(started) == 2  # one builds, and one measures


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_no_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    (tmp_path / "script.py").write_text(
        "import os, einsmith as es\n"
        "os.environ['PYTHONPATH'] = os.getcwd()\n"
        "print('once')\n"
        "es.op('y[I] = x[I] + 1').tune(es.Spec('float32', (99,)), trials=2, progress=True)\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "once\n"), done.stderr


def test_preselected_tries_the_models_first_choices_and_stops():
    op = es.op(PRODUCT)
    compiler = op._variant(A, B).compiler
    default = compiler.default()
    offers = [default, *(compiler.apply(default, move) for move in compiler.ranked(default))]
    report = op.tune(A, B, preselected=True, seconds=600, in_process=True)
    assert [trial.config for trial in report.trials[:2]] == [each.to_text() for each in offers[:2]]
    assert len(report.trials) <= 1 + search.SHORT_SEARCH
