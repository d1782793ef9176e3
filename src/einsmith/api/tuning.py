"""`op.tune`, on this machine's devices, on a cluster's, or by a service."""

from __future__ import annotations

import base64
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from einsmith.api.options import Options
from einsmith.api.tuning_records import Samples
from einsmith.api.variant import OpContext
from einsmith.api.variant_cache import VariantCache
from einsmith.backends.registry import device_for
from einsmith.devices.device import Device
from einsmith.errors import ProgramError, TargetError
from einsmith.ir.expr import Tensor
from einsmith.kernel_cache.records import tune_and_save
from einsmith.language.parse import Parsed
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record
from einsmith.store.store import default_store
from einsmith.tune.budget import Budget
from einsmith.tune.pool import LocalPool, WorkerPool, alike, compiled_for, own_devices
from einsmith.tune.progress import Show, progress_bar
from einsmith.tune.report import Trial, TuningReport
from einsmith.tune.session import Hear

_MOST_SENT_BYTES = 2**22
"""Of integer tensors, to a service. It draws valid values for the others."""


@dataclass(frozen=True)
class Venue:
    """Where to tune. With nothing chosen, on the device that holds the arguments."""

    in_process: bool = False
    builders: int | None = None
    devices: object = None
    cluster: object = None
    server: object = None

    def __post_init__(self) -> None:
        chosen = [
            name for name, value in vars(self).items() if not (value is None or value is False)
        ]
        if self.is_remote and len(chosen) > 1:
            raise ProgramError(f"{' and '.join(chosen)} each say where to tune: give only one")
        if self.builders is not None and (type(self.builders) is not int or self.builders < 1):
            raise ProgramError(f"builders must be a positive integer, not {self.builders!r}")

    @property
    def is_remote(self) -> bool:
        return self.cluster is not None or self.server is not None


@dataclass(frozen=True)
class Tuning:
    """A program and one call of it. The device is settled only by where it is tuned."""

    parsed: Parsed
    options: Options
    target: str
    index: int
    call: Signature
    samples: Samples
    announce: Callable[[str], None]
    """Tells this process's ops of a new record in a family."""

    def family(self, device: Device) -> VariantCache:
        return VariantCache(
            OpContext.of(self.parsed, self.options, self.target, self.index, device), self.call
        )

    def at(
        self, venue: Venue, budget: Budget, preselected: bool, progress: Show | bool | None
    ) -> TuningReport:
        if not venue.is_remote:
            tuning_devices = own_devices(self.target, self.index, venue.devices)
            with closing(
                LocalPool(self.target, tuning_devices, venue.in_process, venue.builders)
            ) as pool:
                return self.run(pool, budget, preselected=preselected, progress=progress)[0]
        ours = None
        with suppress(TargetError):
            ours = device_for(self.target, self.index)
        if venue.server is not None:
            report, record = self._send(venue.server, ours, budget, preselected, progress)
        else:
            from einsmith.tune.cluster import Cluster, ClusterPool

            with ExitStack() as stack:
                cluster = stack.enter_context(closing(Cluster(venue.cluster)))
                theirs = stack.enter_context(closing(ClusterPool(cluster, self.target, ours)))
                report, record = self.run(
                    theirs, budget, preselected=preselected, progress=progress
                )
        if ours is not None and (ours.name, ours.units) != (record.device, record.threads):
            warnings.warn(
                f"the winner is recorded for {record.device} x{record.threads}, so calls on"
                f" {ours.name} x{ours.units} will not use it unless config=report.config pins it",
                stacklevel=3,
            )
        return report

    def run(
        self,
        pool: WorkerPool,
        budget: Budget,
        *,
        preselected: bool = False,
        progress: Show | bool | None = False,
        start: Sequence[str] = (),
        earlier: Sequence[Trial] = (),
        is_stopped: bool = False,
        hear: Hear = lambda trials, standing: None,
    ) -> tuple[TuningReport, Record]:
        """However it ends, the best so far is recorded."""
        family = self.family(pool.device)
        signature = family.declared(self.call)
        try:
            return tune_and_save(
                partial(family.tuning_records.record_of, signature),
                family.context.bind(signature),
                pool,
                budget,
                hear,
                values=self.samples(signature),
                start=[*start, *self._starts(family)],
                providers=self.options.providers,
                preselected=preselected,
                progress=progress,
                earlier=earlier,
                is_stopped=is_stopped,
            )
        finally:
            self.announce(family.tuning_records.family)

    def _starts(self, family: VariantCache) -> list[str]:
        nearest = family.tuning_records.nearest(self.call)
        return [config for config in (self.options.config, nearest and nearest.config) if config]

    def _send(
        self,
        url: object,
        ours: Device | None,
        budget: Budget,
        preselected: bool,
        progress: Show | bool | None,
    ) -> tuple[TuningReport, Record]:
        from einsmith.tune.client import Server

        server = Server(url)
        tuning_device = alike(self.target, server.tuning_devices(), str(server), ours)[0]
        family = self.family(compiled_for(self.target, tuning_device))
        signature = family.declared(self.call)
        family.context.bind(signature)  # a mistake is reported as it would be without a service
        request = self._request(signature) | {
            "device": tuning_device.model,
            "start": self._starts(family),
            "preselected": bool(preselected),
            "seconds": None if budget.seconds == math.inf else budget.seconds,
            "trials": None if budget.trials == math.inf else budget.trials,
        }
        with progress_bar(progress) as show:
            report, failure = server.tune(request, show)
        record = family.tuning_records.record_of(signature, report, is_checked=False)
        default_store().offer_record(record, report._measured)
        self.announce(record.family)
        if failure is not None:
            raise failure
        return report, record

    def _request(self, signature: Signature) -> dict[str, Any]:
        options, values = self.options, dict(self.samples(signature))
        inputs: dict[str, Any] = {tensor.name: _described(tensor) for tensor in self.call.inputs}
        room = _MOST_SENT_BYTES
        for name in sorted(inputs.keys() & values.keys(), key=lambda name: values[name].nbytes):
            if (room := room - values[name].nbytes) >= 0:
                inputs[name]["data"] = base64.b64encode(values[name].tobytes()).decode()
        dynamic: Any = options.dynamic
        if isinstance(pairs := options.dynamic, tuple):
            dynamic = {name: [dim for n, dim in pairs if n == name] for name, _ in pairs}
        return {
            "program": self.parsed.text,
            "dialect": options.dialect,
            "inputs": {name: (values | inputs)[name] for name in self.parsed.arguments},
            "input_order": self.parsed.listed,
            "outputs": self.parsed.outputs,
            "out": {tensor.name: _described(tensor) for tensor in self.call.given},
            "target": self.target,
            "dynamic": dynamic,
            "providers": options.providers,
            "precision": "tf32" if options.tf32 else None,
            "deterministic": options.deterministic,
        }


def _described(tensor: Tensor) -> dict[str, Any]:
    layout = {"shape": tensor.shape, "strides": tensor.strides, "alignment": tensor.alignment}
    return {"dtype": tensor.dtype.label, **layout}
