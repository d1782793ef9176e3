"""Checking and building many kernels at once, in workers that need no PyTorch."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from einsmith import settings
from einsmith.errors import ProgramError, TargetError
from einsmith.kernel_cache.program_kernel import ProgramKernel
from einsmith.kernel_cache.records import Verdict, after_check, check, needs_check
from einsmith.providers.selection import read_config
from einsmith.store.store import default_store
from einsmith.tune.build_pool import BUILD_LIMIT
from einsmith.tune.workers import Crashed, Local, Remote, Worker

_LEAST_JOBS = 4
"""With fewer, starting a worker would take longer than it saves."""

_Kernel = TypeVar("_Kernel", bound=ProgramKernel)
_Result = TypeVar("_Result")


def build_kernels(kernels: Sequence[_Kernel]) -> dict[_Kernel, Exception]:
    """Gives each kernel a checked record or none, and an artifact. Returns those that failed."""
    _check_records(kernels)
    missing = [kernel for kernel in kernels if kernel.built is None]
    failures = {}
    for kernel, built in zip(missing, run_all([each.job.build for each in missing]), strict=True):
        if isinstance(built, Exception):
            failures[kernel] = built
        else:
            kernel.keep(built)
            if kernel.context.device.is_gpu:  # a worker's warnings reach nobody
                kernel.job.provider_set().compiler.warn_of_missing_tools()
    for kernel in kernels:
        if kernel not in failures and not _follows_its_record(kernel):
            problem = "its config does not build for this program"
            default_store().pass_over(kernel.title, problem, is_for_good=True)
            artifact = kernel.artifact
            kernel.use_record(None)
            kernel.keep(artifact)
        if kernel not in failures and kernel.context.device.is_gpu:
            with suppress(TargetError):  # which its first run raises
                _ = kernel.executable  # a refusal to load changes the artifact
    return failures


def _check_records(kernels: Sequence[ProgramKernel]) -> None:
    """Those from another compiler or machine. A wrong one gives way to its reserve."""
    while due := [(k, k.record) for k in kernels if k.record and needs_check(k.context, k.record)]:
        checks = [
            partial(check, k.program, record.config, k.context.target, k.context.index, {})
            for k, record in due
        ]
        for (kernel, record), found in zip(due, run_all(checks), strict=True):
            verdict = Verdict(str(found), False) if isinstance(found, Exception) else found
            kernel.use_record(after_check(kernel.context, record, verdict, kernel.title))


def _follows_its_record(kernel: ProgramKernel) -> bool:
    try:
        record = kernel.record
        return not record or read_config(record.config) == read_config(kernel.artifact.config)
    except ProgramError:
        return False


class TaskRunner:
    """What lives in a worker."""

    def run(self, task: Callable[[], _Result]) -> _Result:
        return task()


def run_all(tasks: Sequence[Callable[[], _Result]]) -> list[_Result | Exception]:
    """Each task's result or error. Many are shared among workers, so they must pickle."""
    if not tasks:
        return []
    width = min(settings.usable_cores(), len(tasks)) if len(tasks) >= _LEAST_JOBS else 1
    workers: list[Worker] = [
        (Remote if width > 1 else Local)(TaskRunner, "build") for _ in range(width)
    ]
    free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        free.put(worker)

    def run(task: Callable[[], _Result]) -> _Result | Exception:
        worker = free.get()
        try:
            with suppress(Crashed):  # where workers cannot run, this process can still build
                result: _Result = worker.ask("run", task, limit=BUILD_LIMIT)
                return result
            return task()
        except Exception as error:
            return error
        finally:
            free.put(worker)

    threads = ThreadPoolExecutor(width, "einsmith-build")
    try:
        return list(threads.map(run, tasks))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
