"""Generating and building candidates, on every core of a pool."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from einsmith.codegen.source import Source, SourceModule
from einsmith.compiler.build import build_artifact
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.provider import AnyConfig
from einsmith.providers.selection import Providers
from einsmith.runtime.artifact import Artifact
from einsmith.store.store import DiskStore, default_store
from einsmith.tune.pool import WorkerPool
from einsmith.tune.worker_group import WorkerGroup
from einsmith.tune.workers import Lost, Worker

BUILD_LIMIT = 900.0
"""The seconds for a build that is needed, however slow it is."""


@dataclass(frozen=True)
class Build:
    """Without an artifact or an error, an earlier candidate had the same source."""

    config: AnyConfig
    artifact: Artifact | None = None
    error: Exception | None = None
    estimate: float | None = None
    seconds: float = 0.0

    @property
    def does_not_fit(self) -> bool:
        """The config is not one for this program, so it was never a candidate."""
        return isinstance(self.error, ProgramError)


class BuildWorker:
    """Generates and builds candidates, in a worker process."""

    def __init__(
        self, program: Program, device: Device, providers: Sequence[str], folder: Path
    ) -> None:
        self._device = device
        self._passing = DiskStore(folder)
        self._provider_set = Providers(Compiler(program, device, providers), providers)

    def generate(self, config: AnyConfig) -> tuple[SourceModule, float | None]:
        return self._provider_set.generate(config), self._provider_set.estimate(config)

    def build(self, source_module: SourceModule, config: str, keep: bool) -> Artifact:
        store = default_store() if keep else self._passing
        return build_artifact(source_module, self._device, store, config)


class BuildPool:
    """Candidates' binaries go to a folder that is deleted afterwards, since most of them lose."""

    def __init__(self, provider_set: Providers, pool: WorkerPool, most: float) -> None:
        make = partial(
            BuildWorker, provider_set.compiler.program, pool.device, provider_set.allowed
        )
        self._worker_group = WorkerGroup(partial(pool.builders, make, most))
        self._threads = ThreadPoolExecutor(self.width, "einsmith-build")
        self._makers: dict[tuple[Source, ...], AnyConfig] = {}
        """The first config to give each source."""
        self._lock = threading.Lock()

    @property
    def width(self) -> int:
        return self._worker_group.size

    def submit(self, config: AnyConfig, limit: float, keep: bool = False) -> Future[Build]:
        """With `keep` it uses the store, and is built even if its source has been seen."""
        return self._threads.submit(
            self._worker_group.assign, partial(self._build, config, limit, keep)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._worker_group.close()
        self._threads.shutdown()

    def _build(self, config: AnyConfig, limit: float, keep: bool, worker: Worker) -> Build:
        began, estimate = time.monotonic(), None
        try:
            worker.open()
            began = time.monotonic()
            source_module, estimate = self._generate(worker, config, limit)
            with self._lock:
                if self._makers.setdefault(source_module.launches, config) != config and not keep:
                    return Build(config)
            artifact = worker.ask("build", source_module, config.to_text(), keep, limit=limit)
            return Build(config, artifact, None, estimate, time.monotonic() - began)
        except Lost:
            raise
        except Exception as error:
            return Build(config, None, error, estimate, time.monotonic() - began)

    def _generate(
        self, worker: Worker, config: AnyConfig, limit: float
    ) -> tuple[SourceModule, float | None]:
        generated: tuple[SourceModule, float | None] = worker.ask("generate", config, limit=limit)
        return generated
