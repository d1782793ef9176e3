"""`einsmith worker`: a Dask worker that lends its devices and cores to others' tunings."""

from __future__ import annotations

import asyncio
import os
import pickle
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from einsmith.errors import TargetError
from einsmith.temporary import TemporaryFolder
from einsmith.tune.device_locks import Turn
from einsmith.tune.network import is_loopback, scheduler_address
from einsmith.tune.pool import TuningDevice, builder_count, listed
from einsmith.tune.worker import IDLE_SECONDS
from einsmith.tune.workers import Remote
from einsmith.version import VERSION

OFFER = "einsmith"
"""The entry, in what the scheduler knows of a worker, that says what it lends."""
BUILD = "build"

_SPARE_THREADS = 2
"""For the tasks that end a session, which must not wait behind the calls that they end."""
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}
"""Dask's self-monitoring wakes a hundred times a second, on cores that we are timing."""


class UnknownSession(Exception):
    """The session has not begun here, or was idle for so long that it has been ended."""


@dataclass(frozen=True)
class SessionSetup:
    """How to make the object that a session runs."""

    factory: Callable[[], Any]
    role: str
    turn: Turn | None


@dataclass
class _WorkerState:
    host: Remote
    heard: float = field(default_factory=time.monotonic)
    is_busy: bool = False


class WorkerExtension:
    """The worker's extension. Candidates run in its children, so none can take the worker down."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sessions: dict[str, _WorkerState] = {}
        """By `TUNING-NUMBER`."""
        self._lock = threading.Lock()

    def call(self, key: str, setup: SessionSetup | None, request: tuple[Any, ...] | None) -> Any:
        if setup is not None:
            self.end(key)
            with self._lock:
                self._sessions[key] = _WorkerState(Remote(setup.factory, setup.role, setup.turn))
        with self._lock:
            if (session := self._sessions.get(key)) is None:
                raise UnknownSession
            session.is_busy = True
        try:
            if request is None:
                return session.host.open()
            method, arguments, limit = request
            return session.host.ask(method, *arguments, limit=limit)
        finally:
            session.heard, session.is_busy = time.monotonic(), False

    def end(self, key: str, is_damaged: bool = False) -> None:
        tuning = key.partition("-")[0]
        with self._lock:
            session = self._sessions.pop(key, None)
            is_last = not any(other.startswith(tuning) for other in self._sessions)
        if session is not None:
            if is_damaged:
                session.host.discard()
            session.host.close()
            if is_last:
                shutil.rmtree(self.folder / tuning, ignore_errors=True)

    def end_idle(self, seconds: float) -> None:
        """Ends the sessions of clients that were killed, whose tensors would hold the device."""
        for key, session in list(self._sessions.items()):
            if not session.is_busy and time.monotonic() - session.heard >= seconds:
                self.end(key)

    def close(self) -> None:
        for key in list(self._sessions):
            self.end(key, is_damaged=True)


def call(key: str, payload: bytes) -> bytes:
    """The task. It takes and gives bytes, so that the scheduler has nothing to decode."""
    try:
        return pickle.dumps((True, _extension().call(key, *pickle.loads(payload))))
    except Exception as error:
        return pickle.dumps((False, error))


def end(key: str, is_damaged: bool) -> None:
    _extension().end(key, is_damaged)


def _extension() -> WorkerExtension:
    from distributed import get_worker

    extension: WorkerExtension = get_worker().extensions[OFFER]
    return extension


def require_dask() -> None:
    try:
        import distributed  # noqa: F401
    except ImportError:
        raise TargetError("a cluster needs Dask: pip install 'einsmith[cluster]'") from None


def work(
    address: str,
    tuning_devices: Sequence[TuningDevice],
    *,
    builders: int | None,
    name: str | None,
    host: str | None,
    tls: dict[str, str],
    patience: float,
    say: Callable[[str], None],
) -> None:
    """Serves until the scheduler closes, or a signal comes. `tls` is for Dask's `Security`."""
    require_dask()
    import dask
    from distributed import Security, Worker

    scheduler = scheduler_address(address)
    name = name or f"{socket.gethostname()}-{os.getpid()}"
    builders = builders or builder_count(sum(each.device.is_gpu for each in tuning_devices))
    host = host or (scheduler.hostname if is_loopback(scheduler.hostname) else None)

    async def serve(extension: WorkerExtension) -> None:
        offer = {
            "version": VERSION,
            "stations": [
                replace(tuning_device, worker=name).to_json() for tuning_device in tuning_devices
            ],
            "builders": builders,
            "folder": str(extension.folder),
        }
        worker = Worker(
            address,
            name=name,
            host=host,
            protocol=scheduler.scheme,
            security=Security(**tls),  # type: ignore[no-untyped-call]
            nthreads=builders + len(tuning_devices) + _SPARE_THREADS,
            resources={BUILD: builders}
            | {tuning_device.local_name: 1 for tuning_device in tuning_devices},
            startup_information={OFFER: lambda _: offer},
            local_directory=str(extension.folder),
            death_timeout=patience,
            dashboard_address="127.0.0.1:0",  # it has no password, and nothing that we need
            memory_limit=0,
        )
        worker.extensions[OFFER] = extension
        try:
            await worker
        except (OSError, RuntimeError, TimeoutError, ValueError) as error:
            cause = error.__cause__ or error
            raise TargetError(f"cannot join the scheduler at {address}: {cause}") from None
        say(f"{name} has joined {address} with {listed(tuning_devices)}")
        await _attend(worker, extension)

    with dask.config.set(_QUIET), TemporaryFolder() as folder:
        asyncio.run(serve(WorkerExtension(folder)))


async def _attend(worker: Any, extension: WorkerExtension) -> None:
    stopped = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):  # the loop's own handlers are not for Windows
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopped.set))
    ends = [asyncio.ensure_future(stopped.wait()), asyncio.ensure_future(worker.finished())]
    while not (await asyncio.wait(ends, timeout=10, return_when=asyncio.FIRST_COMPLETED))[0]:
        await asyncio.to_thread(extension.end_idle, IDLE_SECONDS)
    # The scheduler hears first, or the calls that end here would count as crashed candidates.
    await worker.close(executor_wait=False, reason="it was asked to stop")
    extension.close()
    if not stopped.is_set():
        raise TargetError("the scheduler has closed, or has dropped this worker")
