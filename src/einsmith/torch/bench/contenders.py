"""One subject under eager PyTorch, Inductor and Einsmith: whether they agree, and their times."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from einsmith.backends.registry import device_for
from einsmith.errors import TargetError
from einsmith.torch.bench.layers import distinct_layers
from einsmith.torch.bench.subjects import Subject, tensors_in
from einsmith.torch.compile import Report, backend

EAGER, INDUCTOR, EINSMITH, WITH_ATEN = "eager", "inductor", "einsmith", "einsmith+aten"
UNTUNED = "einsmith untuned"

_ROUND_SECONDS = 0.1
_PAUSE_SECONDS = 0.2
"""Another library's idle threads spin for a while, and a GPU's clocks need to recover."""
_MOST_RECOMPILES = 256
_LEAST_TOLERANCE, _TOLERANCE = 1e-3, 2.0
"""A relative error from float32 may be this large, and this many times eager mode's on top."""


class Disagreement(Exception):
    """A compiled model's result is not eager mode's."""


class Contender:
    """Compiled, checked and, on a GPU, captured as one CUDA graph."""

    def __init__(self, subject: Subject, compiler: Any = None, **options: Any) -> None:
        """`compiler` is a back end for `torch.compile`, and None means eager mode."""
        function: Callable[..., Any] = subject.module
        if compiler is not None:
            function = torch.compile(
                function, backend=compiler, dynamic=False, options=options or None
            )
        began = time.monotonic()
        # Layers of one class, and the contenders for each, all count as one function's recompiles.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=_MOST_RECOMPILES):
            results = tensors_in(function(*subject.args, **subject.kwargs))
            self.first_seconds = time.monotonic() - began
        expected, exact = subject.expected
        self.error = max(map(relative_error, results, exact), default=0.0)
        usual = max(map(relative_error, expected, exact), default=0.0)
        self.is_right = self.error <= _LEAST_TOLERANCE + _TOLERANCE * usual
        self._call: Callable[[], Any] = lambda: function(*subject.args, **subject.kwargs)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._finish: Callable[[], None] = lambda: None
        if expected[0].is_cuda:
            self._finish = torch.cuda.synchronize
            try:
                self._graph = self._capture()
            except RuntimeError:
                message = f"{subject.name} waits for the GPU, so it is timed with no CUDA graph"
                warnings.warn(message, stacklevel=1)

    @torch.no_grad()
    def seconds(self) -> float:
        """The median of one round of calls."""
        time.sleep(_PAUSE_SECONDS if self._graph is None else _PAUSE_SECONDS / 10)
        self._lap()
        laps: list[float] = []
        deadline = time.monotonic() + _ROUND_SECONDS / (1 if self._graph is None else 5)
        while len(laps) < 3 or time.monotonic() < deadline:
            laps.append(self._lap())
        return statistics.median(laps)

    def _lap(self) -> float:
        if self._graph is None:
            began = time.perf_counter()
            self._call()
            self._finish()
            return time.perf_counter() - began
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._graph.replay()  # the card is busy while the timed replays are queued
        start.record()
        self._graph.replay()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000 / 2  # it gives milliseconds, for two replays

    @torch.no_grad()
    def _capture(self) -> torch.cuda.CUDAGraph:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._call()
        with torch.cuda.graph(graph, stream=side):
            self._call()
        return graph


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite where the result is not finite but should be."""
    is_same = (result == expected) | (result.isnan() & expected.isnan())
    gap = (result.float() - expected.float()).masked_fill(is_same, 0).norm()
    scale = expected.float().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return float((gap / scale).nan_to_num(torch.inf, torch.inf))


@dataclass
class Row:
    name: str
    count: int = 1
    seconds: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    """The first call's, which holds tracing, building and tuning."""
    errors: dict[str, float] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)
    lowered: float = 1.0
    """The share of the operators that Einsmith lowered."""

    def ratio(self, ours: str = EINSMITH, peer: str = INDUCTOR) -> float | None:
        """The peer's time over ours."""
        is_known = {ours, peer} <= self.seconds.keys() and ours not in self.wrong
        return self.seconds[peer] / self.seconds[ours] if is_known else None

    def enter(self, label: str, contender: Contender, rounds: list[float]) -> None:
        self.seconds[label] = statistics.median(rounds)
        self.first_seconds[label] = contender.first_seconds
        self.errors[label] = contender.error
        self.wrong += [] if contender.is_right else [label]


def device_name(target: str) -> str:
    if target == "cuda" and not torch.cuda.is_available():
        raise TargetError("PyTorch finds no GPU here")
    device = device_for(target)
    return device.name if device.is_gpu else f"{device.name} with {device.units} thread(s)"


def with_layers(model: Subject, count: int) -> list[Subject]:
    """The model, and the layers that take most of its time in eager mode."""
    layers = distinct_layers(model) if count else []
    if len(layers) > count:
        slowest = sorted(layers, key=lambda each: -each.count * Contender(each).seconds())[:count]
        layers = [layer for layer in layers if any(layer is each for each in slowest)]
    return [model, *layers]


def compare(
    subject: Subject, options: Mapping[str, Any], untuned: bool = False, turns: int = 3
) -> Row:
    """The contenders take turns. `options` are those of the `einsmith` back end.

    Where they allow the vendor library, that is a contender of its own. With `untuned`, so is
    the model as it is compiled before any tuning.
    """
    report, allowed = Report(), options.get("providers", ())
    own = {**options, "providers": [name for name in allowed if name != "aten"] or None}
    entrants = {EAGER: Contender(subject), INDUCTOR: Contender(subject, "inductor")}
    if untuned:
        entrants[UNTUNED] = Contender(subject, backend, **{**own, "tune": 0})
    entrants[EINSMITH] = Contender(subject, backend, **own, report=report)
    if "aten" in allowed:
        entrants[WITH_ATEN] = Contender(subject, backend, **options)
    rounds = [[each.seconds() for each in entrants.values()] for _ in range(turns)]
    row = Row(subject.name, subject.count, lowered=report.share)
    for at, (label, contender) in enumerate(entrants.items()):
        row.enter(label, contender, [times[at] for times in rounds])
    return row
