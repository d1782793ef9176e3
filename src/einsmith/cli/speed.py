"""How fast an op runs, in the units that commands print."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from einsmith.cli.job import CommandJob
from einsmith.cli.reporting import bad_index_as_mistake
from einsmith.tune.measure import measure
from einsmith.tune.report import duration


@dataclass(frozen=True)
class Speed:
    device: str
    config: str
    kernels: int
    seconds: float
    gflops: float
    gbps: float
    roofline_share: float

    def __str__(self) -> str:
        rates = f"{self.gflops:,.1f} GFLOP/s, {self.gbps:,.1f} GB/s"
        return f"{duration(self.seconds)}: {rates}, {self.roofline_share:.0%} of the roofline"

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def speed_of(job: CommandJob) -> Speed:
    variant = job.op._variant(job.arguments)
    artifact, compiler, context = variant.artifact, variant.compiler, variant.context
    with bad_index_as_mistake():
        seconds = measure(variant.program, artifact, context.target, job.values)
    operations, moved = compiler.work
    rates = operations / seconds / 1e9, moved / seconds / 1e9, compiler.roofline / seconds
    return Speed(context.device.name, artifact.config, len(artifact.kernels), seconds, *rates)
