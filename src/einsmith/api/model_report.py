"""What `model.explain` and `model.tune` say."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import indent

from einsmith.api.model_build import ModelBuild
from einsmith.export.spelling import listed, summed
from einsmith.graph.report import KernelSummary
from einsmith.text import Shown
from einsmith.tune.report import duration


@dataclass(frozen=True)
class ModelReport(Shown):
    """The distinct programs of one build. Equal layers share one."""

    kernels: tuple[KernelSummary, ...]

    @property
    def seconds(self) -> float:
        """The measured time of the tuned kernels, over all of their uses in a call."""
        return sum(kernel.uses * (kernel.seconds or 0.0) for kernel in self.kernels)

    def __str__(self) -> str:
        launches = sum(kernel.uses * kernel.launches for kernel in self.kernels)
        lines = [f"{len(self.kernels)} distinct programs, in {launches} launches"]
        for kernel in self.kernels:
            time = duration(kernel.seconds) if kernel.seconds else "untuned"
            lines.append(f"{kernel.uses:4} x {time:>9}  {kernel.provider:9}  {kernel.title}")
        return "\n".join(lines)


def report_of(build: ModelBuild) -> ModelReport:
    return ModelReport(tuple(kernel.summary() for kernel in build.kernels))


def explain(build: ModelBuild) -> str:
    device, report = build.context.device, report_of(build)
    facts = {
        "target": f"{device.target}:{device.arch} ({device.name})",
        "inputs": listed(build.inputs),
        "outputs": listed(build.outputs),
        "dynamic": ", ".join(f"{s.name} (scheduled for {s.hint})" for s in build.symbols),
        "built for the values of": ", ".join(build.pinned),
        "state": summed(states) if (states := build.states) else "",
        "weights": f"{build.weight_bytes:,} bytes",
    }
    lines = [*(f"{name}: {text}" for name, text in facts.items() if text), str(report)]
    for number, kernel in enumerate(report.kernels):
        origin = "tuned" if kernel.seconds else "the cost model's default"
        lines += ["", f"program {number}: {kernel.title}, used {kernel.uses} time(s)"]
        lines.append(indent(f"schedule: {origin}\n{kernel.explain()}", "  "))
    return "\n".join(lines)
