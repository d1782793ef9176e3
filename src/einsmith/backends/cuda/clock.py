"""Timing on the GPU's own clock, with the host's launch costs left out."""

from __future__ import annotations

import ctypes
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice, pairwise
from typing import TypeAlias

from einsmith.backends.cuda.library import Constant, SharedLibrary

Call: TypeAlias = Callable[[int], None]

_GRAPH_SECONDS = 1e-3
"""A replay this long hides the few microseconds between replays. A call this long needs none."""
_MOST_CALLS = 256
_FEWEST_REPLAYS, _MOST_SAMPLES = 3, 200


def median_seconds(cuda: SharedLibrary, stream: int, calls: Sequence[Call], budget: float) -> float:
    """The time of one call. The stream's context must be current."""
    cuda.call("cuCtxSynchronize")
    calls[0](stream)
    (once,) = _intervals(cuda, stream, [calls[-1]])
    once = max(once, 1e-6)
    if once > _GRAPH_SECONDS:
        turns = list(islice(cycle(calls), min(int(budget / once), _MOST_SAMPLES)))
        return statistics.median(_intervals(cuda, stream, turns) or [once])
    for call in calls[1:-1]:  # what a first call sets up must stay out of the graph
        call(stream)
    wanted = min(_GRAPH_SECONDS / once, _MOST_CALLS)
    turns = list(calls) * math.ceil(wanted / len(calls))
    with _graph(cuda, stream, turns) as replay:
        _, warm = _intervals(cuda, stream, [replay, replay])
        count = min(max(int(budget / max(warm, 1e-6)) - 2, _FEWEST_REPLAYS), _MOST_SAMPLES)
        return statistics.median(_intervals(cuda, stream, [replay] * count)) / len(turns)


def _intervals(cuda: SharedLibrary, stream: int, calls: Sequence[Call]) -> list[float]:
    """The seconds that each call takes, with all of them queued back to back."""
    with ExitStack() as stack:
        events = []
        for _ in range(len(calls) + 1):
            events.append(cuda.handle("cuEventCreate", Constant.CU_EVENT_DEFAULT))
            stack.callback(cuda.attempt, "cuEventDestroy_v2", events[-1])
        cuda.call("cuEventRecord", events[0], stream)
        for call, event in zip(calls, events[1:], strict=True):
            call(stream)
            cuda.call("cuEventRecord", event, stream)
        cuda.call("cuEventSynchronize", events[-1])
        seconds, milliseconds = [], ctypes.c_float()
        for start, stop in pairwise(events):
            cuda.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, stop)
            seconds.append(milliseconds.value / 1000)
        return seconds


@contextmanager
def _graph(cuda: SharedLibrary, stream: int, calls: Sequence[Call]) -> Iterator[Call]:
    executable = captured(cuda, stream, lambda: [call(stream) for call in calls])
    try:
        yield partial(cuda.call, "cuGraphLaunch", executable)
    finally:
        cuda.attempt("cuGraphExecDestroy", executable)


def captured(cuda: SharedLibrary, stream: int, launch: Callable[[], object]) -> int:
    """An executable graph of what `launch` puts on the stream, for the caller to destroy."""
    graph = ctypes.c_void_p()
    with ExitStack() as stack:
        stack.callback(cuda.attempt, "cuGraphDestroy", graph)  # refused while it is null
        cuda.call("cuStreamBeginCapture_v2", stream, Constant.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch()
        except BaseException:
            cuda.attempt("cuStreamEndCapture", stream, ctypes.byref(graph))
            raise
        cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        return cuda.handle("cuGraphInstantiateWithFlags", graph, 0)
