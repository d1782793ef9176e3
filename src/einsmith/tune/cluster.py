"""A pool on the workers of a Dask cluster. `dask_worker.py` is their end of it."""

from __future__ import annotations

import asyncio
import pickle
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.tune import dask_worker
from einsmith.tune.dask_worker import BUILD, OFFER, SessionSetup, UnknownSession
from einsmith.tune.network import scheduler_address
from einsmith.tune.pool import NoDevice, TuningDevice, alike, building_turn, compiled_for
from einsmith.tune.workers import Crashed, Lost, Worker
from einsmith.version import VERSION

_MOST_BUILDERS = 128
_CONNECT_SECONDS = 10
_FAREWELL_SECONDS = 5
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _Offer:
    address: str
    tuning_devices: tuple[TuningDevice, ...]
    builders: int
    folder: Path


class Cluster:
    """A connection to a scheduler, given its address or a `distributed.Client` to borrow."""

    def __init__(self, scheduler: Any) -> None:
        dask_worker.require_dask()
        from distributed import Client

        self._is_borrowed = isinstance(scheduler, Client)
        if self._is_borrowed:
            self.client, self.address = scheduler, scheduler.scheduler.address
            return
        if scheduler_address(scheduler).scheme == "tls":
            _require_certificate()
        self.address = scheduler
        try:
            self.client = Client(  # type: ignore[no-untyped-call]
                scheduler, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise NoDevice(
                f"cannot reach the scheduler at {scheduler}: {error.__cause__ or error}"
            ) from None

    def __str__(self) -> str:
        return f"the cluster at {self.address}"

    def workers(self) -> dict[str, Any]:
        """What the scheduler knows of each worker, by its address."""
        client = self.client
        if client.status == "running":
            with suppress(OSError, TimeoutError, CancelledError, AttributeError):
                ask = partial(client.scheduler.identity, n_workers=-1)
                return dict(client.sync(ask, callback_timeout=_CONNECT_SECONDS)["workers"])
        raise NoDevice(f"the scheduler at {self.address} has gone")

    def offers(self) -> list[_Offer]:
        lent = {address: info[OFFER] for address, info in self.workers().items() if OFFER in info}
        versions = {offer["version"] for offer in lent.values()}
        if versions and VERSION not in versions:
            raise NoDevice(
                f"the workers of {self} have Einsmith {', '.join(versions)}, and this is {VERSION}"
            )
        return [
            _Offer(
                address,
                tuple(map(TuningDevice.from_json, offer["stations"])),
                offer["builders"],
                Path(offer["folder"]),
            )
            for address, offer in lent.items()
            if offer["version"] == VERSION
        ]

    def tuning_devices(self) -> list[TuningDevice]:
        return [tuning_device for offer in self.offers() for tuning_device in offer.tuning_devices]

    def fetch(self, task: Any) -> Future[Any]:
        """The task's result, as a future that can be waited for again and again.

        Dask's own `result(timeout)` cancels the transfer when its time is up. Transfers that
        overlap are one, so that would also break the wait of another thread.
        """
        loop = self.client.loop.asyncio_loop
        if loop.is_closed():
            raise NoDevice(f"the connection to the scheduler at {self.address} is closed")
        return asyncio.run_coroutine_threadsafe(self.client.gather(task, asynchronous=True), loop)

    def close(self) -> None:
        if not self._is_borrowed:
            with suppress(TimeoutError):  # a slow close must not cost the tuning's result
                self.client.close(timeout=_CONNECT_SECONDS)


def _require_certificate() -> None:
    from distributed import Security

    try:
        if Security().get_connection_args("client")["ssl_context"]:  # type: ignore[no-untyped-call]
            return
        problem = "none is set"
    except OSError as error:
        problem = f"it cannot be read ({error})"
    raise TargetError(
        f"a tls:// cluster needs this client's certificate, and {problem}: name the files in"
        " DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ...TLS__CLIENT__CERT and ...TLS__CLIENT__KEY"
    )


class ClusterPool:
    """The workers that have one model of device. They build too, with that device's toolchain."""

    is_local = False

    def __init__(self, cluster: Cluster, target: str, wanted: Device | None) -> None:
        first = alike(target, cluster.tuning_devices(), str(cluster), wanted)[0]
        self.target = target
        self.device = compiled_for(target, first)
        self.cluster = cluster
        self.lost: set[str] = set()
        """The addresses of workers that have gone, which the scheduler may still list."""
        self.closings: list[tuple[str, Any]] = []
        """The task that ends each session, with its worker's address."""
        self._model = first.device
        self._tuning = uuid.uuid4().hex
        self._numbers = count()

    def builders(self, make: Callable[[Path], Any], most: float) -> Sequence[Worker]:
        offers, turn = list(self._matching()), building_turn(self.device)
        in_turn = [
            offer
            for place in range(max(offer.builders for offer in offers))
            for offer in offers
            if place < offer.builders
        ]
        return [
            self._host(
                each, SessionSetup(partial(make, each.folder / self._tuning), BUILD, turn), BUILD
            )
            for each in in_turn[: int(min(most, _MOST_BUILDERS))]
        ]

    def measurers(self, make: Callable[[int], Any]) -> Sequence[Worker]:
        return [
            self._host(
                offer,
                SessionSetup(
                    partial(make, tuning_device.index), tuning_device.name, tuning_device.turn
                ),
                tuning_device.local_name,
            )
            for offer, tuning_devices in self._matching().items()
            for tuning_device in tuning_devices
        ]

    def close(self) -> None:
        """Waits only a little, since a worker also ends the sessions that stay idle."""
        tasks = [task for address, task in self.closings if address not in self.lost]
        with suppress(NoDevice):
            wait([self.cluster.fetch(task) for task in tasks], _FAREWELL_SECONDS)
        for task in tasks:
            task.release()

    def _matching(self) -> dict[_Offer, list[TuningDevice]]:
        found = {
            offer: [
                s
                for s in offer.tuning_devices
                if s.device == self._model and s.can_run(self.target)
            ]
            for offer in self.cluster.offers()
            if offer.address not in self.lost
        }
        if not any(found.values()):
            raise NoDevice(f"{self.cluster} has lost its last worker with {self._model.name}")
        return {offer: tuning_devices for offer, tuning_devices in found.items() if tuning_devices}

    def _host(self, offer: _Offer, setup: SessionSetup, resource: str) -> Worker:
        key = f"{self._tuning}-{next(self._numbers)}"
        return _ClusterWorker(self, offer.address, key, setup, resource)


class _ClusterWorker:
    """A `Worker` on one Dask worker. Each call is a task that holds `resource` while it runs."""

    def __init__(
        self, pool: ClusterPool, address: str, key: str, setup: SessionSetup, resource: str
    ) -> None:
        self.role = setup.role
        self._pool = pool
        self._address = address
        self._key = key
        self._setup = setup
        self._resource = resource
        self._begun: Any = None
        """The task that makes the object."""
        self._is_open = self._is_closed = False

    def start(self) -> None:
        if self._begun is None:
            with suppress(Lost):  # `open` will find out as well
                self._begun = self._call(self._setup, None)

    def open(self) -> None:
        if not self._is_open:
            begun, self._begun = self._begun or self._call(self._setup, None), None
            self._result(begun)
            self._is_open = True

    def ask(self, method: str, *arguments: Any, limit: float) -> Any:
        while True:
            self.open()
            try:
                return self._result(self._call(None, (method, arguments, limit)))
            except UnknownSession:
                self._is_open = False

    def discard(self) -> None:
        self._is_open = False
        with suppress(Lost):
            self._wait(self._submit(dask_worker.end, True))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with suppress(Lost):
                self._pool.closings.append((self._address, self._submit(dask_worker.end, False)))

    def _call(self, setup: SessionSetup | None, request: tuple[Any, ...] | None) -> Any:
        if self._is_closed:
            raise Crashed("the tuning is over")
        payload = pickle.dumps((setup, request))
        return self._submit(dask_worker.call, payload, resources={self._resource: 1})

    def _submit(self, task: Callable[[str, Any], Any], argument: Any, **options: Any) -> Any:
        client = self._pool.cluster.client
        if self._address not in self._pool.lost and client.status == "running":
            with suppress(OSError):
                return client.submit(
                    task, self._key, argument, workers=[self._address], pure=False, **options
                )
        raise self._lose()

    def _result(self, task: Any) -> Any:
        succeeded, value = pickle.loads(self._wait(task))
        if not succeeded:
            raise value
        return value

    def _wait(self, task: Any) -> Any:
        """The scheduler would keep a task for a worker that has gone, in case it came back."""
        from distributed import KilledWorker

        try:
            with suppress(CancelledError, KilledWorker, NoDevice, OSError):
                result = self._pool.cluster.fetch(task)
                while self._address not in self._pool.lost:
                    if wait([result], _POLL_SECONDS).done:
                        return result.result()
                    if self._is_closed:
                        raise Crashed("the tuning is over")
                    if self._address not in self._pool.cluster.workers():
                        break
            raise self._lose()
        finally:
            task.release()  # which also ends a fetch that is still waiting

    def _lose(self) -> Lost:
        self._pool.lost.add(self._address)
        return Lost(f"the worker at {self._address} has gone")
