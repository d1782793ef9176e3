"""Measuring on the real CUDA driver over a mock library: copies, error flags and graph timing."""

from dataclasses import replace

import pytest

import einsmith as es
from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.cuda.library import SharedLibrary
from einsmith.tune import benchmark_inputs, checks, measure_worker
from tests.backends.cuda.mock_gpu import MockGpu


def test_candidates_are_checked_and_timed_on_a_device(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    mock = MockGpu(tmp_path)
    monkeypatch.setattr(
        measure_worker, "driver_for", lambda *_: CudaDriver(0, SharedLibrary(mock.path))
    )
    monkeypatch.setattr(benchmark_inputs, "_MOST_COPIES", 3)
    monkeypatch.setattr(checks, "_WHOLE_BYTES", 2**12)
    monkeypatch.setattr(checks, "_WINDOW_BYTES", 2**6)
    monkeypatch.setattr("einsmith.backends.cuda.clock._MOST_CALLS", 3)
    monkeypatch.setattr("einsmith.backends.cuda.clock._MOST_SAMPLES", 3)
    op = es.op("y[I, J] = t[ids[I], J] * alpha", target="cuda:sm_90")
    variant = op._variant(es.Spec("float16", (9, 64)), es.Spec("int32", (100,)), 2.0)
    ((source, binary),) = variant.artifact.kernels
    mock.teach(source, binary)
    halved = replace(
        variant.artifact, kernels=((replace(source, blocks=source.blocks // 2), binary),)
    )

    on_device = measure_worker.MeasureWorker(
        measure_worker.MeasureSetup(variant.program, "cuda", 0, {"alpha": 2.0})
    )
    outcome = on_device.trial(variant.artifact, float("inf"))
    assert outcome.status == "timed" and outcome.seconds > 0
    assert on_device.trial(halved, outcome.seconds).status == "wrong"
    assert on_device.audit(variant.artifact) is None
    assert not mock.errors
