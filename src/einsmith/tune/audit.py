"""The check of a whole output, which a configuration must pass before it is used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from einsmith.backends.driver import CompilerCrash
from einsmith.backends.registry import device_for
from einsmith.codegen.resources import ResourceError
from einsmith.compiler.build import build_artifact
from einsmith.compiler.pipeline import Compiler
from einsmith.errors import Error, ProgramError, TargetError
from einsmith.ir.program import Program
from einsmith.providers.selection import PROVIDER_TYPES, Providers, read_config
from einsmith.store.store import default_store
from einsmith.tune.build_pool import BUILD_LIMIT, BuildPool
from einsmith.tune.measure_worker import MeasureSetup, MeasureWorker, Outcome
from einsmith.tune.measurer import Measurer
from einsmith.tune.pool import WorkerPool
from einsmith.tune.report import Status
from einsmith.tune.session import TrialEntry


class Unchecked(TargetError):
    """The machine failed, as on a full disk. That says nothing against a configuration."""


def last_check(
    provider_set: Providers,
    pool: WorkerPool,
    measurer: Measurer,
    leader: TrialEntry,
    entries: Iterable[TrialEntry],
) -> Outcome | None:
    """What is wrong with a search's leader, if anything. `entries` are in the order of trial."""
    if failure := _rebuild(provider_set, pool, leader):
        return failure
    assert leader.artifact is not None
    if measurer.baseline is None:  # nothing has been measured since the search was stopped
        right = (entry for entry in entries if entry.trial.is_right)
        measurer.baseline = next(e.artifact for e in right if not _rebuild(provider_set, pool, e))
    failure = measurer.audit(leader.artifact)
    if leader.is_earlier and failure and failure.status is Status.OVER_LIMIT:
        # It has run before, so another job holds the memory now.
        raise Unchecked(f"the best candidate could not be run again: {failure.detail}")
    return failure


def _rebuild(provider_set: Providers, pool: WorkerPool, entry: TrialEntry) -> Outcome | None:
    """Gives an earlier search's entry its binaries, or says why not, as after an upgrade."""
    if entry.artifact is not None:
        return None
    try:
        config = read_config(entry.trial.config)
    except ProgramError as error:
        return Outcome(Status.UNBUILT, None, str(error))
    with closing(BuildPool(provider_set, pool, 1)) as build_pool:
        build = build_pool.submit(config, BUILD_LIMIT, keep=True).result()
    if isinstance(build.error, ProgramError | ResourceError | CompilerCrash):
        return Outcome(Status.UNBUILT, None, str(build.error))
    if build.artifact is None:
        raise Unchecked(f"a candidate could not be built again: {build.error}")
    entry.artifact = build.artifact
    return None


def verify(
    program: Program, config: str, target: str, index: int, values: Mapping[str, Any]
) -> str | None:
    """What is wrong with a configuration that another compiler or machine chose, if anything."""
    device = device_for(target, index)
    try:
        every = Providers(Compiler(program, device), [each.name for each in PROVIDER_TYPES])
        source_module = every.generate(read_config(config))
    except Error as error:
        return str(error)
    try:
        artifact = build_artifact(source_module, device, default_store(), config)
    except (ResourceError, CompilerCrash) as error:
        return str(error)
    except TargetError as error:
        raise Unchecked(str(error)) from None
    try:
        measure_worker = MeasureWorker(MeasureSetup(program, target, index, values, is_timed=False))
    except (Error, MemoryError) as error:
        raise Unchecked(f"its copies of the arguments could not be set up: {error}") from None
    try:
        failure = measure_worker.audit(artifact)
    except Error as error:
        return str(error)
    # An index out of bounds is the data's fault, and the call will report it.
    return None if failure is None or failure.is_fault else failure.detail
