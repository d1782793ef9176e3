"""One job's contenders: compiling them, comparing them with eager, and timing them."""

from __future__ import annotations

import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from benchmarks.figures import Row
from benchmarks.jobs import JOBS
from benchmarks.jobs.job import Step
from benchmarks.timing import copy_bandwidth, cpu_seconds, graph_seconds, stream_seconds
from einsmith.torch.bench.contenders import device_name, relative_error
from einsmith.torch.compile import Report, backend

_SAMPLES = 100_003
_LONGEST_GRAPH_SECONDS = 0.03
"""A step whose kernels take longer is not held up by its launches."""
_LISTED_KERNELS = 10
_ARGUMENT_SETS, _LOOP_STEPS = 101, 40


class Contenders:
    """It lives in the job's own process. Each method gives some fields of the job's row."""

    def __init__(self, name: str, full: bool) -> None:
        self._job, self._on_gpu = JOBS[name], full
        self._calls: dict[str, Callable[[], list[Tensor]]] = {}
        self._seconds: dict[str, float] = {}
        self._busy_seconds: dict[str, float] = {}
        self._least_bytes = 0

    def compile(self) -> Row:
        """Inductor's failure leaves eager as the peer; ours fails the job."""
        target = "cuda" if self._on_gpu else "cpu"
        torch.manual_seed(0)
        with torch.device(target):
            step = self._job.build(self._on_gpu)
        cotangent, self._least_bytes = step.cotangent(), step.least_bytes
        self._calls["eager"] = partial(step.run, cotangent)
        expected = _sample(self._calls["eager"]())
        report = Report()
        row: Row = {"compile_seconds": {}, "compile_cpu_seconds": {}, "error": {}}

        def enter(who: str, **options: Any) -> None:
            began, cpu_began = time.monotonic(), _cpu_time()
            forward = torch.compile(step.forward, dynamic=False, **options)
            call = partial(replace(step, forward=forward).run, cotangent)
            result = _sample(call())
            row["compile_seconds"][who] = time.monotonic() - began
            row["compile_cpu_seconds"][who] = _cpu_time() - cpu_began
            if not step.varies:
                row["error"][who] = relative_error(result, expected)
            self._calls[who] = call
            torch.cuda.empty_cache()

        try:
            enter("inductor")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            row["inductor_failure"] = f"{type(error).__name__}: {error}"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            enter("ours", backend=backend, options={"report": report})
        ours = (w for w in caught if "einsmith" in w.filename + w.category.__module__)
        return row | {
            "warnings": sorted({str(each.message) for each in ours}),
            "fallbacks": dict(report.fallbacks),
            "programs": len(report.kernels),
            "machine": _machine(target),
        }

    def time(self) -> Row:
        if not self._on_gpu:
            return {"us": _microseconds(cpu_seconds(self._calls, is_brief=True))}
        peaks = {}
        for who, call in self._calls.items():
            peaks[who] = _peak_megabytes(call)
            self._seconds[who] = stream_seconds(call, count=2)
        times = _microseconds(self._seconds)
        kernels = {who: _profile(call) for who, call in self._calls.items()}
        self._busy_seconds = {who: own["us"] / 1e6 for who, own in kernels.items()}
        return {"us": times, "us_without_graph": times, "peak_mb": peaks, "kernels": kernels}

    def time_graphs(self) -> Row:
        """It comes last, since a capture that fails can spoil the random generator."""
        best, failures = dict(self._seconds), {}
        for who, seconds in self._seconds.items():
            # Not by the step's own time: a busy host would then cost a peer its graph.
            if self._busy_seconds[who] < _LONGEST_GRAPH_SECONDS:
                try:
                    best[who] = min(seconds, graph_seconds(self._calls[who], seconds))
                except Exception as error:
                    failures[who] = f"{type(error).__name__}: {error}"
        row: Row = {"us": _microseconds(best), "capture_failures": failures}
        if self._least_bytes:
            row["bytes"], row["bandwidth"] = self._least_bytes, copy_bandwidth()
        return row


class ReplayedLoop:
    """An inference step under `mode="reduce-overhead"`, in a loop with no graph of its own.

    Its arguments are at other addresses at each step, and each result outlives the next step.
    """

    def __init__(self, step: Step) -> None:
        forward = torch.compile(
            step.forward, dynamic=False, backend=backend, mode="reduce-overhead"
        )
        self._step = replace(step, forward=forward)
        copies = ([each.clone() for each in step.args] for _ in range(_ARGUMENT_SETS))
        self._arguments = cycle([*copies])
        self._result = self._step.run()[0]
        expected = self._result.clone()
        for _ in range(_LOOP_STEPS):
            self._turn()
        self._error = None if step.varies else relative_error(self._result, expected)

    def _turn(self) -> None:
        with torch.no_grad():
            self._result = self._step.forward(*next(self._arguments))

    def time(self) -> Row:
        """`host` is the time to queue a step, and `waiting` is with a wait for each result."""

        def wait_for_turn() -> None:
            self._turn()
            torch.cuda.synchronize()

        laps = []
        for _ in range(_LOOP_STEPS):
            torch.cuda.synchronize()
            began = time.perf_counter()
            self._turn()
            laps.append(time.perf_counter() - began)
        seconds = {"host": statistics.median(laps)}
        seconds["loop"] = stream_seconds(self._turn, _LOOP_STEPS)
        seconds["waiting"] = stream_seconds(wait_for_turn, _LOOP_STEPS)
        seconds["captured"] = graph_seconds(self._step.run, seconds["loop"] / 4)
        ratio = seconds["loop"] / seconds["captured"]
        return {"us": _microseconds(seconds), "ratio": ratio, "error": self._error}


def _sample(results: Sequence[Tensor]) -> Tensor:
    """Evenly spaced elements, at an odd stride so that they are not all in one column."""
    return torch.cat([each.flatten()[:: each.numel() // _SAMPLES | 1].float() for each in results])


def _cpu_time() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def _microseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {who: each * 1e6 for who, each in seconds.items()}


def _peak_megabytes(call: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    torch.cuda.synchronize()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def _profile(call: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [each for each in profile.key_averages() if each.device_time_total]
    kernels.sort(key=lambda each: -each.device_time_total)
    return {
        "launches": sum(each.count for each in kernels),
        "us": sum(each.device_time_total for each in kernels),
        "slowest": [
            {"name": each.key[:70], "launches": each.count, "us": each.device_time_total}
            for each in kernels[:_LISTED_KERNELS]
        ],
    }


def _machine(target: str) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    return {
        "target": target,
        "scale": "gpu" if target == "cuda" else "small",
        "device": device_name(target),
        "versions": {"python": platform.python_version()} | versions,
    }
