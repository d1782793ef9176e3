"""Tuning a typed program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from einsmith.compiler.build import keep_binaries
from einsmith.compiler.pipeline import Compiler
from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.program import Program
from einsmith.providers.provider import AnyConfig
from einsmith.providers.selection import Providers, read_config
from einsmith.reference.sampling import step_count
from einsmith.store.store import default_store
from einsmith.tune.audit import last_check
from einsmith.tune.budget import Budget
from einsmith.tune.build_pool import BuildPool
from einsmith.tune.measure_worker import MeasureSetup
from einsmith.tune.measurer import Measurer
from einsmith.tune.pool import WorkerPool
from einsmith.tune.progress import Show, progress_bar
from einsmith.tune.report import Trial, TuningReport
from einsmith.tune.search import Search
from einsmith.tune.session import Hear, TuningSession

_MOST_STEPS = 200_000
_REVIVED = 3
"""How many of a stopped search's fastest are measured again, so that they can reach the final."""


def tune(
    program: Program,
    pool: WorkerPool,
    budget: Budget,
    *,
    values: Mapping[str, Any],
    start: Sequence[str] = (),
    providers: Sequence[str] = ("generated",),
    preselected: bool = False,
    progress: Show | bool | None = None,
    earlier: Sequence[Trial] = (),
    is_stopped: bool = False,
    hear: Hear = lambda trials, standing: None,
) -> TuningReport:
    """`values` holds the scalar arguments and the user's integer tensors, where there are any.

    The configurations in `start` are tried right after the default. `earlier` are the trials of a
    search that was stopped, which count towards the budget and can win. With `is_stopped` no more
    are tried, and the best of them gets the last check.
    """
    if (steps := step_count(program)) > _MOST_STEPS:
        raise ShapeError(
            f"a tuning checks recurrences of at most {_MOST_STEPS:,} steps, counting each of their"
            f" statements, and this has {steps:,}. Tune a shorter one, with that size in `dynamic`."
        )
    provider_set = Providers(Compiler(program, pool.device, providers), providers)
    provider_set.require_one()
    search, settled = _resumed(provider_set, start, preselected, earlier)
    budget = replace(budget, trials=max(budget.trials - settled, 1))
    with (
        closing(Measurer(MeasureSetup(program, pool.target, 0, dict(values)), pool)) as measurer,
        # Closed last, so that the builds under way can finish and their workers stay warm.
        closing(BuildPool(provider_set, pool, budget.trials)) as build_pool,
        progress_bar(progress) as show,
    ):
        session = TuningSession(
            provider_set, measurer, budget, search.initial[0], earlier, show, hear
        )
        check = partial(last_check, provider_set, pool, measurer)
        try:
            if earlier:
                session.announce()
            if not is_stopped:
                session.search(search, build_pool)
                session.retime()
            winner = session.winner(check)
        except KeyboardInterrupt:
            build_pool.close()
            if session.leader is None:
                raise
            is_stopped, winner = True, session.winner(check)
    assert winner.artifact is not None
    if pool.is_local:  # another machine's binaries are never run here
        keep_binaries(winner.artifact, pool.device, default_store())
    return session.report(winner, is_stopped)


def _resumed(
    provider_set: Providers, start: Sequence[str], is_short: bool, earlier: Sequence[Trial]
) -> tuple[Search, int]:
    """The search, and how many of the earlier trials it will not repeat."""
    right = sorted((each for each in earlier if each.is_right), key=lambda each: each.seconds or 0)
    revived = [trial.config for trial in right[:_REVIVED]]
    search = Search(provider_set, _readable([*revived, *start]), is_short)
    tried = _readable([trial.config for trial in earlier])
    for config in tried:
        search.exclude(config)
    return search, len(earlier) - sum(config in search.initial for config in tried)


def _readable(texts: Sequence[str]) -> list[AnyConfig]:
    configs = []
    for text in texts:
        with suppress(ProgramError):
            configs.append(read_config(text))
    return configs
