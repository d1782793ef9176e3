"""`einsmith bench --model FILE.onnx`: a model beside ONNX Runtime, where that is installed."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import einsmith as es
from einsmith.backends.registry import device_for
from einsmith.cli.model_job import make_model_job, median_seconds
from einsmith.cli.options import JobOptions, TuningOptions
from einsmith.cli.reporting import bad_index_as_mistake
from einsmith.tune.buffers import Array
from einsmith.tune.report import duration

_OURS, _PEER = "einsmith", "onnxruntime"


def bench_onnx(
    options: JobOptions, tuning: TuningOptions, batch: int | None, length: int | None, as_json: bool
) -> None:
    job, device = make_model_job(options, batch, length), device_for(options.target)
    job.tune(tuning)
    arrays = job.arrays()
    results, timers = job.results(arrays), {_OURS: job.timer(arrays)}
    difference, note = None, f"{_PEER} is timed beside the target cpu, where it is installed"
    if device.target == "cpu" and find_spec(_PEER):
        try:
            expected, timers[_PEER] = _peer(options.program, arrays, device.units)
        except Exception as error:  # it has a class of its own for each cause
            note = f"{_PEER} cannot run it: {str(error).splitlines()[0]}"
        else:
            difference = max(map(_difference, results.values(), expected), default=0.0)
    with bad_index_as_mistake():
        seconds = dict(zip(timers, median_seconds([*timers.values()]), strict=True))
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if as_json:
        row = {"name": Path(options.program).stem, "seconds": seconds, "difference": difference}
        facts = {"model": options.program, "device": device.name, "inputs": shapes}
        print(json.dumps({**facts, "rows": [row]}))
        return
    given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    print(f"{options.program} on {device.name}, for {given}")
    for label, each in seconds.items():
        print(f"{label:13}{duration(each)}")
    if difference is not None:
        print(f"{'ratio':13}{seconds[_PEER] / seconds[_OURS]:.2f} (its time over ours)")
        note = f"{'difference':13}{difference:.2g} of an output's largest magnitude, at most"
    print(note)


def _peer(
    path: str, arrays: Mapping[str, Array], threads: int
) -> tuple[Sequence[Array], Callable[[], float]]:
    runtime = import_module(_PEER)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    session = runtime.InferenceSession(Path(path).expanduser(), settings, ["CPUExecutionProvider"])

    def timed() -> float:
        began = time.perf_counter()
        session.run(None, arrays)
        return time.perf_counter() - began

    return session.run(None, arrays), timed


def _difference(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape:
        raise es.Error(f"an output has the shape {ours.shape}, but {theirs.shape} in {_PEER}")
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
    return float(np.abs(ours[differs] - theirs[differs]).max(initial=0) / largest)
