"""One row, in a process of its own: a process has one count of threads."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import einsmith as es
from benchmarks.onnx_cpu.networks import NETWORKS

_BLOCK_SECONDS, _PAUSE_SECONDS = 0.15, 0.2
_ROW_SECONDS = 6
"""A slow row stops after so long, if it has had two rounds."""
_MOST_ERROR = 1e-4
"""Of the largest result. A row that is further from ONNX Runtime's is wrong, and is not timed."""


class Row(NamedTuple):
    network: str
    batch: int
    threads: int


class Contenders:
    def __init__(self, row: Row) -> None:
        os.environ["EINSMITH_NUM_THREADS"] = str(row.threads)
        source, feeds = NETWORKS[row.network](row.batch)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = row.threads
        session = onnxruntime.InferenceSession(source.SerializeToString(), options)
        model = es.model(source)
        arguments = [feeds[name] for name in model.inputs]
        self._row = row
        self._calls: dict[str, Callable[[], Any]] = {
            "ours": lambda: model(*arguments),
            "peer": lambda: session.run(None, feeds)[0],
        }
        ours, theirs = (call() for call in self._calls.values())
        self._error = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
        if not self._error < _MOST_ERROR:
            raise ValueError(f"{row} differs from ONNX Runtime by {self._error:.1e}")

    def time(self, rounds: int) -> dict[str, Any]:
        blocks, deadline = list[dict[str, float]](), time.monotonic() + _ROW_SECONDS
        while len(blocks) < rounds and (len(blocks) < 2 or time.monotonic() < deadline):
            blocks.append({who: _block(call) for who, call in self._calls.items()})
        ours, peer = (1e3 * statistics.median(b[who] for b in blocks) for who in self._calls)
        times = {"ours_ms": ours, "peer_ms": peer, "ratio": peer / ours}
        return {**self._row._asdict(), **times, "error": self._error}


def _block(call: Callable[[], Any]) -> float:
    """The median of a few calls, after a pause in which the other's threads stop spinning."""
    time.sleep(_PAUSE_SECONDS)
    laps: list[float] = []
    while sum(laps) < _BLOCK_SECONDS:
        began = time.perf_counter()
        call()
        laps.append(time.perf_counter() - began)
    return statistics.median_low(laps)


def serve(row: Row, rounds: int, parent: Connection) -> None:
    """Builds, says so, waits for its turn, and gives its times."""
    contenders = Contenders(row)
    parent.send("built")
    parent.recv()
    parent.send(contenders.time(rounds))
