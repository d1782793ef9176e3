"""CUDA graphs that never overwrite a result that the caller still holds.

A graph is kept for each set of addresses. A caching allocator often hands a loop the same few again
and again, and then nothing is copied. Small tensors that keep moving go through static buffers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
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


class Replayer:
    """Calls `launch`, or replays it for arguments that it has met twice before."""

    def __init__(
        self, launch: Callable[..., None], capture: GraphCapture, static: StaticBuffers
    ) -> None:
        self._launch, self._capture, self._static = launch, capture, static
        self._graphs: dict[Hashable, Callable[[], None]] = {}
        self._seen: dict[Hashable, None] = {}
        self._lock = threading.Lock()

    def run(self, addresses: tuple[int, ...], params: tuple[Any, ...]) -> None:
        if self._capture.is_capturing():
            return self._launch(*addresses, *params)
        spelled = repr(params)  # -0.0 is not 0.0
        with self._lock:
            if self._replay((addresses, spelled)):
                return None
            own = self._static.instead_of(addresses)
            if (own, spelled) not in self._graphs and self._static.learns_from(addresses):
                own = self._static.instead_of(addresses)
            key = own, spelled
            if key in self._graphs or key in self._seen:
                self._static.copy_in(self._capture.copy, own, addresses)
                if not self._replay(key):
                    del self._seen[key]
                    captured = self._capture.run_and_capture(partial(self._launch, *own, *params))
                    _remember(self._graphs, key, captured, _MOST_GRAPHS)
                return self._static.copy_out(self._capture.copy, own, addresses)
            _remember(self._seen, key, None, _MOST_SIGHTINGS)
        return self._launch(*addresses, *params)

    def _replay(self, key: Hashable) -> bool:
        replay = self._graphs.pop(key, None)
        if replay is not None:
            self._graphs[key] = replay
            replay()
        return replay is not None


def _remember(entries: dict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
