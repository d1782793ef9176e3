"""The service behind its protocols: the devices, the validator, the jobs and their dispatcher."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from einsmith.compat.backends import backend_for
from einsmith.service.dispatcher import JobDispatcher
from einsmith.service.job_worker import ValidRequest
from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, JobRequest, Limits, Request
from einsmith.service.request_validator import RequestValidator, new_job
from einsmith.tune.cluster import Cluster
from einsmith.tune.network import scheduler_address
from einsmith.tune.pool import NoDevice, TuningDevice


class Service:
    def __init__(
        self,
        folder: Path,
        backend: str | None,
        limits: Limits,
        tuning_devices: Sequence[TuningDevice],
        cluster: str | None,
        slots: int,
    ) -> None:
        """It measures on `tuning_devices`, or else on `cluster`, `slots` jobs at a time."""
        if cluster is not None:
            scheduler_address(cluster)
        self.limits = limits
        self._tuning_devices = tuning_devices
        self._address = cluster
        self._cluster: Cluster | None = None
        self._connecting = threading.Lock()
        self.backend = backend_for(backend or _backend_of(self.tuning_devices()))
        self.jobs = Jobs(folder, limits)
        self.validator = RequestValidator(limits, self.tuning_devices)
        self.dispatcher = JobDispatcher(self.jobs, limits, tuning_devices, cluster, slots)

    def tuning_devices(self) -> Sequence[TuningDevice]:
        if self._address is None:
            return self._tuning_devices
        with self._connecting:
            if self._cluster is not None:
                with suppress(NoDevice):
                    return self._cluster.tuning_devices()
                stale, self._cluster = self._cluster, None  # the scheduler may have been restarted
                stale.close()
            self._cluster = Cluster(self._address)
            return self._cluster.tuning_devices()

    async def submit(self, request: JobRequest) -> Job:
        if request.target is None:
            request = request.model_copy(update={"target": self.backend.target})
        return await asyncio.to_thread(self.enqueue, request, await self.validator.read(request))

    def enqueue(self, request: Request, reading: ValidRequest, key: str = "") -> Job:
        job = self.jobs.add(new_job(request, reading), key, request, reading.source)
        self.dispatcher.wake()
        return job

    def close(self) -> None:
        self.validator.close()
        self.dispatcher.close()
        self.jobs.close()
        if self._cluster is not None:
            self._cluster.close()


def _backend_of(tuning_devices: Sequence[TuningDevice]) -> str:
    """That of a GPU, where there is one."""
    names = {"cuda": "c-cuda", "rocm": "c-rocm", "opencl": "c-ocl", "webgpu": "c-vulkan"}
    return next((names[each.target] for each in tuning_devices if each.target in names), "c-mcpu")
