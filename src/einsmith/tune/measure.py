"""Checking and timing one artifact in this process, as the tuner would a candidate."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from einsmith.ir.program import Program
from einsmith.runtime.artifact import Artifact
from einsmith.tune.buffers import Array, BufferLayout
from einsmith.tune.data import DRAWS, store_for
from einsmith.tune.measure_worker import MeasureSetup, MeasureWorker
from einsmith.tune.oracle import Sample, affordable_count, choose_points
from einsmith.tune.pool import TuningDevice

_TIMING_SECONDS = 0.5
_REFERENCE_SECONDS = 5.0


class WrongResult(Exception):
    """A kernel disagrees with the reference. That is never the user's doing."""


def measure(program: Program, artifact: Artifact, target: str, values: Mapping[str, Any]) -> float:
    """The seconds of one call, on random data for which the result is right."""
    measure_worker = MeasureWorker(MeasureSetup(program, target, 0, values))
    if failure := measure_worker.audit(artifact):
        raise (IndexError if failure.is_fault else WrongResult)(failure.detail)
    with TuningDevice.open(target, 0).turn.taken():
        return measure_worker.race([artifact], _TIMING_SECONDS)[0]


def random_inputs(program: Program, names: Collection[str]) -> dict[str, Array]:
    return {
        tensor.name: BufferLayout.of(tensor).view(store_for(tensor, program, None, DRAWS[0]))
        for tensor in program.inputs
        if tensor.name in names
    }


def check_results(
    program: Program, values: Mapping[str, Any], results: Mapping[str, Array]
) -> None:
    """Samples each result that the reference can afford. `measure` checks the others' kernels."""
    for name, result in results.items():
        if count := affordable_count(program, name, _REFERENCE_SECONDS):
            points = choose_points(result.shape, count)
            found = np.broadcast_to(result[tuple(points.T)], len(points))
            if problem := Sample.of(program, values, name, points).mismatch(found):
                raise WrongResult(problem)
