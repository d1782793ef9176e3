"""Where requests are read, in child processes and under limits, before they become jobs."""

from __future__ import annotations

import asyncio
import logging
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from einsmith.errors import Error
from einsmith.service.errors import Busy, Fault, OverLimit
from einsmith.service.job_worker import JobWorker, ValidRequest
from einsmith.service.models import AntaresRequest, Job, Limits, Request
from einsmith.tune.budget import DEFAULT_SECONDS
from einsmith.tune.pool import TuningDevice
from einsmith.tune.worker_group import WorkerGroup
from einsmith.tune.workers import Hung, Remote, Worker

_WORKERS = 2
_MOST_WAITING = 512
_REMEMBERED = 256

log = logging.getLogger("einsmith.service")


class RequestValidator:
    """Its threads are its own, so that a rush of programs delays nobody who only polls."""

    def __init__(
        self, limits: Limits, tuning_devices: Callable[[], Sequence[TuningDevice]]
    ) -> None:
        self._limits = limits
        self._tuning_devices = tuning_devices
        self._worker_group = WorkerGroup(
            lambda: [Remote(partial(JobWorker, limits), "job") for _ in range(_WORKERS)]
        )
        self._threads = ThreadPoolExecutor(_WORKERS, "einsmith-validator")
        self._room = threading.BoundedSemaphore(_MOST_WAITING)
        self._keys: OrderedDict[str, Future[Any]] = OrderedDict()
        self._threads.submit(self._worker_group.assign, lambda worker: worker.open())

    async def identify(self, compute: str) -> str:
        """Antares's clients send the whole program with every poll, so answers are remembered."""
        self._check(compute)
        future = self._keys.pop(compute, None)
        if future is None or (future.done() and future.exception()):
            future = self._submit(lambda worker: self._ask(worker, "identify", compute))
        self._keys[compute] = future
        if len(self._keys) > _REMEMBERED:
            self._keys.popitem(last=False)
        return str(await asyncio.shield(asyncio.wrap_future(future)))

    async def read(self, request: Request) -> ValidRequest:
        self._check(request.program)
        for name in ("trials", "seconds"):
            asked, most = getattr(request, name) or 0, getattr(self._limits, name)
            if asked > most:
                raise OverLimit(f"this service's limit is {most:,} {name} for one job")
        future = self._submit(
            lambda worker: self._ask(worker, "read", request, self._tuning_devices())
        )
        reading: ValidRequest = await asyncio.wrap_future(future)
        return reading

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._worker_group.close()

    def _check(self, program: str) -> None:
        if len(program) > self._limits.program_characters:
            raise OverLimit(
                f"the program has {len(program):,} characters,"
                f" and this service's limit is {self._limits.program_characters:,}"
            )

    def _submit(self, work: Callable[[Worker], Any]) -> Future[Any]:
        if not self._room.acquire(blocking=False):
            raise Busy(f"{_MOST_WAITING} programs are waiting to be read: try again shortly")
        future = self._threads.submit(self._worker_group.assign, work)
        future.add_done_callback(lambda _: self._room.release())
        return future

    def _ask(self, worker: Worker, method: str, *arguments: Any) -> Any:
        try:
            return worker.ask(method, *arguments, limit=self._limits.reading_seconds)
        except Hung:
            raise OverLimit(
                f"the program took over {self._limits.reading_seconds} s to read and plan,"
                " which is this service's limit"
            ) from None
        except Error:
            raise
        except Exception as error:
            raise fault(error) from None


def fault(error: Exception) -> Fault:
    """The log gets the traceback, and the client its last line."""
    log.error("%s: %s", type(error).__name__, error)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return Fault(f"a fault in Einsmith: {lines[-1 if type(error) is RuntimeError else 0]}")


def new_job(request: Request, reading: ValidRequest) -> Job:
    return Job(
        id=secrets.token_hex(6),
        protocol="antares" if isinstance(request, AntaresRequest) else "json",
        program=reading.program,
        arguments=reading.arguments,
        target=reading.target,
        device=reading.device,
        trials=request.trials,
        seconds=request.seconds or (None if request.trials else DEFAULT_SECONDS),
        created=time.time(),
    )
