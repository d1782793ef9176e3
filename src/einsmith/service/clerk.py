"""What the service's child processes host. Clients' programs are compiled here, and only here.

So a slow or fatal program never reaches the process that answers requests.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from einsmith.api.variant import Variant
from einsmith.compat.compute import read_compute
from einsmith.ir.expr import Tensor
from einsmith.runtime.records import dump_records
from einsmith.service.errors import OverLimit
from einsmith.service.models import JobRequest, Limits, Request
from einsmith.service.orders import check_size, read_order
from einsmith.targets.registry import device_for
from einsmith.tune.budget import Budget
from einsmith.tune.cluster import Cluster, ClusterPool
from einsmith.tune.contest import Entry
from einsmith.tune.pool import LocalPool, NoDevice, Pool, Station, alike, compiled_for
from einsmith.tune.report import Report, Trial


@dataclass(frozen=True)
class Reading:
    """A request that can be served."""

    program: str
    arguments: str
    target: str
    device: str
    source: str


@dataclass(frozen=True)
class Assignment:
    request: Request
    stations: Sequence[Station]
    cluster: str | None
    earlier: Sequence[Trial]
    elapsed: float


@dataclass(frozen=True)
class Step:
    """A trial has ended."""

    trial: Trial
    elapsed: float
    source: str | None
    """Given where it is the fastest so far."""


@dataclass(frozen=True)
class Ending:
    report: Report
    parts: dict[str, str]


class Clerk:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def identify(self, compute: str) -> str:
        """The same for every spelling of one COMPUTE_V1 program."""
        return read_compute(compute).key

    def read(self, request: Request, stations: Sequence[Station]) -> Reading:
        order, limits = read_order(request, self._limits), self._limits
        tuning = order.tuning
        try:
            device = compiled_for(tuning.target, _matching(request, tuning.target, stations)[0])
        except NoDevice:
            if order.stand_in is None:
                raise
            device = device_for(order.stand_in)
        family = tuning.family(device)
        signature = family.declared(tuning.call)
        records = (record for _, record in family.ledger.fitting(tuning.call) if not record.problem)
        variant = Variant(family.site, signature, next(records, None))
        tensors = [*variant.program.inputs, *variant.program.outputs]
        check_size(tensors, signature.hints, limits)
        operations, _ = variant.compiler.work
        if operations > limits.operations:
            raise OverLimit(
                f"one call takes {operations:,} operations,"
                f" and this service's limit is {limits.operations:,}"
            )
        config, blueprint = variant.plan
        used = (each for source in blueprint.launches for each in source.arguments)
        check_size([*tensors, *(t for t in used if isinstance(t, Tensor))], signature.hints, limits)
        source = order.render(device, config.to_text())
        return Reading(order.program, str(signature), tuning.target, device.name, source)

    def tune(self, assignment: Assignment, tell: Callable[[Step], None]) -> Ending:
        request, limits = assignment.request, self._limits
        order = read_order(request, limits)
        budget = Budget.start(request.seconds, request.trials)
        budget = replace(
            budget,
            seconds=min(budget.seconds, limits.seconds),
            trials=min(budget.trials, limits.trials),
            began=budget.began - assignment.elapsed,
        )
        best = min((trial.seconds or math.inf for trial in assignment.earlier), default=math.inf)

        def hear(entry: Entry) -> None:
            nonlocal best
            source = order.render(pool.device, entry.trial.config) if entry.seconds < best else None
            best = min(best, entry.seconds)
            tell(Step(entry.trial, budget.elapsed, source))

        with ExitStack() as stack:
            pool = stack.enter_context(closing(_pool(assignment, order.tuning.target, stack)))
            report, record = order.tuning.run(
                pool,
                budget,
                preselected=order.preselected,
                start=order.start,
                earlier=assignment.earlier,
                hear=hear,
            )
        parts = {
            "source": order.render(pool.device, report.config),
            "report": json.dumps(report.to_json()),
            "records": dump_records([record]),
        }
        return Ending(report, parts)


def _matching(request: Request, target: str, stations: Sequence[Station]) -> list[Station]:
    if not (isinstance(request, JobRequest) and request.device):
        return alike(target, stations, "the service")
    named = [each for each in stations if each.model == request.device]
    if not named:
        models = ", ".join(dict.fromkeys(repr(each.model) for each in stations)) or "none"
        raise NoDevice(
            f"the service has no device of the model {request.device!r}; it has {models}"
        )
    return alike(target, named, f"the service, among its {request.device},")


def _pool(assignment: Assignment, target: str, stack: ExitStack) -> Pool:
    if assignment.cluster is None:
        return LocalPool(target, _matching(assignment.request, target, assignment.stations))
    cluster = stack.enter_context(closing(Cluster(assignment.cluster)))
    model = _matching(assignment.request, target, cluster.stations())[0].device
    return ClusterPool(cluster, target, model)
