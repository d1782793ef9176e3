"""CUDA graphs that never overwrite a result that the caller still holds.

A graph is kept for each set of addresses. A caching allocator often hands a loop the same few again
and again, and then nothing is copied. Small tensors that keep moving go through static buffers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from einsmith.runtime.static_buffers import StaticBuffers

_MOST_GRAPHS = 16
_MOST_SIGHTINGS = 64


class GraphCapture(Protocol):
    """Makes CUDA graphs of one plan's launches."""

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph of its own."""

    def run_and_capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Does the work of `launch` once, and gives what does it again on the current stream."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy of bytes from one address to another, on the current stream."""


@dataclass(slots=True)
class _Graph:
    replay: Callable[[], None]
    last_call: int


class Replayer:
    """Calls `launch`, or replays it for arguments that it has met twice before."""

    def __init__(
        self, launch: Callable[..., None], capture: GraphCapture, static: StaticBuffers
    ) -> None:
        self._launch, self._capture, self._static = launch, capture, static
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls = 0
        self._seen: dict[Hashable, None] = {}
        self._lock = threading.Lock()

    def run(self, addresses: tuple[int, ...], params: tuple[Any, ...]) -> None:
        if self._capture.is_capturing():
            return self._launch(*addresses, *params)
        static, spelled = self._static, repr(params)  # -0.0 is not 0.0
        with self._lock:
            self._calls += 1
            own = static.instead_of(addresses)
            graph = self._graphs.get((own, spelled))
            if graph is None and static.learns_from(addresses):
                own = static.instead_of(addresses)
            if graph or self._is_second_sighting((own, spelled)):
                static.copy_in(self._capture.copy, own, addresses)
                if graph:
                    graph.last_call = self._calls
                    graph.replay()
                else:
                    self._run_and_keep((own, spelled), partial(self._launch, *own, *params))
                return static.copy_out(self._capture.copy, own, addresses)
        return self._launch(*addresses, *params)

    def _is_second_sighting(self, key: Hashable) -> bool:
        if key in self._seen:
            del self._seen[key]
            return True
        self._seen[key] = None
        if len(self._seen) > _MOST_SIGHTINGS:
            del self._seen[next(iter(self._seen))]
        return False

    def _run_and_keep(self, key: Hashable, launch: Callable[[], None]) -> None:
        graphs = self._graphs
        graphs[key] = _Graph(self._capture.run_and_capture(launch), self._calls)
        if len(graphs) > _MOST_GRAPHS:
            del graphs[min(graphs, key=lambda each: graphs[each].last_call)]
