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
from einsmith.providers.suppliers import VENDORS, Suppliers, read_config
from einsmith.store.store import default_store
from einsmith.tune.contest import Entry
from einsmith.tune.pool import Pool
from einsmith.tune.referee import Referee
from einsmith.tune.report import Status
from einsmith.tune.rig import Outcome, Problem, Rig
from einsmith.tune.workshop import BUILD_LIMIT, Workshop


class Unchecked(TargetError):
    """The machine failed, as on a full disk. That says nothing against a configuration."""


def last_check(
    suppliers: Suppliers, pool: Pool, referee: Referee, leader: Entry, entries: Iterable[Entry]
) -> Outcome | None:
    """What is wrong with a search's leader, if anything. `entries` are in the order of trial."""
    if failure := _rebuild(suppliers, pool, leader):
        return failure
    assert leader.artifact is not None
    if referee.witness is None:  # nothing has been measured since the search was stopped
        right = (entry for entry in entries if entry.trial.is_right)
        referee.witness = next(e.artifact for e in right if not _rebuild(suppliers, pool, e))
    failure = referee.audit(leader.artifact)
    if leader.is_earlier and failure and failure.status is Status.OVER_LIMIT:
        # It has run before, so another job holds the memory now.
        raise Unchecked(f"the best candidate could not be run again: {failure.detail}")
    return failure


def _rebuild(suppliers: Suppliers, pool: Pool, entry: Entry) -> Outcome | None:
    """Gives an earlier search's entry its binaries, or says why not, as after an upgrade."""
    if entry.artifact is not None:
        return None
    try:
        config = read_config(entry.trial.config)
    except ProgramError as error:
        return Outcome(Status.UNBUILT, None, str(error))
    with closing(Workshop(suppliers, pool, 1)) as workshop:
        build = workshop.submit(config, BUILD_LIMIT, keep=True).result()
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
        blueprint = Suppliers(Compiler(program, device), ("generated", *VENDORS)).generate(
            read_config(config)
        )
    except Error as error:
        return str(error)
    try:
        artifact = build_artifact(blueprint, device, default_store(), config)
    except (ResourceError, CompilerCrash) as error:
        return str(error)
    except TargetError as error:
        raise Unchecked(str(error)) from None
    try:
        rig = Rig(Problem(program, target, index, values, is_timed=False))
    except (Error, MemoryError) as error:
        raise Unchecked(f"its copies of the arguments could not be set up: {error}") from None
    try:
        failure = rig.audit(artifact)
    except Error as error:
        return str(error)
    # An index out of bounds is the data's fault, and the call will report it.
    return None if failure is None or failure.is_fault else failure.detail
