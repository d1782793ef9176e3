"""The worker in the service's child processes. Clients' programs are compiled here, and only here.

So a slow or fatal program never reaches the process that answers requests.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from einsmith.api.variant import Variant
from einsmith.backends.registry import device_for
from einsmith.compat.compute import read_compute
from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.service.errors import OverLimit
from einsmith.service.models import JobRequest, Limits, Request
from einsmith.service.tasks import TuningTask, check_size, read_task
from einsmith.store.records import Record
from einsmith.tune.budget import Budget
from einsmith.tune.cluster import Cluster, ClusterPool
from einsmith.tune.pool import LocalPool, NoDevice, TuningDevice, WorkerPool, alike, compiled_for
from einsmith.tune.report import Trial, TuningReport


@dataclass(frozen=True)
class ValidRequest:
    """A request that can be served."""

    program: str
    arguments: str
    target: str
    device: str
    source: str


@dataclass(frozen=True)
class JobAssignment:
    request: Request
    tuning_devices: Sequence[TuningDevice]
    cluster: str | None
    earlier: Sequence[Trial]
    elapsed: float
    model: str
    """The one that measured `earlier`."""
    is_cancelled: bool
    """All that is left is the last check of the best of `earlier`."""


@dataclass(frozen=True)
class Result:
    report: TuningReport
    record: Record
    source: str | None
    """None where it is the same as in the last step."""


@dataclass(frozen=True)
class TrialUpdate:
    """Trials have ended, or have been judged again."""

    trials: Sequence[Trial]
    elapsed: float
    model: str
    draft: Result | None
    """The job's result if it got no further, without the report's trials. None if none is right."""


class JobWorker:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def identify(self, compute: str) -> str:
        """The same for every spelling of one COMPUTE_V1 program."""
        return read_compute(compute).key

    def read(self, request: Request, tuning_devices: Sequence[TuningDevice]) -> ValidRequest:
        order, limits = read_task(request, self._limits), self._limits
        tuning = order.tuning
        try:
            device = compiled_for(
                tuning.target, _matching(request, tuning.target, tuning_devices)[0]
            )
        except NoDevice:
            if order.stand_in is None:
                raise
            device = device_for(order.stand_in)
        family = tuning.family(device)
        signature = family.declared(tuning.call)
        records = (
            record for _, record in family.tuning_records.fitting(tuning.call) if not record.problem
        )
        variant = Variant(family.context, signature, next(records, None))
        tensors = [*variant.program.inputs, *variant.program.outputs]
        check_size(tensors, signature.hints, limits)
        operations, _ = variant.compiler.work
        if operations > limits.operations:
            raise OverLimit(
                f"one call takes {operations:,} operations,"
                f" and this service's limit is {limits.operations:,}"
            )
        config, source_module = variant.plan
        used = (each for source in source_module.launches for each in source.arguments)
        check_size([*tensors, *(t for t in used if isinstance(t, Tensor))], signature.hints, limits)
        source = order.render(device, config.to_text())
        return ValidRequest(order.program, str(signature), tuning.target, device.name, source)

    def tune(self, assignment: JobAssignment, tell: Callable[[TrialUpdate], None]) -> Result:
        request, limits = assignment.request, self._limits
        order = read_task(request, limits)
        with ExitStack() as stack:
            pool, model = _pool(assignment, order.tuning.target, stack)
            stack.enter_context(closing(pool))
            if assignment.model not in ("", model):
                assignment = replace(assignment, earlier=(), elapsed=0.0)
            budget = Budget.start(request.seconds, request.trials)
            budget = replace(
                budget,
                seconds=min(budget.seconds, limits.seconds),
                trials=min(budget.trials, limits.trials),
                began=budget.began - assignment.elapsed,
            )
            draft = _Drafter(order, pool.device)

            def hear(trials: Sequence[Trial], standing: TuningReport | None) -> None:
                tell(
                    TrialUpdate(
                        trials, budget.elapsed, model, draft.of(standing) if standing else None
                    )
                )

            report, record = order.tuning.run(
                pool,
                budget,
                preselected=order.preselected,
                start=order.start,
                earlier=assignment.earlier,
                is_stopped=assignment.is_cancelled,
                hear=hear,
            )
        return Result(report, record, order.render(pool.device, report.config))


class _Drafter:
    def __init__(self, order: TuningTask, device: Device) -> None:
        family = order.tuning.family(device)
        self._tuning_records, self._signature = (
            family.tuning_records,
            family.declared(order.tuning.call),
        )
        self._render = partial(order.render, device)
        self._rendered: str | None = None

    def of(self, standing: TuningReport) -> Result:
        source = None if standing.config == self._rendered else self._render(standing.config)
        self._rendered = standing.config
        record = self._tuning_records.record_of(self._signature, standing, is_checked=False)
        return Result(replace(standing, trials=()), record, source)


def _matching(
    request: Request, target: str, tuning_devices: Sequence[TuningDevice], model: str = ""
) -> list[TuningDevice]:
    model = (isinstance(request, JobRequest) and request.device) or model
    if not model:
        return alike(target, tuning_devices, "the service")
    named = [each for each in tuning_devices if each.model == model]
    if not named:
        models = ", ".join(dict.fromkeys(repr(each.model) for each in tuning_devices)) or "none"
        raise NoDevice(f"the service has no device of the model {model!r}; it has {models}")
    return alike(target, named, f"the service, among its {model},")


def _pool(assignment: JobAssignment, target: str, stack: ExitStack) -> tuple[WorkerPool, str]:
    """With its model. Times are compared, so a job stays with the model that it began on."""
    request, model = assignment.request, assignment.model
    if assignment.cluster is not None:
        cluster = stack.enter_context(closing(Cluster(assignment.cluster)))
        first = _matching(request, target, cluster.tuning_devices(), model)[0]
        return ClusterPool(cluster, target, first.device), first.model
    if not assignment.is_cancelled and all(
        each.model != model for each in assignment.tuning_devices
    ):
        model = ""  # unlike a cluster's, it will not come back, so the job begins again
    tuning_devices = _matching(request, target, assignment.tuning_devices, model)
    return LocalPool(target, tuning_devices), tuning_devices[0].model
