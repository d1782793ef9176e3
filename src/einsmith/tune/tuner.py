"""Tuning a typed program, and checking one configuration of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from einsmith import settings
from einsmith.errors import Error, ProgramError
from einsmith.ir.program import Program
from einsmith.providers.suppliers import AnyConfig, Suppliers, read_config
from einsmith.runtime.build import build_artifact, keep_binaries
from einsmith.runtime.store import default_store
from einsmith.targets.compiler import Compiler
from einsmith.targets.registry import device_for, driver_for
from einsmith.tune.budget import Budget
from einsmith.tune.contest import Contest
from einsmith.tune.progress import progress_bar
from einsmith.tune.referee import Referee
from einsmith.tune.report import Report
from einsmith.tune.rig import Problem, Rig
from einsmith.tune.search import Search
from einsmith.tune.workshop import Workshop

_MOST_BUILDERS = 32


def tune(
    program: Program,
    target: str,
    index: int = 0,
    *,
    values: Mapping[str, Any] | None = None,
    start: Sequence[str] = (),
    providers: Sequence[str] = ("generated",),
    seconds: float | None = None,
    trials: int | None = None,
    in_process: bool = False,
    preselected: bool = False,
    progress: bool | None = None,
) -> Report:
    """`values` holds the scalar arguments and the user's integer tensors, where there are any.

    The configurations in `start` are tried right after the default.
    """
    budget = Budget.start(seconds, trials)
    driver_for(target, index)
    device = device_for(target, index)
    suppliers = Suppliers(Compiler(program, device), providers)
    suppliers.require_one()
    problem = Problem(program, target, index, dict(values or {}))
    width = int(min(_builders(device.is_gpu, in_process), budget.trials))
    interrupted = False
    with (
        closing(Referee(problem, in_process)) as referee,
        # Closed last, so that the builds under way can finish and their workers stay warm.
        closing(Workshop(suppliers, width, in_process)) as workshop,
        progress_bar(progress) as show,
    ):
        contest = Contest(suppliers, referee, budget, show)
        try:
            contest.search(Search(suppliers, _readable(start), preselected), workshop)
            contest.retime()
        except KeyboardInterrupt:
            workshop.close()
            if not contest.ranking:
                raise
            interrupted = True
        winner = contest.winner()
    assert winner.artifact is not None
    keep_binaries(winner.artifact, device, default_store())
    default = contest.default
    return Report(
        config=winner.trial.config,
        provider=winner.trial.provider,
        seconds=winner.seconds,
        default_seconds=None if default is None else default.trial.seconds,
        providers=contest.standings(),
        trials=tuple(e.trial for e in sorted(contest.entries, key=lambda e: e is not default)),
        duplicates=contest.duplicates,
        roofline_seconds=suppliers.compiler.roofline,
        elapsed=budget.elapsed,
        interrupted=interrupted,
    )


def verify(
    program: Program, config: str, target: str, index: int, values: Mapping[str, Any]
) -> str | None:
    """What is wrong with a configuration that another compiler or machine chose, if anything."""
    device = device_for(target, index)
    try:
        blueprint = Suppliers(Compiler(program, device), ("generated", "aten")).generate(
            read_config(config)
        )
        artifact = build_artifact(blueprint, device, default_store(), config)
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


def _builders(is_gpu: bool, in_process: bool) -> int:
    """Beside a GPU, one core is left to measure. Triton compiles in Python: threads gain none."""
    cores = min(settings.usable_cores(), _MOST_BUILDERS)
    if not is_gpu:
        return cores
    return 1 if in_process else max(cores - 1, 1)
