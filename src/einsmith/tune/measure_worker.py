"""The measuring worker: in a process of its own, it checks and times one candidate at a time."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from einsmith.backends.registry import driver_for
from einsmith.ir.program import Program
from einsmith.runtime.artifact import Artifact
from einsmith.tune.benchmark_inputs import BenchmarkInputs, LoadedCandidate
from einsmith.tune.checks import Checker
from einsmith.tune.data import DRAWS
from einsmith.tune.report import Status
from einsmith.tune.sign_test import MOST_PAIRS, rival_wins

_SPARE_SCRATCH = 2**31
_HOPELESS, _SLOW = 4.0, 1.5
"""How many times the best a single run, and then a short timing, may take."""
_COLD_SECONDS = 0.005
"""What a single run may take beyond that, since it finds its code and its threads cold."""
_GPU_TIMING_SECONDS, _CPU_TIMING_SECONDS = 0.004, 0.03
_ROUNDS = 7
_ENOUGH_VISIBILITY = 0.9


@dataclass(frozen=True)
class MeasureSetup:
    program: Program
    target: str
    index: int
    values: Mapping[str, Any]
    """The scalar arguments, and the user's integer tensors."""
    is_timed: bool = True


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float | None = None
    detail: str = ""
    is_fault: bool = False
    """An index from the data was out of bounds."""


class MeasureWorker:
    def __init__(self, problem: MeasureSetup) -> None:
        self._driver = driver_for(problem.target, problem.index)
        self._bench_inputs = BenchmarkInputs(
            problem.program, self._driver, problem.values, problem.is_timed
        )
        self._checker = Checker(self._bench_inputs)
        self._scratch_limit = math.inf
        self._bench_inputs.fill(DRAWS[0])
        self._draw = 0
        self._is_prepared = False
        with contextlib.suppress(IndexError):  # `_settle` looks for data that is valid
            self._prepare()

    def audit(self, artifact: Artifact) -> Outcome | None:
        """What is wrong with a candidate, judging by the whole of its output in several runs."""
        loaded = self._load(artifact)
        failure, _ = self._check(loaded, whole=True)
        if failure is None and (problem := self._checker.unsteady(loaded)):
            return Outcome(Status.WRONG, None, problem)
        return failure

    def trial(self, artifact: Artifact, best: float) -> Outcome:
        loaded = self._load(artifact)
        if artifact.calls_vendor:
            self._run(loaded)  # its first call sets the library up
        failure, once = self._check(loaded, whole=False)
        if failure is not None:
            return failure
        if once > _HOPELESS * best + _COLD_SECONDS:
            return Outcome(Status.SLOW, once)
        budget = _GPU_TIMING_SECONDS if self._driver.device.is_gpu else _CPU_TIMING_SECONDS
        if once * self._bench_inputs.copies > 2 * budget and best < math.inf:
            estimate = self._time(loaded, 0.0, copies=1)
            if estimate > _SLOW * best:
                return Outcome(Status.SLOW, estimate)
        return Outcome(Status.TIMED, self._time(loaded, budget, self._bench_inputs.copies))

    def race(self, artifacts: Sequence[Artifact], seconds: float) -> list[float]:
        """Median times from alternating rounds, so that a passing disturbance decides nothing."""
        deadline = time.monotonic() + seconds
        runners = [self._load(artifact) for artifact in artifacts]
        longest = _GPU_TIMING_SECONDS if self._driver.device.is_gpu else 1
        share = min(seconds / (2 * _ROUNDS * len(runners)), longest)
        laps: list[list[float]] = []
        while len(laps) < _ROUNDS and (not laps or time.monotonic() < deadline):
            laps.append(
                [self._time(runner, share, self._bench_inputs.copies) for runner in runners]
            )
        return [statistics.median(times) for times in zip(*laps, strict=True)]

    def sign_test(self, default: Artifact, rival: Artifact, seconds: float) -> bool:
        """Whether `rival` is the faster beyond doubt."""
        deadline, share = time.monotonic() + seconds, seconds / (2 * MOST_PAIRS)
        time_default, time_rival = (
            partial(self._time, self._load(artifact), share, self._bench_inputs.copies)
            for artifact in (default, rival)
        )
        return rival_wins(time_default, time_rival, lambda: time.monotonic() > deadline)

    def _load(self, artifact: Artifact) -> LoadedCandidate:
        return LoadedCandidate(
            artifact, self._bench_inputs, self._scratch_limit, not self._checker.is_staged
        )

    def _time(self, loaded: LoadedCandidate, budget: float, copies: int) -> float:
        calls = [loaded.call(copy) for copy in range(copies)]
        return max(self._driver.time(calls, budget), 1e-9)

    def _check(self, loaded: LoadedCandidate, whole: bool) -> tuple[Outcome | None, float]:
        once = self._run(loaded) if self._checker.has_baseline else self._settle(loaded)
        if fault := loaded.fault():
            return Outcome(Status.WRONG, None, fault, is_fault=True), once
        try:
            self._prepare()
            problem = self._checker.check(loaded, whole)
        except IndexError as error:
            return Outcome(Status.WRONG, None, str(error), is_fault=True), once
        if problem is not None:
            self._bench_inputs.restore()  # it may have written over an input, too
            return Outcome(Status.WRONG, None, problem), once
        if self._scratch_limit == math.inf:
            self._scratch_limit = (
                2 * loaded.scratch_bytes + 4 * self._bench_inputs.bytes + _SPARE_SCRATCH
            )
        return None, once

    def _run(self, loaded: LoadedCandidate) -> float:
        loaded.prepare()
        began = time.perf_counter()
        loaded.run()
        return time.perf_counter() - began

    def _prepare(self) -> None:
        if not self._is_prepared:
            self._checker.prepare()
            self._is_prepared = True

    def _settle(self, loaded: LoadedCandidate) -> float:
        """Chooses the test data that shows most: an all-NaN or all-zero result hides errors."""
        has_floats = any(tensor.dtype.is_float for tensor in self._bench_inputs.program.inputs)
        scores: list[float] = []
        for draw in range(len(DRAWS) if has_floats else 1):
            self._use(draw)
            once = self._run(loaded)
            scores.append(-1.0)
            with contextlib.suppress(IndexError):
                if not loaded.fault():
                    self._prepare()
                    scores[-1] = self._checker.visibility()
            if scores[-1] >= _ENOUGH_VISIBILITY:
                return once
        self._use(scores.index(max(scores)))
        return self._run(loaded)

    def _use(self, draw: int) -> None:
        if draw != self._draw:
            self._bench_inputs.fill(DRAWS[draw])
            self._draw, self._is_prepared = draw, False
