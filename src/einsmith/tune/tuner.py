"""Tuning a typed program, and checking one configuration of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from einsmith.errors import Error, ProgramError, TargetError
from einsmith.ir.program import Program
from einsmith.providers.suppliers import VENDORS, AnyConfig, Suppliers, read_config
from einsmith.runtime.build import build_artifact, keep_binaries
from einsmith.runtime.store import default_store
from einsmith.targets.compiler import Compiler
from einsmith.targets.driver import CompilerCrash, ResourceError
from einsmith.targets.registry import device_for
from einsmith.tune.budget import Budget
from einsmith.tune.contest import Contest, Entry
from einsmith.tune.pool import Pool
from einsmith.tune.progress import Show, progress_bar
from einsmith.tune.referee import Referee
from einsmith.tune.report import Report, Trial
from einsmith.tune.rig import Problem, Rig
from einsmith.tune.search import Search
from einsmith.tune.workshop import Workshop

_REVIVED = 3
"""How many of a stopped search's fastest are measured again, so that they can still win."""


def tune(
    program: Program,
    pool: Pool,
    budget: Budget,
    *,
    values: Mapping[str, Any],
    start: Sequence[str] = (),
    providers: Sequence[str] = ("generated",),
    preselected: bool = False,
    progress: Show | bool | None = None,
    earlier: Sequence[Trial] = (),
    hear: Callable[[Entry], None] = lambda entry: None,
) -> Report:
    """`values` holds the scalar arguments and the user's integer tensors, where there are any.

    The configurations in `start` are tried right after the default. `earlier` are the trials of a
    search that was stopped, which count towards the budget. `hear` is told of each new trial.
    """
    suppliers = Suppliers(Compiler(program, pool.device, providers), providers)
    suppliers.require_one()
    search, settled = _resumed(suppliers, start, preselected, earlier)
    budget = replace(budget, trials=max(budget.trials - len(settled), 1))
    interrupted = False
    with (
        closing(Referee(Problem(program, pool.target, 0, dict(values)), pool)) as referee,
        # Closed last, so that the builds under way can finish and their workers stay warm.
        closing(Workshop(suppliers, pool, budget.trials)) as workshop,
        progress_bar(progress) as show,
    ):
        contest = Contest(suppliers, referee, budget, show, hear)
        try:
            contest.search(search, workshop)
            contest.retime()
        except KeyboardInterrupt:
            workshop.close()
            if not contest.ranking:
                raise
            interrupted = True
        winner = contest.winner()
    assert winner.artifact is not None
    if pool.is_local:  # another machine's binaries are never run here
        keep_binaries(winner.artifact, pool.device, default_store())
    default = contest.default
    trials = [e.trial for e in sorted(contest.entries, key=lambda e: e is not default)]
    return Report(
        config=winner.trial.config,
        provider=winner.trial.provider,
        seconds=winner.seconds,
        default_seconds=None if default is None else default.trial.seconds,
        providers=contest.standings(),
        trials=(*trials[:1], *settled, *trials[1:]),
        duplicates=contest.duplicates,
        roofline_seconds=suppliers.compiler.roofline,
        elapsed=budget.elapsed,
        interrupted=interrupted,
        device=pool.device.name,
    )


def _resumed(
    suppliers: Suppliers, start: Sequence[str], is_short: bool, earlier: Sequence[Trial]
) -> tuple[Search, list[Trial]]:
    """The search, and the earlier trials that it will not repeat."""
    right = sorted((each for each in earlier if each.is_right), key=lambda each: each.seconds or 0)
    revived = [trial.config for trial in right[:_REVIVED]]
    search = Search(suppliers, _readable([*revived, *start]), is_short)
    settled = []
    for trial in earlier:
        for config in _readable([trial.config]):
            if config not in search.openers:
                search.exclude(config)
                settled.append(trial)
    return search, settled


class Unchecked(TargetError):
    """The machine's tools failed, as on a full disk. That says nothing against a configuration."""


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
        failure = Rig(Problem(program, target, index, values, is_timed=False)).audit(artifact)
    except Error as error:
        return str(error)
    # An index out of bounds is the data's fault, and the call will report it.
    return None if failure is None or failure.is_fault else failure.detail


def _readable(texts: Sequence[str]) -> list[AnyConfig]:
    configs = []
    for text in texts:
        with suppress(ProgramError):
            configs.append(read_config(text))
    return configs
