"""A run: jobs compile side by side, a process each, and are timed with the others stopped."""

from __future__ import annotations

import math
import os
import signal
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from benchmarks.figures import Row
from benchmarks.jobs.job import Job
from benchmarks.jobs.measure import Contenders
from einsmith.errors import Error
from einsmith.tune.workers import Crashed, Hung, Remote

_COMPILE_LIMIT, _TIMING_LIMIT = 600.0, 60.0
_DRAIN_SECONDS = 0.05
"""For the kernels that a stopped process has already launched."""


class _Worker(Remote):
    """A new interpreter and not a fork, so it inherits nothing of CUDA's state."""

    def __init__(self, job: Job, full: bool) -> None:
        super().__init__(partial(Contenders, job.name, full), "job")
        self.job = job

    def send_signal(self, number: int) -> None:
        """To its process group, which holds the compilers that it runs."""
        if (process := self._process) and process.popen.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.popen.pid, number)


def run(
    jobs: Sequence[Job], full: bool, workers: int, deadline: float
) -> Generator[Row, None, None]:
    """Each job's row as it ends. Those not compiled by `deadline`, a monotonic time, have none.

    A job that runs out of the memory that it shares with others gets a second try.
    """
    waiting, retried = deque(jobs), set[str]()
    compiling: dict[Future[Row], _Worker] = {}
    with ThreadPoolExecutor(workers) as threads, ExitStack() as started:
        while (waiting or compiling) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(compiling) < workers:
                worker = _Worker(waiting.popleft(), full)
                started.callback(worker.close)
                started.callback(worker.discard)  # first, or `close` would keep it for reuse
                worker.start()
                compiling[threads.submit(worker.ask, "compile", limit=_COMPILE_LIMIT)] = worker
            done, _ = wait(compiling, None if left == math.inf else left, FIRST_COMPLETED)
            if not done:
                return
            compiled = done.pop()
            worker = compiling.pop(compiled)
            row = _finish(worker, compiled, compiling.values(), full)
            worker.discard()
            if "out of memory" in row.get("failure", "") and worker.job.name not in retried:
                retried.add(worker.job.name)
                waiting.append(worker.job)
            yield row


def _finish(worker: _Worker, compiled: Future[Row], others: Iterable[_Worker], full: bool) -> Row:
    row: Row = {"name": worker.job.name, "group": worker.job.group}
    try:
        row |= compiled.result()
        with _stopped(others):
            row |= worker.ask("time", limit=_TIMING_LIMIT)
            if full:
                row |= worker.ask("time_graphs", limit=_TIMING_LIMIT)
    except Crashed as error:
        cause, _, log = str(error).partition("\n")
        return row | {"failure": f"{log}\nthe process died: {cause}"}
    except (Hung, Error, MemoryError, RuntimeError) as error:
        return row | {"failure": f"{type(error).__name__}: {error}"}
    if not math.isfinite(row["error"].get("ours", 0.0)):
        return row | {"failure": "our result is not finite where eager's is"}
    peers = [us for who, us in row["us"].items() if who != "ours"]
    return row | {"ratio": min(peers) / row["us"]["ours"]}


@contextmanager
def _stopped(workers: Iterable[_Worker]) -> Iterator[None]:
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.send_signal, signal.SIGCONT)
            worker.send_signal(signal.SIGSTOP)
        time.sleep(_DRAIN_SECONDS)
        yield
