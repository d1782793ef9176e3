"""CUDA graphs that need no copies and never overwrite a result that the caller still holds.

A graph is kept for each set of addresses. PyTorch's allocator hands a loop the same few again and
again, so after some turns every call finds its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

_MOST_GRAPHS = 16
_MOST_SIGHTINGS = 64


class Replayer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._seen: dict[Hashable, None] = {}
        self._stream: Any = None
        self._lock = threading.Lock()

    def run(self, key: Hashable, launch: Callable[[], None]) -> None:
        """Addresses are captured when they are seen for the second time."""
        if torch.cuda.is_current_stream_capturing():
            return launch()
        with self._lock:
            graph = self._graphs.pop(key, None)
            if graph is None and key in self._seen:
                del self._seen[key]
                graph = self._capture(launch)
            if graph is None:
                _remember(self._seen, key, None, _MOST_SIGHTINGS)
            else:
                _remember(self._graphs, key, graph, _MOST_GRAPHS)
        return launch() if graph is None else graph.replay()

    def _capture(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        current = torch.cuda.current_stream(self._device)
        is_new, graph = self._stream is None, torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if is_new:  # a vendor library sets itself up for each stream, which no graph can hold
                self._stream.wait_stream(current)
                launch()
                current.wait_stream(self._stream)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph


def _remember(entries: dict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
