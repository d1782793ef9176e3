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
from einsmith.providers.suppliers import Suppliers, read_config
from einsmith.runtime.artifact import Artifact
from einsmith.store.store import default_store
from einsmith.tune.audit import Unchecked, verify
from einsmith.tune.workers import Crashed, Host, Local, Remote
from einsmith.tune.workshop import BUILD_LIMIT

_LEAST_JOBS = 4
"""With fewer, starting a worker would take longer than it saves."""


@dataclass(frozen=True)
class Job:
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


class Forge:
    def build(self, job: Job) -> Built:
        suppliers = Suppliers(Compiler(job.program, job.device, job.providers), job.providers)
        problem, is_verdict = "", True
        if job.config is not None and job.check_on is not None:
            try:
                problem = verify(job.program, job.config, *job.check_on, {}) or ""
            except Unchecked as error:
                problem, is_verdict = str(error), False
        if job.config is not None and not problem:
            try:
                blueprint = suppliers.generate(read_config(job.config))
                return Built(build_artifact(blueprint, job.device, default_store(), job.config))
            except (ProgramError, ResourceError) as error:
                problem = str(error)
        plans = ((config.to_text(), blueprint) for config, blueprint in suppliers.defaults())
        return Built(build_first(plans, job.device, default_store()), problem, is_verdict)


def build_all(jobs: Sequence[Job]) -> list[Built | Exception]:
    width = min(settings.usable_cores(), len(jobs)) if len(jobs) >= _LEAST_JOBS else 1
    hosts: list[Host] = [(Remote if width > 1 else Local)(Forge, "build") for _ in range(width)]
    free: queue.SimpleQueue[Host] = queue.SimpleQueue()
    for host in hosts:
        free.put(host)

    def build(job: Job) -> Built | Exception:
        host = free.get()
        try:
            with suppress(Crashed):  # where workers cannot run, this process can still build
                built: Built = host.ask("build", job, limit=BUILD_LIMIT)
                return built
            return Forge().build(job)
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
