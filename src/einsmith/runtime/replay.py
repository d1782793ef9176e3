"""CUDA graphs that need no copies and never overwrite a result that the caller still holds.

A graph is kept for each set of addresses. A caching allocator hands a loop the same few again and
again, so after some turns every call finds its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

_MOST_GRAPHS = 16
_MOST_SIGHTINGS = 64


class GraphCapture(Protocol):
    """Makes CUDA graphs of one plan's launches."""

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph of its own."""

    def run_and_capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Does the work of `launch` once, and gives what does it again on the current stream."""


class Replayer:
    """Calls `launch`, or replays it for arguments that it has met twice before."""

    def __init__(self, launch: Callable[..., None], capture: GraphCapture) -> None:
        self._launch, self._capture = launch, capture
        self._graphs: dict[Hashable, Callable[[], None]] = {}
        self._seen: dict[Hashable, None] = {}
        self._lock = threading.Lock()

    def run(self, addresses: tuple[int, ...], params: tuple[Any, ...]) -> None:
        if self._capture.is_capturing():
            return self._launch(*addresses, *params)
        key = (addresses, repr(params)) if params else addresses  # -0.0 is not 0.0
        with self._lock:
            replay = self._graphs.pop(key, None)
            if replay is not None:
                self._graphs[key] = replay
            elif key in self._seen:
                del self._seen[key]
                captured = self._capture.run_and_capture(partial(self._launch, *addresses, *params))
                return _remember(self._graphs, key, captured, _MOST_GRAPHS)
            else:
                _remember(self._seen, key, None, _MOST_SIGHTINGS)
        return self._launch(*addresses, *params) if replay is None else replay()


def _remember(entries: dict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
