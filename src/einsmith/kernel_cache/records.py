"""Finding, checking and saving tuning records."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from einsmith.backends.registry import driver_for
from einsmith.errors import Error, TargetError
from einsmith.ir.program import Program
from einsmith.ir.walk import value_of
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record, family_key
from einsmith.store.store import default_store

if TYPE_CHECKING:
    from einsmith.tune.budget import Budget
    from einsmith.tune.pool import WorkerPool
    from einsmith.tune.report import Trial, TuningReport
    from einsmith.tune.session import Hear

_FARTHEST = 3.5
"""A record holds for run-time sizes whose logarithms differ from its own by this much, for each
input on average."""


def family_of(context: BuildContext, outline: str, signature: Signature) -> str:
    device = context.device
    return family_key(outline, signature, context.recorded, device.name, device.units)


def distance(signature: Signature, call: Signature) -> float:
    """How far the sizes of a call's inputs are from those that `signature` was made for."""
    hints = signature.hints
    return sum(
        abs(math.log((value_of(ours, hints) + 1) / (value_of(theirs, {}) + 1)))
        for tensor, other in zip(signature.inputs, call.inputs, strict=True)
        for ours, theirs in zip(tensor.shape, other.shape, strict=True)
    )


def usable_records(context: BuildContext, outline: str, signature: Signature) -> list[Record]:
    """Those of the family that have failed no check, the newest first."""
    records = default_store().records(family_of(context, outline, signature))
    return [record for record in reversed(records) if not record.problem]


def nearest_record(records: list[Record], call: Signature) -> Record | None:
    """For records that differ only in their hints, the one that holds for a call, if any does."""
    nearest = min(records, key=lambda each: distance(each.signature, call), default=None)
    limit = _FARTHEST * len(call.inputs)
    return nearest if nearest and distance(nearest.signature, call) <= limit else None


def new_record(
    context: BuildContext,
    outline: str,
    text: str,
    signature: Signature,
    report: TuningReport,
    is_checked: bool,
) -> Record:
    """A winner that has not had its last check on this machine is checked before its first use."""
    return Record(
        outline=outline,
        program=text,
        signature=signature,
        options=context.recorded,
        device=context.device.name,
        threads=context.device.units,
        config=report.config,
        seconds=report.seconds,
        created=time.time(),
        stamp=context.stamp if is_checked else "",
        providers=dict(report.providers),
    )


def tune_and_save(
    record_of: Callable[[TuningReport, bool], Record],
    program: Program,
    pool: WorkerPool,
    budget: Budget,
    hear: Hear = lambda trials, standing: None,
    **options: Any,
) -> tuple[TuningReport, Record]:
    """Tunes, and however that ends, offers the best so far to the store.

    `record_of` takes a report, and whether its winner has had its last check on this machine.
    """
    from einsmith.tune.tuner import tune

    best: TuningReport | None = None

    def note(trials: Sequence[Trial], standing: TuningReport | None) -> None:
        nonlocal best
        best = standing
        hear(trials, standing)

    def save(report: TuningReport, is_checked: bool) -> Record:
        record = record_of(report, is_checked)
        default_store().offer_record(record, report._measured)
        return record

    try:
        report = tune(program, pool, budget, hear=note, **options)
        return report, save(report, pool.is_local)
    except BaseException:  # such as a second Ctrl-C, or the loss of a cluster
        if best is not None:
            save(best, False)
        raise


class Verdict(NamedTuple):
    problem: str = ""
    is_final: bool = True
    """False where the machine failed, which says nothing against the config."""


def needs_check(context: BuildContext, record: Record) -> bool:
    """With no device nothing can run, so source is all that a record gives."""
    if record.stamp == context.stamp:
        return False
    try:
        driver_for(context.target, context.index)
    except TargetError:
        return False
    return True


def check(
    program: Program, config: str, target: str, index: int, values: Mapping[str, Any]
) -> Verdict:
    """Compares a config's results with the reference."""
    from einsmith.tune.audit import Unchecked, verify

    try:
        return Verdict(verify(program, config, target, index, values) or "")
    except Unchecked as error:
        return Verdict(str(error), is_final=False)
    except Error as error:
        return Verdict(str(error))


def after_check(
    context: BuildContext, record: Record, verdict: Verdict, subject: str
) -> Record | None:
    """Stores a verdict. Gives the record, or its reserve, which may need a check too, or None."""
    store, problem = default_store(), verdict.problem
    if not verdict.is_final:
        store.pass_over(subject, problem, is_for_good=False)
        return None
    if problem and record.reserve:
        store.warn(f"the tuning record for {subject} gives way to a slower one: {problem}")
        successor = record.reserve
    else:
        successor = replace(record, stamp=context.stamp, problem=problem, reserve=None)
    if store.record_like(record) in (record, None):  # or another process has tuned since
        store.put_record(successor)
    return unless_wrong(successor, subject)


def unless_wrong(record: Record, subject: str) -> Record | None:
    if record.problem:
        default_store().pass_over(subject, record.problem, is_for_good=True)
    return None if record.problem else record


def checked(
    context: BuildContext, record: Record, subject: str, run_check: Callable[[str], Verdict]
) -> Record | None:
    """The record or else its reserve, known to be right under this compiler."""
    if not needs_check(context, record):
        return unless_wrong(record, subject)
    successor = after_check(context, record, run_check(record.config), subject)
    return successor and checked(context, successor, subject, run_check)
