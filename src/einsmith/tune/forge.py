"""Planning and building many programs, each in a worker of its own. The workers need no PyTorch."""

from __future__ import annotations

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from einsmith import settings
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.suppliers import AnyConfig, Suppliers, read_config
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.build import build_artifact
from einsmith.runtime.store import Store
from einsmith.targets.compiler import Compiler
from einsmith.targets.config import Config
from einsmith.targets.driver import ResourceError
from einsmith.tune.tuner import verify
from einsmith.tune.workers import Host, Local, Remote

_BUILD_LIMIT = 900.0
_MOST_RIVALS = 8
_LEAST_JOBS = 4
"""With fewer, starting a worker would take longer than it saves."""


@dataclass(frozen=True)
class Job:
    program: Program
    device: Device
    providers: tuple[str, ...]
    store: Path
    config: str | None = None
    """To be preferred to the default."""
    check_on: tuple[str, int] | None = None
    """The target and index on which to check `config` against the reference first."""


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    estimate: float
    """The cost model's seconds; 0 where the job's config was used."""
    problem: str = ""
    """Why the job's config was not used."""


class Forge:
    def build(self, job: Job) -> Built:
        suppliers = Suppliers(Compiler(job.program, job.device, job.providers), job.providers)
        problem = ""
        if job.config is not None and job.check_on is not None:
            problem = verify(job.program, job.config, *job.check_on, {}) or ""
        if job.config is not None and not problem:
            try:
                return Built(_built(job, suppliers, read_config(job.config)), 0.0)
            except (ProgramError, ResourceError) as error:
                problem = str(error)
        refusals = []
        for config in _defaults(suppliers):
            try:
                artifact = _built(job, suppliers, config)
            except ResourceError as error:
                refusals.append(error)
            else:
                compiler = suppliers.compiler
                is_own = isinstance(config, Config)
                return Built(
                    artifact, compiler.estimate(config) if is_own else compiler.roofline, problem
                )
        raise refusals[0]


def _built(job: Job, suppliers: Suppliers, config: AnyConfig) -> Artifact:
    blueprint = suppliers.generate(config)
    return build_artifact(blueprint, job.device, Store(job.store), config.to_text())


def _defaults(suppliers: Suppliers) -> Iterator[AnyConfig]:
    """The default; then its rivals, in case a build exceeds the device."""
    default, compiler = suppliers.default(), suppliers.compiler
    yield default
    if isinstance(default, Config):
        for move in compiler.ranked(default)[:_MOST_RIVALS]:
            with suppress(ProgramError):
                if (rival := compiler.apply(default, move)) and compiler.generate(rival):
                    yield rival


def build_all(jobs: Sequence[Job]) -> list[Built | Exception]:
    width = min(settings.usable_cores(), len(jobs)) if len(jobs) >= _LEAST_JOBS else 1
    hosts: list[Host] = [
        Remote(Forge, "build") if width > 1 else Local(Forge) for _ in range(width)
    ]
    free: queue.SimpleQueue[Host] = queue.SimpleQueue()
    for host in hosts:
        free.put(host)

    def build(job: Job) -> Built | Exception:
        host = free.get()
        try:
            built: Built = host.ask("build", job, limit=_BUILD_LIMIT)
            return built
        except Exception as error:
            return error
        finally:
            free.put(host)

    threads = ThreadPoolExecutor(width, "einsmith-build")
    try:
        return list(threads.map(build, jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for host in hosts:
            host.close()
