"""A graph's distinct programs: their tuning records, and their artifacts from the store or anew."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from einsmith.api.options import Options
from einsmith.api.variant import distance
from einsmith.backends.registry import device_for, driver_for
from einsmith.codegen.source import HOSTED_LANGUAGE
from einsmith.compiler.build import compiler_stamp
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.providers.selection import ATEN, Providers
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import key_of
from einsmith.runtime.executable import Executable, load
from einsmith.runtime.layout import Sizes, value_of
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record, family_key
from einsmith.store.store import default_store
from einsmith.torch.compile.report import KernelSummary
from einsmith.torch.compile.subgraphs import CanonicalSubgraph
from einsmith.tune.batch_build import BuildJob, Built, build_all
from einsmith.tune.report import TuningReport

_OUTGROWN = 32
"""A schedule for tiny sizes can be very slow on ones that are this many times as large."""
_FARTHEST_RECORD = 3.5
"""A record holds for run-time sizes whose logarithms differ from its own by this much in all."""


@dataclass(frozen=True)
class Site:
    """Where kernels run, and under which options."""

    target: str
    index: int
    options: Options

    @cached_property
    def device(self) -> Device:
        return device_for(self.target, self.index)

    @cached_property
    def stamp(self) -> str:
        return key_of(compiler_stamp(self.device), _table_source())


class Kernel:
    """All the partitions of one form."""

    def __init__(self, subgraph: CanonicalSubgraph, site: Site, has_product: bool) -> None:
        self.subgraph, self.site = subgraph, site
        self.uses = 0
        self.artifact: Artifact | None = None
        given = site.options
        self.lowered = subgraph.lower(tf32=given.tf32, deterministic=given.deterministic)
        ours = tuple(name for name in given.providers if name != ATEN)
        alone = replace(given, providers=ours or Options.providers)
        self.options = given if has_product and (ours or self._suits_vendor()) else alone
        self.record = self._find_record(self.options)
        self.is_tuned = self.record is not None
        if self.record is None and ours:
            self.record = self._find_record(alone)  # until the vendor library has had its turn

    def _suits_vendor(self) -> bool:
        return not Providers(Compiler(self.lowered.program, self.site.device), [ATEN]).refusal(ATEN)

    @cached_property
    def executable(self) -> Executable:
        assert self.artifact is not None
        return load(self.artifact, driver_for(self.site.target, self.site.index))

    def holds_at(self, sizes: Sizes) -> bool:
        symbols = self.subgraph.symbols
        growth = math.prod((sizes[symbol.name] + 1) / (symbol.hint + 1) for symbol in symbols)
        fits = growth <= _OUTGROWN and all(0 <= sizes[s.name] <= s.limit for s in symbols)
        return fits and all(value_of(each, sizes) for each in self.lowered.program.assumptions)

    def _find_record(self, options: Options) -> Record | None:
        device, signature = self.site.device, self._signature
        family = family_key(
            self.subgraph.outline, signature, options.recorded, device.name, device.units
        )
        call = signature.at_hints()
        records = [each for each in default_store().records(family) if not each.problem]
        nearest = min(records, key=lambda each: distance(each.signature, call), default=None)
        limit = _FARTHEST_RECORD * len(call.inputs)
        return nearest if nearest and distance(nearest.signature, call) <= limit else None

    def keep(self, report: TuningReport) -> None:
        """Records a tuning's winner, which the next `build` then uses."""
        site = self.site
        self.artifact, self.is_tuned = None, True
        vars(self).pop("executable", None)
        self.record = Record(
            outline=self.subgraph.outline,
            program=f"# torch.compile: {self.subgraph.title}",
            signature=self._signature,
            options=self.options.recorded,
            device=site.device.name,
            threads=site.device.units,
            config=report.config,
            seconds=report.seconds,
            created=time.time(),
            stamp=site.stamp,
            providers=dict(report.providers),
        )
        default_store().put_record(self.record)

    def summary(self) -> KernelSummary:
        artifact = self.artifact
        assert artifact is not None
        languages = {source.language for source, _ in artifact.kernels}
        provider = next(iter(languages & {ATEN, HOSTED_LANGUAGE}), "generated")
        seconds = self.record.seconds if self.record else None
        launches = len(artifact.kernels)
        return KernelSummary(
            self.subgraph.title, self.uses, launches, provider, artifact.config, seconds
        )

    def job(self) -> BuildJob:
        site, record = self.site, self.record
        job = BuildJob(self.lowered.program, site.device, self.options.providers)
        if record is None:
            return job
        check_on = None if record.stamp == site.stamp else (site.target, site.index)
        return replace(job, config=record.config, check_on=check_on)

    def take(self, built: Built) -> None:
        store, record = default_store(), self.record
        if record is not None and record.stamp != self.site.stamp and built.is_verdict:
            store.put_record(replace(record, stamp=self.site.stamp, problem=built.problem))
        if built.problem:
            self.record, self.is_tuned = None, False
            store.pass_over(self.subgraph.title, built.problem, built.is_verdict)
        self.artifact = built.artifact
        store.put_artifact(self.key, built.artifact)

    @property
    def key(self) -> str:
        site, config = self.site, self.record and self.record.config
        return key_of(
            self.subgraph.key, self.options.recorded, config, repr(site.device), site.stamp
        )

    @property
    def _signature(self) -> Signature:
        return Signature(self.lowered.program.inputs)


def build(kernels: Sequence[Kernel]) -> dict[Kernel, Exception]:
    """Gives each kernel an artifact, and returns those that failed."""
    for kernel in kernels:
        if kernel.artifact is None:
            kernel.artifact = default_store().artifact(kernel.key)
    missing = [kernel for kernel in kernels if kernel.artifact is None]
    failures = {}
    for kernel, built in zip(missing, build_all([each.job() for each in missing]), strict=True):
        if isinstance(built, Exception):
            failures[kernel] = built
        else:
            kernel.take(built)
    return failures


@cache
def _table_source() -> str:
    """A subgraph names operators, so what it is built to depends on their lowerings too."""
    total = hashlib.sha256()
    for folder in ("ops", "torch/aten", "torch/compile"):
        for path in sorted((Path(__file__).parents[2] / folder).rglob("*.py")):
            total.update(path.read_bytes())
    return total.hexdigest()
