"""Planning and building many programs, each in a worker of its own. The workers need no PyTorch."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from einsmith import settings
from einsmith.codegen.resources import ResourceError
from einsmith.compiler.build import build_artifact, build_first
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.selection import Providers, read_config
from einsmith.runtime.artifact import Artifact
from einsmith.store.store import default_store
from einsmith.tune.audit import Unchecked, verify
from einsmith.tune.build_pool import BUILD_LIMIT
from einsmith.tune.workers import Crashed, Local, Remote, Worker

_LEAST_JOBS = 4
"""With fewer, starting a worker would take longer than it saves."""


@dataclass(frozen=True)
class BuildJob:
    program: Program
    device: Device
    providers: tuple[str, ...]
    config: str | None = None
    """To be preferred to the default."""
    check_on: tuple[str, int] | None = None
    """The target and index on which to check `config` against the reference first."""


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    problem: str = ""
    """Why the job's config was not used."""
    is_verdict: bool = True
    """Whether the problem is the config's own, and not the machine's."""


class ProgramBuilder:
    def build(self, job: BuildJob) -> Built:
        provider_set = Providers(Compiler(job.program, job.device, job.providers), job.providers)
        problem, is_verdict = "", True
        if job.config is not None and job.check_on is not None:
            try:
                problem = verify(job.program, job.config, *job.check_on, {}) or ""
            except Unchecked as error:
                problem, is_verdict = str(error), False
        if job.config is not None and not problem:
            try:
                source_module = provider_set.generate(read_config(job.config))
                return Built(build_artifact(source_module, job.device, default_store(), job.config))
            except (ProgramError, ResourceError) as error:
                problem = str(error)
        plans = (
            (config.to_text(), source_module) for config, source_module in provider_set.defaults()
        )
        return Built(build_first(plans, job.device, default_store()), problem, is_verdict)


def build_all(jobs: Sequence[BuildJob]) -> list[Built | Exception]:
    width = min(settings.usable_cores(), len(jobs)) if len(jobs) >= _LEAST_JOBS else 1
    workers: list[Worker] = [
        (Remote if width > 1 else Local)(ProgramBuilder, "build") for _ in range(width)
    ]
    free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        free.put(worker)

    def build(job: BuildJob) -> Built | Exception:
        worker = free.get()
        try:
            with suppress(Crashed):  # where workers cannot run, this process can still build
                built: Built = worker.ask("build", job, limit=BUILD_LIMIT)
                return built
            return ProgramBuilder().build(job)
        except Exception as error:
            return error
        finally:
            free.put(worker)

    threads = ThreadPoolExecutor(width, "einsmith-build")
    try:
        return list(threads.map(build, jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
